"""The chart on a real kubelet. The tests are one story, and run in order."""

import json
import sys
import time
from pathlib import Path

import pytest

from quotad.kubernetes import kubectl
from tests.lab import node as lab_node
from tests.lab.boxes import SPIN
from tests.lab.cluster import PodObject, pause_between
from tests.lab.receivers import Owner
from tests.lab.services import WEBHOOK_SECRET
from tests.lab.sites import Resolver
from tests.lab.traffic import Receiver, stops_growing
from tests.lab.vm import OLDEST_PYTHON
from tests.lab.world import OTHER_PUBLIC, PRIVATE, PUBLIC, eventually

pytestmark = pytest.mark.timeout(600)
# As on a laptop: the one file, under the oldest Python that it states.
KUBECTL_QUOTAD = (OLDEST_PYTHON, "-I", kubectl.__file__)
PORT = 7000
ALLOWED = {"allow": [*PUBLIC.values(), "allowed.test"], "allow_private": [f"{PRIVATE[4]}:{PORT + 1}"]}
LIMITS = {"cpu": 1, "memory": "256Mi", "pids": 200}
LEFTOVERS = """
ls -d /var/lib/quotad /run/quotad /opt/cni/bin/quotad* /etc/cni/net.d/*quotad* /sys/fs/bpf/* /sys/fs/cgroup/quotad* 2>&-
nft list tables | grep quotad; ip route show table local | grep 10.213; ip -6 route show table local | grep fd71:
for link in $(ls /sys/class/net); do /sbin/tc filter show dev $link ingress; done
"""


def policy(**network):
    profiles = [
        {"name": "miner", "match": {"kind": "miner"}, "limits": {"cpu": "200m"}, "budgets": {"cpu_time": "3s"}},
        {"name": "agents", "limits": LIMITS, "network": ALLOWED | network},
    ]
    return json.dumps({"version": 1, "profiles": profiles})


def soon(check, seconds=120):
    return eventually(pause_between(check), seconds)


class Cluster:
    def __init__(self, world, plane, folder):
        self.plane, self.node = plane, lab_node.Node(world, plane, folder)
        self.owner, self.resolver = Owner(address="10.70.0.1"), Resolver(world.internet)
        self.resolver.add("allowed.test", "denied.test")
        self.values = {
            "image": {"repository": "localhost/quotad", "tag": "test", "pullPolicy": "Never"},
            "namespaces": [
                {"name": "agents", "pod_labels": ["kind"]},
                {"name": "probed", "pod_labels": ["kind"], "pause_may_kill": True},
            ],
            "policy": policy(),
            "settings": {"lease": "10m", "receivers": {"owner": self.owner.settings | {"secret": {"file": "hook"}}}},
            "secrets": ["quotad"],
            "onCall": [{"kind": "Group", "name": "on-call"}],
        }
        secret = {"metadata": {"name": "quotad"}, "stringData": {"hook": WEBHOOK_SECRET}}
        plane.call("POST", "/api/v1/namespaces/quotad/secrets", secret)

    def pod(self, *arguments, **options):
        pod = PodObject(self.plane, *arguments, **options)
        assert pod.refusal is None
        return pod

    def daemon(self):
        path = "/api/v1/namespaces/quotad/pods?labelSelector=app.kubernetes.io/component=quotad-daemon"
        return next(iter(self.plane.call("GET", path)["items"]), None)

    def log(self):
        return self.plane.text(
            f"/api/v1/namespaces/quotad/pods/{self.daemon()['metadata']['name']}/log?container=enforcer"
        )

    def ask(self, path, body=None):
        """The admin API, without the seconds that Python takes to start under emulation."""
        data = f"-d '{json.dumps(body)}'" if body else ""
        return json.loads(self.node.sh(f"curl -s --unix-socket /run/quotad/quotad.sock http://quotad/v1/{path} {data}"))

    def status(self, session):
        return self.ask(f"sessions/{session.replace('/', '%2F')}")

    def on_call(self, *arguments):
        return self.plane.run(*KUBECTL_QUOTAD, *arguments, user="on-call")

    def edit_policy(self, text):
        self.plane.call("PATCH", "/api/v1/namespaces/quotad/configmaps/quotad-policy", {"data": {"policy.yaml": text}})
        # Kubelet would bring the file up to date within a minute or two. A change to the pod has it do so now.
        path = f"/api/v1/namespaces/quotad/pods/{self.daemon()['metadata']['name']}"
        self.plane.call("PATCH", path, {"metadata": {"annotations": {"edited": str(hash(text))}}})

    def close(self):
        for each in (self.node, self.owner, self.resolver):
            each.close()


@pytest.fixture(scope="module")
def cluster(world, plane, tmp_path_factory):
    cluster = Cluster(world, plane, tmp_path_factory.mktemp("node"))
    try:
        cluster.node.wait_until_ready()
        cluster.early = cluster.pod("agents", "early")
        soon(lambda: cluster.early.get()["status"]["phase"] == "Running")
        plane.helm("install", "--wait", values=cluster.values)
        yield cluster
    finally:
        print(cluster.node.sh("grep -v filesystem /scratch/kubelet.log | tail"), cluster.daemon() and cluster.log())
        cluster.close()


@pytest.fixture
def receiver(world, closing):
    return closing(Receiver(world.internet, PORT))


def test_the_daemon_comes_up_and_passes_its_drill(cluster):
    log = soon(lambda: '"drill_' in (log := cluster.log()) and log, 300)
    assert '"drill_passed"' in log, log
    metrics = cluster.node.sh("curl -s 127.0.0.1:9477/metrics")
    fired = {line.split('"')[1] for line in metrics.splitlines() if 'result="fired"' in line}
    assert fired >= {"limits.memory", "limits.pids", "budgets.cpu_time", "budgets.network_sent", "network.allow"}
    assert fired >= {"network.allow_private", "breaker.action: pause", "breaker.action: terminate"}
    assert cluster.early.condition("QuotadHeld")["message"] == "session agents/pod/early"


def test_a_pod_leaks_nothing_from_its_first_instruction_and_others_are_untouched(cluster, receiver, world, closing):
    database = closing(Receiver(world.internet, PORT + 1))
    service = {"metadata": {"name": "db"}, "spec": {"clusterIP": PRIVATE[4], "ports": [{"port": database.port}]}}
    cluster.plane.call("POST", "/api/v1/namespaces/agents/services", service)
    hosts = [*OTHER_PUBLIC.values(), *PRIVATE.values(), *PUBLIC.values()]
    probe = f"for host in {' '.join(hosts)}; do echo hi | nc -w 20 $host {PORT} 2>/dev/null && echo $host; done"
    names = f"echo hi | nc db.agents {database.port} && echo db; for name in allowed denied; do "
    names += "nc $name.test 1 2>&1 </dev/null | grep -q 'bad address' || echo $name; done"
    options = {
        "script": f"{names}; echo ended; httpd -f -p 8080",
        "initContainers": [
            {"name": "first", "image": "localhost/busybox:test", "command": ["sh", "-c", f"{probe}; :"]}
        ],
        "container": {"readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 2, "timeoutSeconds": 5}},
    }
    held = cluster.pod("agents", "eager", **options)
    soon(lambda: held.condition("Ready").get("status") == "True")
    assert held.log("first").split() == list(PUBLIC.values())
    assert held.log().split() == ["db", "allowed", "ended"]
    assert (len(receiver.connections), len(database.connections)) == (2, 1)
    assert "denied.test" not in cluster.resolver.asked

    free = cluster.pod("other", "eager", **options)
    soon(lambda: free.condition("Ready").get("status") == "True")
    assert free.log("first").split() == hosts
    assert free.log().split() == ["db", "allowed", "denied", "ended"]
    assert not free.condition("QuotadHeld")

    limits = "cat {0}/memory.max {0}/pids.max".format
    assert cluster.node.sh(limits(cluster.node.cgroup_of(free))).split()[0] == "max"
    unit = Path(cgroup := cluster.node.cgroup_of(held)).name
    assert cluster.node.sh(limits(cgroup)).split() == [str(256 << 20), "200"]
    assert cluster.node.sh(f"systemctl show --value -p MemoryMax {unit}") == str(256 << 20)
    for pod in (held, free):
        pod.delete()


def test_the_nodes_own_nft_can_read_what_the_images_wrote(cluster):
    """kube-proxy and Calico run `nft`, which is often older than the image's library."""
    assert cluster.node.sh("nft list ruleset > /scratch/rules && grep -c 'table inet quotad' /scratch/rules") == "1"


def cpu_of(cluster, pod):
    cgroup = cluster.node.cgroup_of(pod)
    return lambda: cluster.node.sh(f"head -1 {cgroup}/cpu.stat")


def test_a_miner_is_paused_with_an_event_and_on_call_brings_it_back(cluster):
    guaranteed = {"resources": {"limits": {"cpu": "1", "memory": "64Mi"}}}
    miner = cluster.pod("agents", "miner", SPIN, meta={"labels": {"kind": "miner"}}, container=guaranteed)
    (message,) = soon(lambda: miner.events("QuotadPaused"))
    assert "session agents/pod/miner was paused by budgets.cpu_time" in message
    assert soon(lambda: miner.condition("QuotadTripped").get("status") == "True")
    assert stops_growing(cpu := cpu_of(cluster, miner), 1)

    inside = ["kubectl", "exec", "-n", "quotad", cluster.daemon()["metadata"]["name"], "--"]
    assert "only `kubectl quotad`" in cluster.plane.attempt(*inside, "sh", "-c", "id", user="on-call").stderr
    as_another = [*inside, "env", "QUOTAD_ON_BEHALF_OF=admin", "quotad", "status"]
    assert "only `kubectl quotad`" in cluster.plane.attempt(*as_another, user="on-call").stderr
    installed = Path(sys.executable).with_name("kubectl-quotad")
    assert "forbidden" in cluster.plane.attempt(installed, "status", "agents/pod/miner", user="stranger").stderr
    cluster.on_call("override", "agents/pod/miner", "budgets.cpu_time", "1h", "--ttl", "1h", "--reason", "a build")
    cluster.on_call("resume", "agents/pod/miner", "--reason", "a build")

    assert not stops_growing(cpu, 1)
    soon(lambda: miner.events("QuotadResumed"))
    assert '"by": "on-call through root"' in cluster.log()

    cluster.ask("sessions/agents%2Fpod%2Fminer/terminate", {"reason": "a test"})
    soon(lambda: miner.get()["status"]["phase"] == "Failed" and not cluster.node.cgroup_of(miner))
    assert miner.get()["status"]["containerStatuses"][0]["restartCount"] == 0
    assert miner.events("QuotadTerminated")


def test_a_trip_survives_a_liveness_probes_kill(cluster, receiver):
    probe = {"httpGet": {"port": 8080, "path": "/hostname"}, "periodSeconds": 3, "timeoutSeconds": 3}
    script = f"httpd -p 8080 -h /etc; echo started | nc {PUBLIC[4]} {PORT}; sleep 600"
    refused = cluster.pod("agents", "probed", script, container={"livenessProbe": probe})
    assert "would turn a pause into a kill" in soon(lambda: refused.events("FailedCreatePodSandBox"))[0]
    refused.delete()

    pod = cluster.pod("probed", "probed", script, container={"livenessProbe": probe})
    soon(lambda: receiver.connections)
    cluster.ask("sessions/probed%2Fpod%2Fprobed/pause", {"reason": "a test"})
    soon(lambda: pod.events("Killing"))
    cgroup = cluster.node.cgroup_of(pod)
    soon(lambda: "sleep 600" not in cluster.node.sh(f"ps -o args= -p $(cat {cgroup}/*/cgroup.procs | paste -sd,)"))
    time.sleep(5)
    assert "frozen 1" in cluster.node.sh(f"cat {cgroup}/cgroup.events")
    assert len(receiver.connections) == 1
    pod.delete()
    cluster.deleted = pod


@pytest.fixture(scope="module")
def upload(cluster, world):
    """To two hosts: one that the policy allows, and one that it comes to."""
    allowed, other = Receiver(world.internet, PORT + 2), Receiver(world.internet, PORT + 3)
    steady = f"while :; do head -c 10000 /dev/zero; sleep 1; done | nc {PUBLIC[4]} {allowed.port}"
    knock = f"while :; do echo hi | nc -w 2 {OTHER_PUBLIC[4]} {other.port}; sleep 1; done"
    pod = cluster.pod("agents", "upload", f"{steady} & {knock}")
    soon(lambda: allowed.bytes)
    yield pod, allowed, other
    allowed.close()
    other.close()


def test_a_policy_edit_takes_effect_and_a_broken_one_changes_nothing_and_alerts(cluster, upload):
    _, allowed, other = upload
    assert not other.connections
    cluster.edit_policy(policy(allow=["public"]))
    soon(lambda: other.connections)

    cluster.edit_policy(policy(allow=[]).replace("limits", "limts"))
    (alert,) = soon(lambda: cluster.owner.data("node.firing"))
    assert "did you mean limits?" in alert["details"][0]
    assert not stops_growing(lambda: allowed.bytes, 4)

    cluster.edit_policy(policy())
    soon(lambda: cluster.owner.data("node.resolved"))


def test_a_broken_policy_does_not_roll_out(cluster):
    done = cluster.plane.helm("upgrade", values=cluster.values | {"policy": policy(alow=[])}, check=False)
    assert done.returncode == 1
    assert "did you mean allow?" in done.stdout + done.stderr
    kept = cluster.plane.call("GET", "/api/v1/namespaces/quotad/configmaps/quotad-policy")
    assert kept["data"]["policy.yaml"] == policy()


def test_a_rolling_upgrade_opens_no_gap_and_loses_no_totals(cluster, upload):
    _, allowed, other = upload
    old, knocks = cluster.daemon()["metadata"]["uid"], len(other.connections)
    assert not {"task_failed", "repaired"} & {json.loads(line)["event"] for line in cluster.log().splitlines()}
    cluster.values["settings"]["drill_every"] = "off"
    cluster.plane.helm("upgrade", "--no-hooks", "--force-conflicts", values=cluster.values)

    soon(lambda: (cluster.daemon() or {"metadata": {"uid": old}})["metadata"]["uid"] != old)
    waiting, free = cluster.pod("agents", "waiting"), cluster.pod("other", "free")
    assert "the pod waits for it" in soon(lambda: waiting.events("FailedCreatePodSandBox"))[0]
    soon(lambda: free.get()["status"]["phase"] == "Running")
    assert not free.events("FailedCreatePodSandBox")
    soon(lambda: waiting.get()["status"]["phase"] == "Running", 240)

    assert (len(allowed.connections), len(other.connections)) == (1, knocks)
    assert not stops_growing(lambda: allowed.bytes, 4)
    received = allowed.bytes
    assert received <= cluster.status("agents/pod/upload")["used"]["network_sent"] < 1.2 * allowed.bytes


def test_a_deleted_pod_and_then_an_uninstall_leave_nothing_on_the_node(cluster, upload):
    pod, _, other = upload
    address = cluster.early.get()["status"]["podIP"]
    holds = f"nft list ruleset | grep -cw {address}"
    assert cluster.node.sh(holds) != "0"
    cluster.early.delete()
    soon(lambda: cluster.status("agents/pod/early")["sandboxes"][0]["state"] == "exited")
    soon(lambda: cluster.node.sh(holds) == "0" and not cluster.node.cgroup_of(cluster.early))
    assert cluster.deleted.get()["kind"] == "Status"
    knocks = len(other.connections)
    assert " bpf " in cluster.node.sh(LEFTOVERS)

    cluster.plane.run("helm", "uninstall", "quotad", "-n", "quotad")

    assert cluster.node.sh(LEFTOVERS) == ""
    assert cluster.node.sh(f"cat {cluster.node.cgroup_of(pod)}/memory.max") == "max"
    soon(lambda: len(other.connections) > knocks)
    assert not pod.condition("QuotadHeld")
    after = cluster.pod("agents", "after")
    soon(lambda: after.get()["status"]["phase"] == "Running")
