"""A real QEMU guest on a tap. It dials a test host, and runs whatever it is sent."""

import json
import socket
import subprocess

from quotad.kernel.cgroup import kill_and_remove
from tests.lab.boxes import new_cgroup
from tests.lab.traffic import listen
from tests.lab.vm import build_initramfs, processors, unpacked_kernel
from tests.lab.world import PUBLIC, patient

INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir /dev; mount -t devtmpfs dev /dev
for module in /modules/*; do insmod $module; done
ip link set eth0 up; ip addr add {subnet}.2/24 dev eth0; ip route add default via {subnet}.1
while :; do echo tick; usleep 20000; done > /dev/ttyS0 &
exec nc {host} {port} -e sh
"""


class Qmp:
    def __init__(self, path):
        self._connection = socket.socket(socket.AF_UNIX)
        self._connection.settimeout(10)
        self._connection.connect(str(path))
        self._messages = map(json.loads, self._connection.makefile())
        self("qmp_capabilities")

    def __call__(self, command):
        self._connection.sendall(json.dumps({"execute": command}).encode())
        return next(message["return"] for message in self._messages if "return" in message)

    def time_of(self, event):
        """Wait for it, and say when QEMU had it."""
        stamp = next(message["timestamp"] for message in self._messages if message.get("event") == event)
        return stamp["seconds"] + stamp["microseconds"] / 1e6


class Guest:
    def __init__(self, world, folder):
        number, listener = world.next_number(), listen(world.internet)
        subnet, self.link, self._node = f"10.{64 + (number >> 8)}.{number & 255}", f"guest{number}", world.node
        self.cgroup, self._console, self._monitor = new_cgroup(self.link), folder / "console", folder / "ours.sock"
        mac, init = "52:54:00:00:00:01", INIT.format(subnet=subnet, host=PUBLIC[4], port=listener.getsockname()[1])
        world.node.ip(
            f"tuntap add {self.link} mode tap", f"link set {self.link} up", f"addr add {subnet}.1/24 dev {self.link}"
        )
        qemu = [
            *("qemu-system-x86_64", *processors(real_time=True), "-smp", "1", "-m", "192M"),
            *("-nodefaults", "-display", "none", "-no-reboot"),
            *("-kernel", unpacked_kernel()[0], "-initrd", build_initramfs(folder, init, ("virtio_pci", "virtio_net"))),
            *("-append", "console=ttyS0 quiet panic=-1", "-serial", f"file:{self._console}"),
            *("-netdev", f"tap,id=net,ifname={self.link},script=no", "-device", f"virtio-net,netdev=net,mac={mac}"),
            *("-qmp", f"unix:{folder}/quotad.sock,server,nowait", "-qmp", f"unix:{self._monitor},server,nowait"),
        ]
        self.process = subprocess.Popen(["sh", "-c", f'echo $$ > {self.cgroup}/cgroup.procs; exec "$@"', "sh", *qemu])
        self.target = {"pid": self.process.pid, "link": self.link, "mac": mac, "addresses": [f"{subnet}.2"]}
        self.target |= {"vmm": "qemu", "vmm_socket": f"{folder}/quotad.sock"}
        with listener:
            listener.settimeout(patient(60))
            self._shell = listener.accept()[0]
        self._shell.settimeout(patient(30))

    def sh(self, command):
        """Its first line of output."""
        self._shell.sendall(f"{command}\n".encode())
        return self._shell.makefile().readline().strip()

    def progress(self):
        """By its serial console, which no network cut can hide."""
        return self._console.stat().st_size

    def monitor(self):
        """A second QMP socket, the tests' own."""
        return Qmp(self._monitor)

    @property
    def frozen(self):
        return "frozen 1" in (self.cgroup / "cgroup.events").read_text()

    def close(self):
        kill_and_remove(self.cgroup)
        self.process.wait()
        self._shell.close()
        self._node.ip(f"link del {self.link}")
