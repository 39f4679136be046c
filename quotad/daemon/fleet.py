"""Sharing sessions with the other nodes: where each one's breaker stands, its overrides, and its totals.

A node contains first and tells afterwards, so the database is never in the way of a trip.
"""

import hashlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import batched

from pydantic import BaseModel

from quotad.core import breaker
from quotad.core.breaker import Position
from quotad.core.overrides import Override
from quotad.core.session import Session, Trip
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.held import Held
from quotad.daemon.tasks import Shared, Worker, spawn
from quotad.errors import Refused
from quotad.outbound.retrying import Unavailable
from quotad.store.ledger import Ledger, SessionRow

_AT_ONCE = 200
_CLOCKS_TOLD_EVERY = 10


class _Standing(BaseModel):
    """The part of a session that is the same on every node."""

    labels: dict[str, str]
    chosen_profile: str | None
    opened_at: float
    position: Position
    trip: Trip | None
    trips: int
    overrides: list[Override]
    stopped_at: dict[str, float]


def _digest(session: Session) -> str:
    own_trip = session.trip if session.trip and not session.trip.origin else None
    details = own_trip and (len(own_trip.steps), own_trip.evidence is None)
    return hashlib.sha256(repr((session.position, session.trips, session.overrides, details)).encode()).hexdigest()[:16]


def _merged(ours: _Standing, theirs: _Standing) -> _Standing | None:
    """Of two changes that were made without knowing of each other, the stricter stands, with the overrides of both."""
    position = breaker.stricter(ours.position, theirs.position)
    if position is theirs.position and position is not ours.position:
        return None
    # A pause by hand has no trip of its own.
    trip = ours.trip if position is ours.position else ours.trip or theirs.trip
    overrides = [*theirs.overrides, *(own for own in ours.overrides if not any(map(own.replaces, theirs.overrides)))]
    return ours.model_copy(
        update={"position": position, "trip": trip, "overrides": overrides, "trips": max(ours.trips, theirs.trips)}
    )


class Fleet:
    def __init__(self, enforcer: Enforcer, ledger: Ledger, worker: Worker, node: str) -> None:
        self.sync = Shared(self._sync)
        self._enforcer = enforcer
        self._ledger = ledger
        self._worker = worker
        self._node = node
        self._untold: set[str] = enforcer.store.untold_session_ids()
        self._stopped = enforcer.store.tripped_session_ids()
        """With no sandbox here, they must still be heard to be resumed, or their alerts would never resolve."""
        self._wanted: set[str] = set()
        self._told_totals: dict[str, object] = {}
        enforcer.audit.listeners.append(self._session_changed)

    def _session_changed(self, session: Session) -> None:
        (self._stopped.add if session.posture.state == "tripped" else self._stopped.discard)(session.id)
        if session.id not in self._untold:
            self._untold.add(session.id)
            self._enforcer.store.execute_later("REPLACE INTO untold VALUES (?)", session.id)
            spawn(self.sync_if_possible())

    async def sync_if_possible(self) -> None:
        with suppress(Unavailable):
            await self.sync()

    async def hear_of(self, session_ids: Collection[str]) -> None:
        """Bring sessions up to date, and those that only other nodes know into being. Raises Unavailable."""
        self._wanted.update(session_ids)
        await self.sync()

    async def before_sandbox(self, session_id: str) -> None:
        if session_id not in self._enforcer.held:
            try:
                await self.hear_of([session_id])
            except Unavailable as error:
                raise Refused(f"session {session_id} may have tripped on another node, and {error}") from None

    async def _sync(self) -> None:
        untold, self._untold, wanted, self._wanted = self._untold, set(), self._wanted, set()
        ids = {*untold, *wanted, *self._stopped, *(held.session.id for held in self._enforcer.sessions())}
        try:
            for batch in batched(ids, _AT_ONCE, strict=False):
                known = {each: self._enforcer.store.session(each) for each in batch}
                await self._tell([session for session in known.values() if session and session.id in untold])
                await self._hear(known, untold)
        except Unavailable:
            self._untold |= untold
            raise
        for session_id in untold - self._untold:
            self._enforcer.store.execute_later("DELETE FROM untold WHERE session = ?", session_id)

    async def _tell(self, sessions: list[Session]) -> None:
        changed = {each.id: (each, digest) for each in sessions if (digest := _digest(each)) != each.shared_as}
        rows, written = {}, {}
        for session, _ in changed.values():
            standing = _Standing(**{name: getattr(session, name) for name in _Standing.model_fields})
            standing.trip = session.trip and session.trip.model_copy(
                update={"origin": session.trip.origin or self._node}
            )
            rows[session.id] = (session.serial, session.posture.state, standing)

        def decide(session_id: str, theirs: SessionRow | None) -> SessionRow | None:
            serial, state, ours = rows[session_id]
            if theirs is None or theirs[0] <= serial:
                written[session_id] = serial + 1
                return serial + 1, state, ours.model_dump_json()
            # This node's serial stays behind, so it hears the outcome like any other node.
            merged = _merged(ours, _Standing.model_validate_json(theirs[2]))
            if merged is None:
                return None
            return theirs[0] + 1, breaker.POSTURE[merged.position].state, merged.model_dump_json()

        if changed:
            await self._worker(self._ledger.tell_sessions, list(changed), decide)
        for session, digest in changed.values():
            session.serial, session.shared_as = written.get(session.id, session.serial), digest
            self._enforcer.store.save_session(session)

    def _new_totals(self, sessions: Collection[Session | None], final: Collection[str]) -> dict[str, dict[str, float]]:
        totals = {}
        for session in filter(None, sessions):
            own = {name: used - session.elsewhere.get(name, 0) for name, used in session.used.items()}
            rough = {
                name: used // _CLOCKS_TOLD_EVERY if name in {"wall_time", "gpu_time"} else round(used, 9)
                for name, used in own.items()
            }
            if session.id in final or (
                session.id in self._enforcer.held and self._told_totals.get(session.id) != rough
            ):
                totals[session.id], self._told_totals[session.id] = own, rough
        return totals

    async def _hear(self, known: Mapping[str, Session | None], untold: Collection[str]) -> None:
        serials = {each: session.serial if session else 0 for each, session in known.items()}
        try:
            rows, elsewhere = await self._worker(
                self._ledger.hear_sessions, serials, self._new_totals(known.values(), untold)
            )
        except Unavailable:
            self._told_totals.clear()
            raise
        for session_id in known:
            if session_id not in self._enforcer.held:
                self._told_totals.pop(session_id, None)
            if session_id in rows or session_id in elsewhere:
                self._take_in(session_id, rows.get(session_id), dict(elsewhere.get(session_id, {})))

    def _open(self, session_id: str, standing: _Standing) -> Held | None:
        loaded, about = self._enforcer.policy, standing.model_dump(include={"labels", "chosen_profile", "opened_at"})
        # If no profile here takes it, nor will one take its sandboxes.
        with suppress(Refused):
            profile = loaded.policy.select(standing.labels, standing.chosen_profile)
            session = Session(id=session_id, profile=profile, policy_sha256=loaded.sha256, **about)
            session.shared_as = _digest(session)
            return Held(session)
        return None

    def _take_in(self, session_id: str, row: SessionRow | None, elsewhere: dict[str, float]) -> None:
        enforcer, standing = self._enforcer, _Standing.model_validate_json(row[2]) if row else None
        # One that has changed here since it was told is settled in the next round. Finding it can itself change it.
        stored = enforcer.store.session(session_id)
        follows = row and not (stored and session_id in self._untold and _digest(stored) != stored.shared_as)
        if (held := enforcer.find(session_id) or (self._open(session_id, standing) if standing else None)) is None:
            return
        session = held.session
        if not follows and elsewhere == session.elsewhere:
            return
        session.count_elsewhere(elsewhere)
        if row and standing and follows:
            self._follow(held, row[0], standing)
        enforcer.store.save_session(session)
        if held.sandboxes:
            enforcer.evaluate(held)

    def _follow(self, held: Held, serial: int, standing: _Standing) -> None:
        enforcer, session, trip = self._enforcer, held.session, standing.trip
        if standing.overrides != session.overrides:
            session.set_overrides(standing.overrides)
            spawn(enforcer.reconfigure_later(held))
        for name, limit in standing.stopped_at.items():
            session.stopped_at[name] = max(limit, session.stopped_at.get(name, limit))
        if trip and session.trip and (trip.at == session.trip.at or not session.trip.origin):
            trip = session.trip
        elif trip and held.sandboxes:
            trip.steps = []
        session.serial, session.trips, session.trip = serial, standing.trips, trip
        if session.position is not standing.position:
            session.position = standing.position
            if trip:
                trip.action = breaker.POSTURE[session.position].hold
            enforcer.tripping.follow(held)
        session.shared_as = _digest(session)
        enforcer.pause_if_unenforceable(held)
