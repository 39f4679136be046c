"""The chart's objects, against a real API server."""

import json

import pytest
from ruamel.yaml import YAML

from tests.lab.cluster import PodObject, pause_between
from tests.lab.world import eventually

VALUES = {"image": {"repository": "localhost/quotad"}, "namespaces": ["agents"]}
ROSTER = "/apis/quotad.internal/v1/namespaces/quotad/rosters"
ESCAPES = {
    "hostNetwork": {"hostNetwork": True},
    "hostPID": {"hostPID": True},
    "privileged": {"container": {"securityContext": {"privileged": True}}},
    "remove privileged": {"initContainers": [{"name": "a", "image": "a", "securityContext": {"privileged": True}}]},
    "capability": {"container": {"securityContext": {"capabilities": {"add": ["SYS_ADMIN"]}}}},
    "hostPath": {"volumes": [{"name": "a", "hostPath": {"path": "/sys/fs/cgroup"}}]},
    "remove host": {"container": {"readinessProbe": {"httpGet": {"host": "10.20.0.5", "port": 80}}}},
}


def install(plane):
    plane.helm("install", "--no-hooks", values=VALUES)
    roster = {"apiVersion": "quotad.internal/v1", "kind": "Roster", "metadata": {"name": "quotad"}}
    eventually(pause_between(lambda: plane.call("POST", ROSTER, roster)["kind"] == "Roster"))
    refusals = (("hostPID", {"hostPID": True}), ("does not guard", {"nodeName": "new"}))
    for number, (cause, spec) in enumerate(refusals):
        names = (f"wait-{number}-{each}" for each in range(1000))
        eventually(pause_between(lambda: cause in str(PodObject(plane, "agents", next(names), **spec).refusal)), 60)  # noqa: B023


@pytest.fixture(scope="module")
def installed(plane):
    install(plane)


@pytest.mark.parametrize("cause", ESCAPES)
def test_a_pod_that_could_get_round_quotad_is_refused_only_where_it_is_selected(plane, installed, cause):
    name = cause.lower().replace(" ", "-")
    assert PodObject(plane, "other", name, **ESCAPES[cause]).refusal is None
    assert cause in PodObject(plane, "agents", name, **ESCAPES[cause]).refusal


def test_an_ephemeral_container_may_not_be_privileged(plane, installed):
    pod = PodObject(plane, "agents", "debugged")

    def debug(**context):
        spec = {"ephemeralContainers": [{"name": "debug", "image": "a", "securityContext": context}]}
        return plane.call("PATCH", f"{pod.path}/ephemeralcontainers", {"spec": spec})

    assert "privileged" in debug(privileged=True)["message"]
    assert debug()["kind"] == "Pod"


def test_a_pod_is_kept_off_a_node_until_that_is_guarded_and_after_a_reinstall_too(plane, installed):
    for round_ in ("first", "second"):
        pod = PodObject(plane, "agents", round_)

        def bind(pod=pod):
            return plane.call(
                "POST", f"{pod.path}/binding", {"metadata": {"name": pod.name}, "target": {"name": "new"}}
            )

        assert "does not guard the node new" in bind()["message"]
        plane.call("PATCH", f"{ROSTER}/quotad", {"nodes": {"new": 1}})
        eventually(pause_between(lambda bind=bind: bind()["status"] == "Success"))
        if round_ == "first":
            plane.run("helm", "uninstall", "quotad", "-n", "quotad", "--no-hooks")
            names = (f"free-{each}" for each in range(1000))
            eventually(pause_between(lambda: not PodObject(plane, "agents", next(names), nodeName="a").refusal), 30)  # noqa: B023
            install(plane)


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"namespaces": []}, "namespaces"),
        ({"namespaces": ["quotad"]}, "cannot hold the namespace that it runs in"),
        ({"namespaces": [{"name": "agents", "profile": "a"}]}, "profile"),
        ({"namepsaces": ["a"]}, "namepsaces"),
        ({"settings": {"issuers": {"vault": {"kind": "vault", "token": "in-the-open"}}}}, "token"),
    ],
)
def test_bad_values_are_refused(plane, values, complaint):
    done = plane.helm("template", values=VALUES | values, check=False)
    assert done.returncode == 1
    assert complaint in done.stderr


def test_the_monitoring_objects_carry_the_rules_and_the_dashboard(plane):
    metrics = dict.fromkeys(("podMonitor", "prometheusRule", "dashboard"), True)
    rendered = YAML(typ="safe").load_all(plane.helm("template", values=VALUES | {"metrics": metrics}))
    objects = {(each["kind"], each["metadata"]["name"]): each for each in rendered if each}
    assert objects["PrometheusRule", "quotad"]["spec"]["groups"][0]["rules"][0]["alert"] == "QuotadGone"
    assert json.loads(objects["ConfigMap", "quotad-dashboard"]["data"]["quotad.json"])["panels"]
    daemon = objects["DaemonSet", "quotad"]["spec"]["template"]
    assert objects["PodMonitor", "quotad"]["spec"]["selector"]["matchLabels"] == daemon["metadata"]["labels"]
