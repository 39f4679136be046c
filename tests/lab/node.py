"""A real Kubernetes node: kubelet and containerd in the VM, on a tap to the sealed network."""

import json
import socket
import subprocess
from contextlib import suppress

from tests.lab import image, vm
from tests.lab.cluster import DNS, pause_between
from tests.lab.world import RESOLVER, eventually, patient

NAME, ADDRESS = "worker", "10.70.0.2"
PODS = {4: "10.71.0.0/24", 6: "fd00:71::/64"}
_SHELL_PORT = 2323

CNI = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "bridge",
            "isDefaultGateway": True,
            "ipam": {"type": "host-local", "ranges": [[{"subnet": subnet}] for subnet in PODS.values()]},
        }
    ],
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "cgroupDriver": "systemd",
    "clusterDNS": [DNS],
    "clusterDomain": "cluster.local",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "evictionHard": {"memory.available": "1Mi"},
    "imageGCHighThresholdPercent": 100,
}
CONTAINERD = f"""version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image.BUSYBOX}"
disable_apparmor = true
cni = {{bin_dir = "/opt/cni/bin", conf_dir = "/etc/cni/net.d"}}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{SystemdCgroup = true}}
"""
BOOT = f"""set -e
modprobe -a virtio_net veth br_netfilter
echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad
echo 0 > /proc/sys/net/ipv6/conf/eth0/accept_dad
echo 1 > /proc/sys/net/ipv6/conf/all/forwarding
ip link set lo up; ip link set eth0 up
ip addr add {ADDRESS}/24 dev eth0; ip addr add fd00:70::2/64 dev eth0
ip route add default via 10.70.0.1; ip route add ::/0 via fd00:70::1
echo nameserver {RESOLVER} > /etc/resolv.conf
rm -rf /etc/cni; mkdir -p /var/lib/kubelet /var/lib/containerd /etc/cni/net.d /opt/cni/bin
mount -t tmpfs none /var/lib/kubelet; mount /dev/vdb /var/lib/containerd; mount --make-rshared /
ln -s /usr/lib/cni/* /opt/cni/bin/; cp /exchange/10-pods.conflist /etc/cni/net.d/
containerd --config /exchange/containerd.toml 2>/scratch/containerd.log &
while [ ! -S /run/containerd/containerd.sock ]; do sleep 0.2; done
{vm.COUNTERPARTS}/kubelet --config /exchange/kubelet.json --kubeconfig KUBECONFIG --hostname-override {NAME} \\
    --node-ip {ADDRESS} --housekeeping-interval 10m 2>/scratch/kubelet.log &
busybox nc -ll -p {_SHELL_PORT} -e sh
"""


class Node:
    def __init__(self, world, plane, folder):
        self._plane = plane
        world.node.ip(
            "tuntap add worker mode tap",
            "addr add 10.70.0.1/24 dev worker",
            "addr add fd00:70::1/64 dev worker",
            "link set worker up",
            f"route add {PODS[4]} via {ADDRESS}",
            f"route add {PODS[6]} via fd00:70::2",
        )
        files = {
            "10-pods.conflist": json.dumps(CNI),
            "kubelet.json": json.dumps(KUBELET),
            "containerd.toml": CONTAINERD,
        }
        for name, text in (files | {"boot.sh": BOOT.replace("KUBECONFIG", str(plane.kubeconfig))}).items():
            (folder / name).write_text(text)
        devices = [
            *("-netdev", "tap,id=lab,ifname=worker,script=no,downscript=no", "-device", "virtio-net,netdev=lab"),
            *("-drive", f"file={image.DISK},format=raw,if=virtio,snapshot=on"),
        ]
        self._console = folder / "job.log"
        with self._console.open("w") as log:
            qemu = [*vm.prepare_boot(folder, ["sh", "/exchange/boot.sh"], real_time=True), *devices]
            self._qemu = subprocess.Popen(qemu, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def wait_until_ready(self):
        def is_ready():
            assert self._qemu.poll() is None, self._console.read_text()
            status = self._plane.call("GET", f"/api/v1/nodes/{NAME}")["status"]
            conditions = status.get("conditions", ()) if isinstance(status, dict) else ()
            return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)

        eventually(pause_between(is_ready), 240)

    def sh(self, script):
        """What it printed, as root on the node."""
        with socket.create_connection((ADDRESS, _SHELL_PORT), timeout=patient(240)) as shell:
            shell.sendall(f"({script}\n) 2>&1 </dev/null; exit\n".encode())
            return shell.makefile(errors="replace").read().strip()

    def cgroup_of(self, pod):
        return self.sh(f"find /sys/fs/cgroup/kubepods.slice -maxdepth 2 -name '*{pod.uid.replace('-', '_')}.slice'")

    def close(self):
        with suppress(ProcessLookupError):
            self._qemu.kill()
        self._qemu.wait()
