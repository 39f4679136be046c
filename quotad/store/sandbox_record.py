"""What a restarted daemon needs to take a sandbox back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from quotad.kernel.limits import Ceilings
from quotad.kernel.links import Link
from quotad.kernel.workspaces import Workspace
from quotad.policy.base import IpAddress

Runtime = Literal["process", "gvisor", "vm"]


class Monitor(BaseModel):
    """A VM's monitor, and what quotad has asked of it."""

    kind: str
    socket: str
    socket_id: tuple[int, int]
    memory_needed: int = 0
    asked_to_pause: bool = False
    confirmed_paused: bool = False


class PodRecord(BaseModel):
    namespace: str
    name: str
    uid: str
    is_warm: bool = False
    """It has yet to be claimed from its pool."""
    probe_ports: tuple[int, ...] = ()
    probed_from: tuple[IpAddress, ...] = ()


@dataclass(frozen=True, slots=True)
class Control:
    state: Literal["enforced", "observed", "unavailable"]
    limit: float | None = None
    level: float | None = None
    """For a signal: where it stands, in the unit of its threshold."""
    cause: str | None = None


class SandboxRecord(BaseModel, cache_strings="keys"):
    id: str
    session: str
    boot_id: str
    cgroup: Path
    cgroup_id: int
    runtime: Runtime
    launched: bool
    """quotad made its cgroup and link, for `quotad run`, and removes them."""
    links: tuple[Link, ...]
    namespaces: tuple[int, ...] = ()
    """Its network namespaces, by the node's ids for them, which are reused."""
    monitor: Monitor | None = None
    pod: PodRecord | None = None
    workspace: Workspace | None = None
    gpus: int | None = None
    """None if it cannot be known."""
    ceilings: Ceilings = Field(default_factory=Ceilings)
    readings: dict[str, float] = {}
    """By budget, the cgroup's counter when it was last charged."""
    limit_hits: dict[str, int] = {}
    controls: dict[str, Control] = {}
    """As last read back."""
    attached_at: float
    released_at: float | None = None
