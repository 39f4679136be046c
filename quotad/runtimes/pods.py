"""Finding a pod on the node: its cgroup, which holds all its containers, and its links."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from quotad.errors import Refused
from quotad.kernel import links
from quotad.kernel.cgroup import cgroup_of, pids_under
from quotad.policy.addresses import Address
from quotad.store.sandbox_record import Runtime


def runtime_of(handler: str) -> Runtime:
    """By the handler of its RuntimeClass, which only the cluster's operator names."""
    return "vm" if "kata" in handler else "gvisor" if "runsc" in handler or "gvisor" in handler else "process"


def find_cgroup(parent: Path, uid: str) -> Path | None:
    """Under either driver, any QoS class and any cgroup root. No pod is entered: its author may name what is in it."""
    for child in parent.glob("*/"):
        name = child.name
        if name == f"pod{uid}" or name.endswith(f"-pod{uid.replace('-', '_')}.slice"):
            return child
        is_kubelets = ("kube" in name or name in {"burstable", "besteffort"}) and "-pod" not in name
        if is_kubelets and (found := find_cgroup(child, uid)):
            return found
    return None


def is_running(cgroup: Path) -> bool:
    return next(pids_under(cgroup), None) is not None


def find_links(network: str | None, cgroup: Path, addresses: Sequence[Address]) -> tuple[list[links.Link], int]:
    """The links and the id of a pod's network namespace: the one that is given, or else its processes'."""
    try:
        if network is None:
            pids = links.one_in_each_namespace(pids_under(cgroup))
            if not pids or any(map(links.shares_node_network, pids)):
                raise Refused("it shares the node's network, where no rule can tell its traffic from the node's")
            network = links.network_of(min(pids))
        return links.links_of(network, addresses), links.namespace_id_of(network)
    except FileNotFoundError, ProcessLookupError:
        raise Refused("its network went away meanwhile") from None


def has_vmm_outside(cgroup: Path, root: Path, namespace_ids: Sequence[int]) -> bool:
    """Kata runs its VMM in the pod's network namespace, but by default not in the pod's cgroup."""
    outside = []
    for pid in psutil.pids():
        with suppress(OSError):
            if os.readlink(f"/proc/{pid}/exe") and not cgroup_of(pid, root).is_relative_to(cgroup):  # noqa: PTH115
                outside.append(pid)
    for pid in links.one_in_each_namespace(outside):
        with suppress(OSError):
            if not links.shares_node_network(pid) and links.namespace_id_of(links.network_of(pid)) in namespace_ids:
                return True
    return False
