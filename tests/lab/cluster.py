"""A real Kubernetes control plane with CoreDNS, on the sealed network."""

import json
import os
import socket
import ssl
import subprocess
import time
import urllib.request
from contextlib import suppress

from tests.lab.vm import CHECKOUT, COUNTERPARTS
from tests.lab.world import RESOLVER, eventually, patient, sh

CHART = CHECKOUT / "deploy/helm"
# Services are given the lab's private hosts' addresses, so no proxy is needed.
SERVICES, API, DNS = "10.20.0.0/24", "10.20.0.1", "10.20.0.10"
USERS = {"admin": "system:masters", "on-call": "on-call", "stranger": "strangers"}
COREFILE = """.:53 {{
    bind {dns}
    kubernetes cluster.local {{
        kubeconfig {kubeconfig} lab
    }}
    forward . {upstream}
}}
"""


def pause_between(check):
    """Each check starts kubectl, which would take a core from the VM."""
    return lambda: check() or time.sleep(0.25)


class ControlPlane:
    def __init__(self, world, folder):
        self.folder, self.processes = folder, {}
        world.node.ip(f"addr replace {API}/32 dev lo", f"addr replace {DNS}/32 dev lo")
        sh(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=lab "
            f"-addext subjectAltName=IP:{API} -keyout key.pem -out ca.pem",
            cwd=folder,
        )
        (folder / "tokens").write_text("".join(f"{name},{name},{name},{group}\n" for name, group in USERS.items()))
        self._tls = ssl.create_default_context(cafile=folder / "ca.pem")
        self.kubeconfig = self.write_kubeconfig("admin", "admin")
        self.env = os.environ | {"KUBECONFIG": str(self.kubeconfig), "PATH": f"{COUNTERPARTS}:{os.environ['PATH']}"}
        self.env["HOME"] = str(folder)
        self._start("etcd", f"--data-dir=/run/etcd-{folder.name}")
        self.start_api_server()
        common = [f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        controllers = "daemonset,job,serviceaccount,root-ca-cert-publisher,garbagecollector"
        self._start(
            "kube-controller-manager", *common, f"--controllers={controllers}", f"--root-ca-file={folder}/ca.pem"
        )
        self._start("kube-scheduler", *common)
        (folder / "Corefile").write_text(COREFILE.format(dns=DNS, kubeconfig=self.kubeconfig, upstream=RESOLVER))
        self._start("coredns", "-conf", folder / "Corefile")

    def _start(self, program, *arguments):
        with (self.folder / f"{program}.log").open("a") as log:
            self.processes[program] = subprocess.Popen([COUNTERPARTS / program, *arguments], stdout=log, stderr=log)

    def start_api_server(self):
        key, certificate = self.folder / "key.pem", self.folder / "ca.pem"
        options = {
            "etcd-servers": "http://127.0.0.1:2379",
            "bind-address": API,
            "advertise-address": API,
            "secure-port": 443,
            "service-cluster-ip-range": SERVICES,
            "tls-cert-file": certificate,
            "tls-private-key-file": key,
            "service-account-key-file": certificate,
            "service-account-signing-key-file": key,
            "service-account-issuer": "https://lab",
            "token-auth-file": self.folder / "tokens",
            "authorization-mode": "RBAC",
            "allow-privileged": "true",
            "kubelet-preferred-address-types": "InternalIP",
            "disable-admission-plugins": "TaintNodesByCondition",
        }
        self._start("kube-apiserver", *(f"--{name}={value}" for name, value in options.items()))
        eventually(pause_between(self._is_ready), 120)

    def _is_ready(self):
        assert self.processes["kube-apiserver"].poll() is None, (self.folder / "kube-apiserver.log").read_text()[-2000:]
        with suppress(OSError, socket.timeout):
            return self._open("GET", "/readyz").status == 200
        return False

    def _open(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": "Bearer admin", "Content-Type": kind}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"https://{API}{path}", data, headers, method=method)
        return urllib.request.urlopen(request, timeout=30, context=self._tls)

    def call(self, method, path, body=None):
        """A failure comes back as its Status object."""
        try:
            return json.load(self._open(method, path, body))
        except urllib.error.HTTPError as error:
            with suppress(ValueError):
                return json.load(error)
            return {"kind": "Status", "status": "Failure"}

    def text(self, path):
        with suppress(urllib.error.HTTPError):
            return self._open("GET", path).read().decode()
        return ""

    def stop(self, program):
        self.processes[program].kill()
        self.processes[program].wait()

    def write_kubeconfig(self, name, token):
        cluster = {"server": f"https://{API}", "certificate-authority": str(self.folder / "ca.pem")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": name, "namespace": "quotad"}}],
            "current-context": "lab",
        }
        (path := self.folder / f"{name}.kubeconfig").write_text(json.dumps(config))
        path.chmod(0o600)
        return path

    def attempt(self, *command, user="admin", **options):
        env = self.env | {"KUBECONFIG": str(self.write_kubeconfig(user, user))}
        options |= {"capture_output": True, "text": True, "timeout": patient(400)}
        return subprocess.run(list(map(str, command)), env=env, **options)

    def run(self, *command, **options):
        done = self.attempt(*command, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def helm(self, *arguments, values, check=True):
        (self.folder / "values.json").write_text(json.dumps(values))
        command = ("helm", *arguments, "quotad", CHART, "-n", "quotad", "-f", self.folder / "values.json")
        return self.run(*command) if check else self.attempt(*command)

    def add_namespaces(self, *names):
        for name in names:
            self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
            account = f"/api/v1/namespaces/{name}/serviceaccounts/default"
            eventually(lambda account=account: self.call("GET", account)["kind"] != "Status", 30)

    def close(self):
        for program in self.processes:
            self.stop(program)


class PodObject:
    """A pod as the API server has it."""

    def __init__(self, plane, namespace, name, script="sleep 600", *, meta=None, container=None, **spec):
        self.plane, self.namespace, self.name = plane, namespace, name
        self.path = f"/api/v1/namespaces/{namespace}/pods/{name}"
        main = {"name": "main", "image": "localhost/busybox:test", "command": ["sh", "-c", script], **(container or {})}
        spec = {"containers": [main], "terminationGracePeriodSeconds": 1, "automountServiceAccountToken": False} | spec
        self.created = plane.call(
            "POST", f"/api/v1/namespaces/{namespace}/pods", {"metadata": {"name": name, **(meta or {})}, "spec": spec}
        )
        self.refusal = self.created["message"] if self.created["kind"] == "Status" else None
        self.uid = self.created["metadata"].get("uid")

    def get(self):
        return self.plane.call("GET", self.path)

    def patch(self, **metadata):
        assert self.plane.call("PATCH", self.path, {"metadata": metadata})["kind"] == "Pod"

    def condition(self, kind):
        return next((each for each in self.get()["status"].get("conditions", ()) if each["type"] == kind), {})

    def events(self, reason):
        path = f"/api/v1/namespaces/{self.namespace}/events?fieldSelector=involvedObject.uid={self.uid},reason={reason}"
        return [event["message"] for event in self.plane.call("GET", path)["items"]]

    def log(self, container="main"):
        return self.plane.text(f"{self.path}/log?container={container}")

    def delete(self, at_once=False):
        self.plane.call("DELETE", self.path + "?gracePeriodSeconds=0" * at_once)
