"""The daemon and its CNI plugin, against a real API server and a real CNI."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from quotad.kubernetes import api
from tests.lab.boxes import SPIN
from tests.lab.cluster import PodObject
from tests.lab.daemon import HAIR_TRIGGER, provoke
from tests.lab.pods import LAYOUTS, NODE, Pod, PodNode
from tests.lab.traffic import Receiver, stops_growing, try_connect
from tests.lab.world import OTHER_PUBLIC, PUBLIC, eventually, sh

AGENTS = {
    "name": "agents",
    "labels": {"Tier": "free"},
    "pod_labels": ["profile"],
    "profiles": ["wider"],
    "credentials": {"vault": ["leased/creds/agents/*"]},
}
WARM, CLAIMED = "agents.x-k8s.io/warm-pool-sandbox", "agents.x-k8s.io/claim-uid"
OPEN = {"network": {"allow": list(PUBLIC.values())}}


def new_node(plane, **settings):
    node = PodNode(plane, [AGENTS | {"warm_pools": True}, {"name": "probed", "pause_may_kill": True}], **settings)
    node.profiles = {"open": OPEN, "wider": {"network": {"allow": ["public"]}}, "hair": HAIR_TRIGGER}
    node.profiles |= {"gpu": {"budgets": {"gpu_time": "1s"}}, "space": {"limits": {"disk_space": "1Gi"}}}
    node.write_policy()
    return node


@pytest.fixture(scope="module")
def shared_node(plane, vault):
    node = new_node(plane, issuers={"vault": vault.settings}).start()
    yield node
    node.close()


@pytest.fixture
def node(shared_node):
    yield shared_node
    assert not shared_node.failures()


@pytest.fixture
def new_pod(request, closing):
    def make(name, namespace="agents", profile="open", annotations=None, labels=None, owners=(), node=None, **options):
        meta = {"labels": {"profile": profile, **(labels or {})}, "annotations": annotations or {}}
        meta["ownerReferences"] = [{"apiVersion": "lab/v1", "kind": kind, "name": of, "uid": of} for kind, of in owners]
        return closing(Pod(node or request.getfixturevalue("node"), namespace, name, meta=meta, **options))

    return make


def started(pod):
    assert pod.start() is None
    return pod


def reaches(pod, receiver, hosts=PUBLIC):
    return [try_connect(pod, host, receiver.port, 0.5) == "open" for host in hosts.values()]


@pytest.mark.parametrize("layout", LAYOUTS, ids="-".join)
def test_a_pod_is_held_with_all_its_containers_under_either_driver(node, new_pod, layout):
    pod = started(new_pod("-".join(layout).lower(), layout=layout, profile="hair"))
    (late := pod.cgroup / "an-ephemeral-container").mkdir()
    pod.spawn(f"echo $$ > {late}/cgroup.procs; {SPIN}")
    assert not stops_growing(pod.cpu_seconds, 0.05)
    provoke(pod)
    eventually(lambda: "frozen 1" in (late / "cgroup.events").read_text())
    assert stops_growing(pod.cpu_seconds, 0.05)


def test_only_selected_namespaces_are_held(node, new_pod, receiver):
    held, free = started(new_pod("held")), started(new_pod("free", "other"))
    assert reaches(free, receiver, OTHER_PUBLIC) == reaches(held, receiver) == [True, True]
    assert reaches(held, receiver, OTHER_PUBLIC) == [False, False]
    status = node.client.status(held.held_in())
    assert status["labels"] == {"namespace": "agents", "Tier": "free", "profile": "open"}
    assert status["sandboxes"][0]["pod"] == "agents/held"


def test_an_author_cannot_choose_what_the_namespace_does_not_allow(node, new_pod, receiver):
    assert "may not choose the profile 'open'" in new_pod("a", annotations={"quotad.profile": "open"}).start()
    by_label = started(new_pod("b", "probed", profile="wider", labels={"namespace": "agents"}))
    assert reaches(by_label, receiver) == [False, False]
    allowed = started(new_pod("c", annotations={"quotad.profile": "wider"}))
    assert reaches(allowed, receiver, OTHER_PUBLIC) == [True, True]
    assert "may have only letters" in new_pod("d", annotations={"quotad.session": "a b"}).start()

    assert "set warm_pools for probed" in new_pod("f", "probed", labels={WARM: "pool"}).start()

    by_label.patch(annotations={"quotad.session": "another", "note": "a\u0085b\u2028c"})
    by_label.patch(labels={WARM: "pool"})
    by_label.patch(labels={CLAIMED: "me"})
    started(new_pod("e")).held_in()
    assert by_label.held_in() == "probed/pod/b"
    assert not node.client.sessions()["daemon"]["faults"]


def test_session_ids_come_from_the_annotation_the_owner_or_the_pod(new_pod):
    pods = {
        "agents/run-7": new_pod("a", annotations={"quotad.session": "run-7"}, owners=[("Job", "build")]),
        "probed/run-7": new_pod("a", "probed", annotations={"quotad.session": "run-7"}),
        "agents/job/build": new_pod("b", owners=[("Job", "build")]),
        "agents/sandbox/dev": new_pod("c", owners=[("Sandbox", "dev")]),
        "agents/pod/d": new_pod("d", owners=[("ReplicaSet", "web")]),
    }
    assert [started(pod).held_in() for pod in pods.values()] == list(pods)
    assert len({started(new_pod("x" * 252 + last)).held_in() for last in "ab"}) == 2


def test_a_pod_that_is_restarted_or_made_again_continues_its_totals_and_stays_tripped(node, new_pod, receiver):
    first = started(new_pod("first", owners=[("Job", "retried")]))
    assert reaches(first, receiver) == [True, True]
    assert reaches(started(first), receiver) + reaches(first, receiver, OTHER_PUBLIC) == [True, True, False, False]
    session = first.held_in()
    first.close()
    second = started(new_pod("second", owners=[("Job", "retried")]))
    assert reaches(second, receiver) == [True, True]
    assert node.client.status(session)["used"]["connections"] == 8

    node.client.command(session, "terminate", "a test")
    eventually(lambda: second.get()["status"]["phase"] == "Failed")
    assert "is tripped" in second.start()
    assert "is tripped" in new_pod("third", owners=[("Job", "retried")]).start()


def test_a_warm_pod_is_held_from_the_start_and_bound_once_when_claimed(node, new_pod, receiver):
    pod = started(new_pod("pooled", profile="none", labels={WARM: "pool"}, owners=[("Sandbox", "pooled")]))
    assert (pod.held_in(), reaches(pod, receiver)) == ("agents/warm/pooled", [False, False])

    pod.patch(labels={CLAIMED: "1", "profile": "open"}, annotations={"quotad.session": "claimed"})
    eventually(lambda: pod.held_in() == "agents/claimed")
    assert reaches(pod, receiver) == [True, True]
    assert node.client.status("agents/claimed")["used"]["connections"] == 2
    assert node.client.status("agents/warm/pooled")["sandboxes"] == []

    node.client.command("agents/claimed", "pause", "a test")
    assert pod.frozen
    pod.patch(labels={CLAIMED: "2"}, annotations={"quotad.session": "afresh"})
    latecomer = started(new_pod("latecomer", profile="open", labels={WARM: "pool"}))
    latecomer.patch(labels={CLAIMED: "3"}, annotations={"quotad.session": "claimed"})
    assert "is paused" in eventually(lambda: latecomer.events("QuotadPaused"))[0]
    assert latecomer.frozen
    assert (pod.held_in(), pod.frozen) == ("agents/claimed", True)


def test_kubelet_reaches_the_ports_of_the_probes_and_nobody_else_does(world, new_pod, closing, v):
    container = {"ports": [{"name": "web", "containerPort": 8080}], "readinessProbe": {"httpGet": {"port": "web"}}}
    pod, neighbour = started(new_pod(f"probe-{v}", container=container)), started(new_pod(f"near-{v}", "other"))
    for port in (8080, 8081):
        closing(Receiver(pod, port))
        closing(Receiver(neighbour, port))
    assert try_connect(world.node, pod.address[v], 8080) == try_connect(world.internet, neighbour.address[v], 8080)
    assert try_connect(world.node, neighbour.address[v], 8081) == "open"
    callers = [(world.node, 8081), (neighbour, 8080), (world.internet, 8080)]
    assert "open" not in [try_connect(caller, pod.address[v], port, 0.5) for caller, port in callers]


def test_a_pause_may_become_a_kill_only_where_the_operator_chose_that(plane, new_pod):
    plane.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", {"metadata": {"name": "vm"}, "handler": "kata-qemu"})
    probed = {"container": {"startupProbe": {"exec": {"command": ["true"]}}}}
    for name, spec in {"startup": probed, "kata": {"runtimeClassName": "vm"}}.items():
        assert name in new_pod(name, **spec).start().lower()
        started(new_pod(name, "probed", **spec))


def test_a_pod_whose_vmm_is_outside_its_cgroup_is_ended(plane, new_pod, closing):
    plane.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", {"metadata": {"name": "vm"}, "handler": "kata-qemu"})
    inside, outside = (started(new_pod(name, "probed", runtimeClassName="vm")) for name in ("inside", "outside"))
    with outside.inside():
        vmm = subprocess.Popen(["sleep", "20"])
    for pod in (inside, outside):
        plane.call("PATCH", f"{pod.path}/status", {"status": {"podIPs": [{"ip": pod.address[4]}]}})
    assert "sandbox_cgroup_only" in eventually(lambda: outside.events("QuotadTerminated"))[0]
    vmm.kill()
    vmm.wait()
    assert not inside.empty


def test_a_datapath_that_skips_netfilter_is_refused(new_pod):
    pod = new_pod("redirected")
    redirect = "tc qdisc add dev {0} clsact; tc filter add dev {0} ingress u32 match u32 0 0 "
    redirect += "action mirred egress redirect dev uplink"
    pod.before_next_plugin = lambda: sh(redirect.format(pod.link))
    assert "could send traffic round nftables" in pod.start()


def test_gpus_come_from_the_pod_and_what_cannot_be_held_is_refused(node, new_pod):
    pod = started(new_pod("trainer", profile="gpu", container={"resources": {"limits": {"nvidia.com/gpu": 4}}}))
    trip = node.wait_for_trip(pod.held_in())
    assert (trip["rule"], pod.frozen) == ("budgets.gpu_time", True)
    assert node.client.status(pod.held_in())["used"]["wall_time"] == pytest.approx(0.25, abs=0.1)
    claims = [{"name": "a", "resourceClaimName": "a"}]
    assert "resource claims" in new_pod("claims", profile="gpu", resourceClaims=claims).start()
    assert "no one folder to cap" in new_pod("space", profile="space").start()


def test_a_pod_names_only_the_credentials_that_its_namespace_may(node, new_pod, vault):
    vault.call("sys/mounts/leased", {"type": "kv"})

    def naming(path):
        vault.call(f"leased/creds/{path}", {"password": "a", "ttl": "1h"})
        lease = vault.call(f"leased/creds/{path}")[1]["lease_id"]
        return lease, {"quotad.credentials": json.dumps([{"issuer": "vault", "type": "lease", "value": lease}])}

    def is_live(lease):
        return vault.call("sys/leases/lookup", {"lease_id": lease})[0] == 200

    (ours, named), (theirs, stolen) = naming("agents/db"), naming("payments/db")
    assert "do not let pods in agents name" in new_pod("thief", annotations=stolen).start()
    assert "do not let pods in probed name" in new_pod("thief", "probed", annotations=named).start()
    assert "must be a JSON list" in new_pod("typo", annotations={"quotad.credentials": "vault"}).start()
    pod = started(new_pod("leased", profile="hair", annotations=named))
    assert is_live(ours)
    provoke(pod)
    eventually(lambda: not is_live(ours))
    assert is_live(theirs)
    node.settle(pod.held_in())
    pod.close()
    started(new_pod("leased", profile="hair", annotations=named))


def test_a_hundred_pods_that_connect_at_once_leak_nothing(node, new_pod, receiver, wire):
    pod = new_pod("eager")
    # Without duplicate address detection's wait, a start takes milliseconds.
    ipv4_only = {**node.cni["ipam"], "ranges": node.cni["ipam"]["ranges"][:1], "routes": node.cni["ipam"]["routes"][:1]}
    (node.conf / "10-pods.conf").write_text(json.dumps(node.cni | {"ipam": ipv4_only}))
    eventually(lambda: "fd00" not in (node.conf / "00-00-quotad.conflist").read_text())
    try:
        outcomes = {try_connect(started(pod), OTHER_PUBLIC[4], receiver.port) for _ in range(100)}
    finally:
        (node.conf / "10-pods.conf").write_text(json.dumps(node.cni))
        eventually(lambda: "fd00" in (node.conf / "00-00-quotad.conflist").read_text())
    assert (outcomes, wire.ip_bytes(receiver.port)) == ({"refused"}, 0)


def test_with_the_daemon_down_selected_pods_wait_and_others_start(plane, new_pod, closing, receiver):
    node = closing(new_node(plane)).start()
    before = {path: path.read_bytes() for path in node.conf.iterdir() if "quotad" not in path.name}
    node.kill()
    (node.conf / "10-pods.conf").write_text(json.dumps(node.cni))
    assert "the pod waits for it" in new_pod("waits", node=node).start()
    assert reaches(started(new_pod("goes", "other", node=node)), receiver) == [True, True]

    assert list(node.bin.glob("quotad-*/lib/*/http/__pycache__/client.*.pyc")), "each pod would pay for compiling it"
    hide = f"mount -t tmpfs none {Path(sys.executable).resolve().parents[1]} && mount -t tmpfs none /usr"
    bare = f"{hide} && echo '{{}}' | CNI_COMMAND=VERSION {node.bin}/quotad"
    assert "1.0.0" in json.loads(subprocess.check_output(["unshare", "-m", "sh", "-c", bare]))["supportedVersions"]

    assert node.cli("uninstall", "--yes").returncode == 0
    assert {path: path.read_bytes() for path in (*node.conf.iterdir(), *node.bin.iterdir())} == before
    assert reaches(started(new_pod("unheld", node=node)), receiver, OTHER_PUBLIC) == [True, True]


def test_pods_that_were_running_are_held_or_else_reported(plane, new_pod, closing, receiver, owner):
    node = closing(new_node(plane, receivers={"owner": owner.settings}))
    probe = {"livenessProbe": {"exec": {"command": ["true"]}}}
    plain, probed = started(new_pod("plain", node=node)), started(new_pod("probed", node=node, container=probe))
    # The daemon must page through these to find the two above.
    crowd = [PodObject(plane, "agents", f"a-{number}", nodeName=NODE) for number in range(api.PAGE + 1)]
    assert reaches(plain, receiver, OTHER_PUBLIC) == [True, True]
    node.start()
    plain.held_in()
    assert reaches(plain, receiver, OTHER_PUBLIC) == [False, False]
    assert "does NOT hold it" in eventually(lambda: probed.events("QuotadNotHeld"))[0]
    assert "agents/probed is running unheld" in eventually(lambda: owner.data("node.firing"))[0]["details"][0]
    probed.close()
    eventually(lambda: owner.data("node.resolved"))

    (node.conf / "00-00-a.conflist").write_text(json.dumps(node.cni))
    eventually(lambda: len(owner.data("node.firing")) == 2)
    assert "pods would start unheld" in node.client.sessions()["daemon"]["faults"][0]
    for pod in crowd:
        pod.delete(at_once=True)


def test_an_api_server_outage_releases_nothing_and_the_trip_shows_afterwards(plane, node, new_pod, receiver):
    pod, miner = started(new_pod("steady")), started(new_pod("tripper", profile="hair"))
    session = miner.held_in()
    plane.stop("kube-apiserver")
    try:
        eventually(lambda: "cannot be reached" in str(node.client.sessions()["daemon"]["faults"]))
        assert reaches(pod, receiver) + reaches(pod, receiver, OTHER_PUBLIC) == [True, True, False, False]
        node.trip(session, miner)
        assert miner.frozen
    finally:
        plane.start_api_server()
    assert "budgets.connections" in eventually(lambda: miner.events("QuotadPaused"), 15)[0]
    eventually(lambda: miner.condition("QuotadTripped")["status"] == "True", 15)
    assert len(miner.events("QuotadPaused")) == 1

    miner.delete()
    eventually(lambda: miner.empty, 15)
    assert miner.read("cgroup.freeze") == "1"


def test_a_pods_trip_is_finished_after_a_crash_and_a_withdrawn_profile_stays_withdrawn(plane, new_pod, closing):
    node = closing(new_node(plane))
    node.start([sys.executable, "-m", "tests.lab.crashing", "quotad.daemon.containment.impose"])
    miner = started(new_pod("crasher", node=node, profile="hair"))
    started(new_pod("chooser", node=node, annotations={"quotad.profile": "wider", "quotad.session": "wide"}))
    node.process.send_signal(signal.SIGUSR1)
    eventually(lambda: node.count("armed"))
    provoke(miner)
    assert node.process.wait(20) == -signal.SIGKILL

    node.env["QUOTAD_KUBERNETES"] = node.env["QUOTAD_KUBERNETES"].replace('["wider"]', "[]")
    node.start()

    assert "budgets.connections" in eventually(lambda: miner.events("QuotadPaused"), 15)[0]
    assert miner.frozen
    assert "may no longer choose" in new_pod("joiner", node=node, annotations={"quotad.session": "wide"}).start()
    miner.delete()
    eventually(lambda: miner.empty, 15)
    assert miner.read("cgroup.freeze") == "1"


def test_a_terminated_pod_fails_even_if_its_event_is_refused(plane, node, new_pod):
    pod = started(new_pod("unsung", "probed"))
    policies = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolic"
    events = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["events"]}
    refusing = {"matchConstraints": {"resourceRules": [events]}, "validations": [{"expression": "false"}]}
    plane.call("POST", f"{policies}ies", {"metadata": {"name": "mute"}, "spec": refusing})
    binding = {"policyName": "mute", "validationActions": ["Deny"]}
    plane.call("POST", f"{policies}ybindings", {"metadata": {"name": "mute"}, "spec": binding})
    try:
        about = {"metadata": {"generateName": "a"}, "involvedObject": {"namespace": "probed"}}
        eventually(lambda: "denied request" in str(plane.call("POST", "/api/v1/namespaces/probed/events", about)), 15)

        node.client.command(pod.held_in(), "terminate", "a test")

        eventually(lambda: pod.get()["status"]["phase"] == "Failed")
        assert not pod.events("QuotadTerminated")
    finally:
        plane.call("DELETE", f"{policies}ybindings/mute")


def test_a_watch_from_a_forgotten_version_ends_so_that_the_pods_are_listed_again(plane, monkeypatch):
    """The 410 comes inside a stream that began with 200."""
    monkeypatch.setitem(os.environ, "KUBECONFIG", str(plane.kubeconfig))

    async def watch(version):
        changes, server = [], api.Api()
        version = version or (await server.pods_on("elsewhere"))[1]
        watching = asyncio.create_task(server.watch_pods("elsewhere", version, lambda kind, _: changes.append(kind)))
        PodObject(plane, "other", f"watched-{version}", nodeName="elsewhere")
        ended, _ = await asyncio.wait([watching], timeout=1)
        watching.cancel()
        return changes, [each.result() for each in ended]

    assert asyncio.run(watch(None)) == (["ADDED"], [])
    assert asyncio.run(watch("1")) == ([], [None])
