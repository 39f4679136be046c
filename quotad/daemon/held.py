"""A session while the enforcer has it in memory."""

import asyncio
from dataclasses import dataclass, field

from quotad.core.session import Session, Step
from quotad.daemon.sandbox import Sandbox
from quotad.kernel.meter import Account
from quotad.kernel.ruleset import Rules


@dataclass(eq=False)
class Held:
    session: Session
    sandboxes: dict[str, Sandbox] = field(default_factory=dict)
    account: Account | None = None
    """None while it has no sandbox."""
    timer: asyncio.TimerHandle | None = None
    idle_wakeups: int = 0
    saved_usage: dict[str, float] = field(default_factory=dict)
    containing: asyncio.Task[list[Step]] | None = None

    @property
    def rules(self) -> Rules:
        return Rules(self.session.effective.network, self.session.effective.observes)

    def obstacle(self) -> tuple[str, str] | None:
        """A rule that the profile demands and some sandbox cannot be held to, with the cause."""
        profile = self.session.effective
        for sandbox in () if profile.observes else self.sandboxes.values():
            for found in sandbox.obstacles(profile).items():
                return found
        return None
