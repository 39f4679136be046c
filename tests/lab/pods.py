"""A node with no kubelet: the test makes each pod's cgroup and network, and runs the CNI chain as containerd does."""

import json
import subprocess
from pathlib import Path

from quotad.kernel.cgroup import kill_and_remove
from tests.lab.boxes import Box, new_cgroup
from tests.lab.cluster import PodObject
from tests.lab.daemon import Daemon
from tests.lab.world import Host, eventually

NODE = "node-1"
LAYOUTS = {
    ("cgroupfs", "Guaranteed"): "kubepods/pod{uid}",
    ("cgroupfs", "Burstable"): "kubepods/burstable/pod{uid}",
    ("cgroupfs", "BestEffort"): "kubepods/besteffort/pod{uid}",
    ("systemd", "Guaranteed"): "kubepods.slice/kubepods-pod{escaped}.slice",
    ("systemd", "Burstable"): "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{escaped}.slice",
    ("systemd", "BestEffort"): "kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{escaped}.slice",
}


class PodNode(Daemon):
    def __init__(self, plane, namespaces, **settings):
        super().__init__(**settings)
        self.plane, self.cgroups = plane, new_cgroup(f"kubelet-{self.instance}")
        self.conf, self.bin = self.folder / "net.d", self.folder / "bin"
        for folder in (self.conf, self.bin):
            folder.mkdir()
        ranges = [[{"subnet": "10.72.0.0/16"}], [{"subnet": "fd00:72::/64"}]]
        routes = [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]
        addresses = {"type": "host-local", "dataDir": "/run/addresses", "ranges": ranges, "routes": routes}
        self.cni = {"cniVersion": "1.0.0", "name": "pods", "type": "ptp", "ipam": addresses}
        (self.conf / "10-pods.conf").write_text(json.dumps(self.cni))
        kubernetes = {"namespaces": namespaces, "cni_conf_dir": str(self.conf), "cni_bin_dir": str(self.bin)}
        self.env |= {"QUOTAD_KUBERNETES": json.dumps(kubernetes), "KUBECONFIG": str(plane.kubeconfig)}

    def run_chain(self, pod):
        """Why the pod may not start, if it may not."""
        config, result = json.loads(min(self.conf.glob("*.conf*")).read_text()), {}
        names = f"IgnoreUnknown=1;K8S_POD_NAMESPACE={pod.namespace};K8S_POD_NAME={pod.name};K8S_POD_UID={pod.uid}"
        env = {"CNI_COMMAND": "ADD", "CNI_CONTAINERID": f"{pod.uid}-{pod.pid}", "CNI_IFNAME": "eth0", "CNI_ARGS": names}
        env |= {"CNI_NETNS": f"/proc/{pod.pid}/ns/net", "CNI_PATH": "/usr/lib/cni"}
        for plugin in config.get("plugins", [config]):
            program = next(
                path for folder in (self.bin, "/usr/lib/cni") if (path := Path(folder, plugin["type"])).exists()
            )
            given = (
                plugin
                | {key: config[key] for key in ("cniVersion", "name")}
                | ({"prevResult": result} if result else {})
            )
            done = subprocess.run([program], input=json.dumps(given), env=env, capture_output=True, text=True)
            answer = json.loads(done.stdout or done.stderr)
            if done.returncode:
                return answer["msg"]
            assert answer == (result or answer)
            result = answer
            pod.link, pod.address = result["interfaces"][0]["name"], {}
            pod.address |= {6 if ":" in each["address"] else 4: each["address"].split("/")[0] for each in result["ips"]}
            pod.before_next_plugin()
        return None

    def close(self):
        kill_and_remove(self.cgroups)
        super().close()


class Pod(PodObject, Box):
    def __init__(self, node, namespace, name, layout=("cgroupfs", "Burstable"), **options):
        PodObject.__init__(self, node.plane, namespace, name, nodeName=NODE, **options)
        assert self.refusal is None
        self._node, self._children, self._taps, self.kind = node, [], [], "routed"
        self.cgroup = node.cgroups / LAYOUTS[layout].format(uid=self.uid, escaped=self.uid.replace("-", "_"))
        self.cgroup.mkdir(parents=True)
        self.network, self.before_next_plugin = None, lambda: None

    def start(self):
        """Why it was refused, if it was."""
        if self.network:
            self.network.close()
        self.network = Host()
        self.pid, self.inside, self.socket = self.network.pid, self.network.inside, self.network.socket
        self.network.ip("link set lo up")
        if (refusal := self._node.run_chain(self)) is None:
            (self.cgroup / "cgroup.procs").write_text(str(self.pid))
        return refusal

    def held_in(self):
        return eventually(lambda: self.condition("QuotadHeld"))["message"].removeprefix("session ")

    def close(self):
        self.delete(at_once=True)
        if self.network:
            kill_and_remove(self.cgroup)
            self.network.close()
            self.network = None
        for child in self._children:
            child.wait()
