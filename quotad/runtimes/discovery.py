"""From what `attach` was told to a cgroup and the links that are its only way out."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, Field, IPvAnyAddress, model_validator

from quotad.errors import Refused
from quotad.kernel import links, workspaces
from quotad.kernel.cgroup import cgroup_of, pids_under
from quotad.kernel.links import Link
from quotad.kernel.workspaces import Workspace
from quotad.policy.base import AnyCase
from quotad.runtimes import gpus, monitors
from quotad.store.sandbox_record import Monitor, PodRecord, Runtime

AbsolutePath = Annotated[str, Field(pattern=r"^/[^\x00]*$")]


class Target(BaseModel, extra="forbid"):
    pid: Annotated[int, Field(gt=0, lt=2**31)] | None = None
    cgroup: Annotated[str, Field(pattern=r"^[^\x00]+$")] | None = None
    link: Annotated[str, Field(pattern=r"^[!-~]{1,15}$")] | None = None
    addresses: list[IPvAnyAddress] = []
    mac: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{2}(:[0-9a-fA-F]{2}){5}$")] | None = None
    runtime: Annotated[Runtime, AnyCase] | None = None
    vmm: Annotated[str, AnyCase] | None = None
    vmm_socket: AbsolutePath | None = None
    workspace: AbsolutePath | None = None
    rootfs: AbsolutePath | None = None
    """Where a container's root is, in its own mount namespace, if it has not moved there yet."""
    gpus: Annotated[int, Field(ge=0, le=1024)] | None = None

    @model_validator(mode="after")
    def _one_way_in(self) -> Self:
        if (self.pid is None) == (self.cgroup is None):
            raise ValueError("give either --pid or --cgroup")
        if (self.vmm is None) != (self.vmm_socket is None):
            raise ValueError("give --vmm and --vmm-socket together")
        if self.vmm not in (None, *monitors.KINDS):
            raise ValueError(f"--vmm takes one of {', '.join(monitors.KINDS)}")
        return self


@dataclass(frozen=True)
class Found:
    cgroup: Path
    links: tuple[Link, ...]
    runtime: Runtime
    workspace: Workspace | None = None
    gpus: int | None = None
    namespaces: tuple[int, ...] = ()
    monitor: Monitor | None = None
    pod: PodRecord | None = None


def discover(target: Target, root: Path) -> Found:
    try:
        cgroup = cgroup_of(target.pid, root) if target.pid else _resolve(target.cgroup or "", root)
        if cgroup == root:
            raise Refused(
                "that is the root cgroup, which holds the whole node; start the sandbox in a cgroup of its own"
            )
        pids = [target.pid] if target.pid else []
        pids += pids_under(cgroup)
        found_links, namespaces = _find_links(target, pids)
        is_vm = target.vmm or any(link.kind == "tun" for link in found_links)
        runtime: Runtime = target.runtime or ("vm" if is_vm else "gvisor" if _runs_gvisor(pids) else "process")
        for link in found_links:
            _check_holds_tap(link, pids, cgroup)
        workspace, gpu_count = _find_resources(target, pids[0] if pids else None, runtime)
    except FileNotFoundError, ProcessLookupError:
        raise Refused(f"process {target.pid or 'in the cgroup'} has exited, or never existed") from None
    for path in (cgroup, *(workspace.folders if workspace else ())):
        if not str(path).isprintable():
            raise Refused(f"{str(path)!a} cannot be stored; give it a name that is printable UTF-8")
    return Found(cgroup, tuple(found_links), runtime, workspace, gpu_count, tuple(namespaces))


def _find_resources(target: Target, pid: int | None, runtime: Runtime) -> tuple[Workspace | None, int | None]:
    workspace = workspaces.named_workspace(Path(target.workspace), pid) if target.workspace else None
    if pid is None or runtime != "process":
        return workspace, target.gpus
    root = Path(f"/proc/{pid}/root")
    on_nodes_root = root.samefile("/")
    if target.rootfs and on_nodes_root:
        root = root / target.rootfs.lstrip("/")
    if workspace is None and (target.rootfs or not on_nodes_root):
        workspace = workspaces.writable_layer(root, pid)
    return workspace, gpus.count_under(root) if target.gpus is None else target.gpus


def _check_holds_tap(link: Link, pids: Sequence[int], cgroup: Path) -> None:
    """Some runtimes leave the VMM outside the cgroup that they report, where no limit would reach it."""
    if link.kind != "tun" or not links.has_carrier(link.ifindex):
        return
    for pid in pids:
        for descriptor in Path(f"/proc/{pid}/fdinfo").glob("*"):
            with suppress(OSError):
                if f"\niff:\t{link.name}\n" in descriptor.read_text(errors="replace"):
                    return
    raise Refused(f"the VMM that has {link.name} open is not in {cgroup}; attach the cgroup that holds it")


def _resolve(text: str, root: Path) -> Path:
    """A path in the file system, or one as /proc/PID/cgroup gives it."""
    path = (Path(text) if Path(text).is_relative_to(root) else root / text.lstrip("/")).resolve()
    if not (path.is_relative_to(root) and (path / "cgroup.procs").exists()):
        raise Refused(f"{text} is not a cgroup under {root}")
    return path


def _find_links(target: Target, pids: Sequence[int]) -> tuple[list[Link], list[int]]:
    """The links, and the ids of the network namespaces that its processes are in."""
    side = links.host_side(name=target.link) if target.link else None
    # A VMM is on the node's network, but its guest has only the tap.
    if target.link and (side is None or side["kind"] != "veth" or not pids):
        return [links.named_link(target.link, target.mac, target.addresses)], []
    if not pids:
        raise Refused("the cgroup is empty, so its network cannot be found; give --link, --mac and --address")
    found, namespaces = [], []
    for pid in links.one_in_each_namespace(pids):
        if links.shares_node_network(pid):
            raise Refused(
                f"process {pid} shares the node's network, where no rule can tell its traffic from the node's; "
                "give the sandbox a cgroup and a network namespace of its own, or name a VM's tap with --link"
            )
        found += links.links_of(links.network_of(pid), target.addresses)
        namespaces.append(links.namespace_id_of(links.network_of(pid)))
    if not namespaces:
        raise ProcessLookupError
    if target.addresses and len(found) != 1:
        raise Refused(f"--address needs a sandbox with one link, and this has {len(found)}")
    if target.link and target.link not in {link.name for link in found}:
        raise Refused(f"{target.link} does not lead to this sandbox; leave --link out, and quotad finds its links")
    return found, namespaces


def _runs_gvisor(pids: Sequence[int]) -> bool:
    """Judged by the node's own runsc binary, as a workload can give itself any name."""
    runsc = shutil.which("runsc")
    with suppress(OSError):
        return bool(runsc and pids and Path(f"/proc/{pids[0]}/exe").samefile(runsc))
    return False
