"""What a restarted daemon needs to take a sandbox back."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from quotad.kernel.limits import Ceilings
from quotad.kernel.links import Link

Runtime = Literal["process", "gvisor", "vm"]


class Control(BaseModel):
    state: Literal["enforced", "observed", "unavailable"]
    limit: float | None = None
    cause: str | None = None


class SandboxRecord(BaseModel):
    id: str
    session: str
    boot_id: str
    cgroup: Path
    cgroup_id: int
    runtime: Runtime
    launched: bool
    """quotad made its cgroup and link, for `quotad run`, and removes them."""
    links: tuple[Link, ...]
    ceilings: Ceilings = Ceilings()
    readings: dict[str, float] = {}
    """By budget, the cgroup's counter when it was last charged."""
    limit_hits: dict[str, int] = {}
    controls: dict[str, Control] = {}
    """As last read back."""
    attached_at: float
    released_at: float | None = None
