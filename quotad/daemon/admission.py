"""Which session a new sandbox or credential belongs to, and whether it may join it."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable

from pydantic import BaseModel

from quotad.core.credentials import Credential
from quotad.core.session import Session
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.held import Held
from quotad.errors import Refused
from quotad.policy.base import Identifier
from quotad.policy.schema import Labels


class Claim(BaseModel, extra="forbid"):
    """Which session a sandbox belongs to. With no id it gets its own, which closes when the sandbox ends."""

    session: Identifier | None = None
    labels: Labels = {}
    profile: Identifier | None = None


class Admission:
    def __init__(self, enforcer: Enforcer, max_sandboxes: int) -> None:
        self.ask_fleet: Callable[[str], Awaitable[None]] | None = None
        """Hears what other nodes know of a session."""
        self.refusal: str | None = None
        """Why no sandbox is taken."""
        self._enforcer = enforcer
        self._max_sandboxes = max_sandboxes

    async def hear_of(self, claim: Claim) -> None:
        if claim.session and self.ask_fleet:
            await self.ask_fleet(claim.session)

    def _find_or_open(self, claim: Claim) -> Held:
        """A new session is stored only once something is recorded about it."""
        if claim.session and (held := self._enforcer.find(claim.session)):
            return held
        loaded = self._enforcer.policy
        session = Session(
            id=claim.session or f"run-{secrets.token_hex(5)}",
            labels=claim.labels,
            chosen_profile=claim.profile,
            profile=loaded.policy.select(claim.labels, claim.profile),
            policy_sha256=loaded.sha256,
            opened_at=time.time(),
            closes_when_idle=claim.session is None,
        )
        return Held(session)

    def session_for(self, claim: Claim, launched: bool) -> Held:
        """Raises if the sandbox is refused."""
        enforcer = self._enforcer
        if self.refusal:
            raise Refused(self.refusal)
        if (count := len(enforcer.index.by_id)) >= self._max_sandboxes:
            raise Refused(f"this node holds {count} sandboxes already; raise QUOTAD_MAX_SANDBOXES")
        held = self._find_or_open(claim)
        session = held.session
        if session.trip and session.posture.state == "tripped":
            session.trip.repeats += 1
            enforcer.store.save_session(session)
            enforcer.audit.reporter.follow(session)
        session.check_admits_sandboxes()
        profile = enforcer.policy.policy.select(session.labels | claim.labels, claim.profile or session.chosen_profile)
        if profile.name != session.profile.name:
            raise Refused(
                f"session {session.id} has the profile {session.profile.name}, and this sandbox asks for "
                f"{profile.name}; use the same labels, or another session"
            )
        enforcer.network.check_can_serve(session.effective, launched)
        return held

    async def register_credential(self, claim: Claim, credential: Credential, by: str) -> Credential:
        revoker = self._enforcer.tripping.revoker
        try:
            await self.hear_of(claim)
            # Under the lock, or an attach that is opening the same session would make a twin of it.
            async with self._enforcer.changing:
                session = self._find_or_open(claim).session
                self._enforcer.store.save_session(session)
        except Refused:
            revoker.discard(credential)
            raise
        credential = revoker.register(session, credential, by)
        # A credential outlives a power cut, so its record must.
        await asyncio.to_thread(self._enforcer.store.checkpoint)
        return credential
