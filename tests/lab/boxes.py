"""Sandboxes as a runtime would make them: a cgroup, a network namespace and one kind of link."""

import fcntl
import os
import select
import struct
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from quotad.daemon.leftovers import destroy
from quotad.kernel.mounts import cgroup_root
from tests.lab.world import BRIDGE, Host, patient

SPIN = "while :; do :; done"
KINDS = ("routed", "bridged", "tap")
_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


def open_tap(name):
    descriptor = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))
    return descriptor


def new_cgroup(name):
    path = cgroup_root() / f"quotad-test-{os.getpid()}-{name}"
    path.mkdir()
    return path


class Box(Host):
    """A test is root in it. Behind a tap, a thread that copies frames does what a VMM does."""

    def __init__(self, world, kind="routed", addresses_of=None):
        super().__init__()
        number = world.next_number()
        self.kind, self.link, self.mac = kind, f"box{number}", f"02:00:00:01:{number >> 8:02x}:{number & 255:02x}"
        self.cgroup = new_cgroup(self.link)
        (self.cgroup / "cgroup.procs").write_text(str(self.pid))
        self._node, self._children, self._taps = world.node, [], []
        if kind == "bridged":
            self.address = {4: f"10.60.{1 + (number >> 8)}.{number & 255}", 6: f"fd00:60::1:{number:x}"}
            self.gateway, width, on_node = BRIDGE, 16, [f"link set {self.link} master br0"]
        else:
            subnet = f"10.{64 + (number >> 8)}.{number & 255}"
            self.address = {4: f"{subnet}.2", 6: f"fd00:50:{number:x}::2"}
            self.gateway, width = {4: f"{subnet}.1", 6: f"fd00:50:{number:x}::1"}, 24
            on_node = [
                f"addr add {self.gateway[4]}/24 dev {self.link}",
                f"addr add {self.gateway[6]}/64 dev {self.link}",
            ]
        self.address = addresses_of.address if addresses_of else self.address
        if kind == "tap":
            self._plug_tap()
        else:
            on_node.insert(0, f"link add {self.link} type veth peer name eth0 netns {self.pid}")
        world.node.ip(*on_node, f"link set {self.link} up")
        self.ip(
            "link set lo up",
            f"link set eth0 address {self.mac} up",
            f"addr add {self.address[4]}/{width} dev eth0",
            f"addr add {self.address[6]}/64 dev eth0",
            f"route add default via {self.gateway[4]}",
            f"route add ::/0 via {self.gateway[6]}",
        )
        self.wait_for_ipv6("eth0")
        world.node.wait_for_ipv6("br0" if kind == "bridged" else self.link)

    def _plug_tap(self):
        with self.inside():
            guest = open_tap("eth0")
        self._taps = [guest, open_tap(self.link)]
        # quotad wants whoever has the tap open to be in the sandbox.
        self._children.append(subprocess.Popen(["sleep", "3600"], pass_fds=self._taps[1:]))
        (self.cgroup / "cgroup.procs").write_text(str(self._children[-1].pid))
        self._unplugged = threading.Event()
        self._copier = threading.Thread(target=self._copy_frames, daemon=True)
        self._copier.start()

    def _copy_frames(self):
        other = dict(zip(self._taps, reversed(self._taps), strict=True))
        while not self._unplugged.is_set():
            for ready in select.select(self._taps, [], [], 0.05)[0]:
                with suppress(OSError):
                    os.write(other[ready], os.read(ready, 1 << 16))

    @property
    def target(self):
        """What `attach` needs to be told."""
        if self.kind == "tap":
            return {"pid": self.pid, "link": self.link, "mac": self.mac, "addresses": list(self.address.values())}
        return {"pid": self.pid}

    def spawn(self, script, **options):
        """Start a shell script in the sandbox."""
        with self.inside():
            command = ["sh", "-c", f"echo $$ > {self.cgroup}/cgroup.procs; {script}"]
            self._children.append(subprocess.Popen(command, **options))
        return self._children[-1]

    def run(self, script, **options):
        """Run a shell script in the sandbox. Returns its exit status and all that it printed."""
        child = self.spawn(script, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
        printed = child.communicate(timeout=patient(60))[0]
        return child.returncode, printed

    def abuse(self, name, seconds, **options):
        return self.spawn(
            f"exec /usr/bin/python3 -I -S {Path(__file__).with_name('abuse.py')} {name} {seconds}", **options
        )

    def read(self, name):
        return Path(self.cgroup, name).read_text().strip()

    def cpu_seconds(self):
        return int(self.read("cpu.stat").split()[1]) / 1e6

    @property
    def frozen(self):
        return "frozen 1" in self.read("cgroup.events")

    @property
    def empty(self):
        return "populated 0" in self.read("cgroup.events")

    def close(self, in_background=False):
        """The kernel deletes a veth with its namespace, in batches, which is much faster for a crowd."""
        if self.namespace is None:
            return
        destroy(self.cgroup, ())
        for child in self._children:
            child.wait()
        if self._taps:
            self._unplugged.set()
            self._copier.join()
            for tap in self._taps:
                os.close(tap)
        elif not in_background:
            subprocess.run(["ip", "link", "del", self.link], capture_output=True)
        super().close()
        self.namespace = None


class Crowd:
    def __init__(self, world, size):
        self.boxes = [Box(world) for _ in range(size)]

    def close(self):
        for box in self.boxes:
            box.close(in_background=True)


class Sleepers:
    """Many sandboxes with no link, which are much quicker to make."""

    def __init__(self, count):
        self.cgroups = [new_cgroup(f"sleeper{number}") for number in range(count)]
        self._hosts = [Host() for _ in self.cgroups]
        self.pids = [host.pid for host in self._hosts]
        for cgroup, pid in zip(self.cgroups, self.pids, strict=True):
            (cgroup / "cgroup.procs").write_text(str(pid))

    def close(self):
        for cgroup, host in zip(self.cgroups, self._hosts, strict=True):
            host.close()
            destroy(cgroup, ())
