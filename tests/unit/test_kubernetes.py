"""quotad's copy of the node's CNI chain, and what it reads of a pod."""

import json
from pathlib import Path

import pytest

from quotad.errors import Refused
from quotad.kubernetes import cni_config
from quotad.kubernetes.pods import Container
from quotad.kubernetes.settings import Kubernetes


def keep(folder, *kinds):
    if kinds:
        chain = {"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": kind} for kind in kinds]}
        (folder / "10-pods.conflist").write_text(json.dumps(chain))
    return cni_config.keep(Kubernetes(namespaces=["agents"], cni_conf_dir=folder), Path("/run/a.sock"))


def kinds_in_force(folder):
    return [plugin["type"] for plugin in json.loads(min(folder.iterdir()).read_text())["plugins"]]


def test_the_gate_follows_the_cni_and_stays_while_that_is_away(tmp_path):
    assert keep(tmp_path, "bridge")
    (tmp_path / "10-pods.conflist").unlink()
    assert (keep(tmp_path), kinds_in_force(tmp_path)) == (False, ["bridge", "quotad"])
    assert (keep(tmp_path, "ptp", "portmap"), kinds_in_force(tmp_path)) == (True, ["ptp", "portmap", "quotad"])


@pytest.mark.parametrize("kind", ["multus-shim", "cilium-cni"])
def test_a_cni_that_would_undo_the_gate_is_refused(tmp_path, kind):
    with pytest.raises(Refused, match="use a node without it"):
        keep(tmp_path, kind)


@pytest.mark.parametrize("name", ["nvidia.com/gpu", "nvidia.com/pgpu", "nvidia.com/GH100_H100_PCIE", "amd.com/gpu"])
def test_gpus_are_counted_under_each_name(name):
    assert Container(name="a", resources={"limits": {name: "2", "nvidia.com/hostdev": "1", "cpu": "500m"}}).gpus == 2
