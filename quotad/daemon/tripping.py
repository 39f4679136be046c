"""A trip, top to bottom; and every other change of a breaker's position."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from quotad.core import breaker
from quotad.core.breaker import Input
from quotad.core.budgets import Breach
from quotad.core.evidence import Evidence
from quotad.core.session import Step, Trip
from quotad.core.signals import Firing
from quotad.daemon import containment, signalling
from quotad.daemon.audit import Audit
from quotad.daemon.held import Held
from quotad.daemon.network import Network
from quotad.daemon.paging import Pager
from quotad.daemon.revoking import Revoker
from quotad.daemon.sandbox import Sandbox
from quotad.daemon.tasks import spawn
from quotad.daemon.witness import Witness


class Tripping:
    def __init__(self, network: Network, audit: Audit, witness: Witness, revoker: Revoker, pager: Pager) -> None:
        self.revoker = revoker
        self.pager = pager
        self.line_of: Callable[[Held, str], str | None] = lambda held, rule: None
        self._network = network
        self._audit = audit
        self._witness = witness

    def move(
        self, held: Held, given: Input, breach: Breach | None = None, since: float | None = None, **details: str
    ) -> None:
        """This never waits, so nothing can come between a breach and its containment."""
        session, since = held.session, since or time.monotonic()
        was_tripped = session.trip is not None
        if not session.move(given, time.time(), breach) and given not in breaker.BY_HAND:
            return

        # 1. Cut the network. 2. Pause, isolate or terminate.
        finish = containment.contain(held, since)
        processes = None
        try:
            held.measure()
            self._network.tell_edge(held)

            # 3. Record. 4. Revoke. 5. Page, which follows from the record. All three are stored together, or none.
            self.revoker.follow(session)
            if (trip := session.trip) and not was_tripped:
                trip.line = self.line_of(held, trip.rule)
                facts = trip.model_dump(include={"rule", "limit", "used", "cause", "action", "line"})
                self._audit.record("tripped", session, **facts, **details)
                processes = self._take_evidence(held, trip, list(held.sandboxes.values()))
            elif breach and given not in breaker.EVENT_FOR:
                self._audit.record("escalated", session, **vars(breach), action=session.posture.hold, **details)
            else:
                if given is Input.RESUME:
                    signalling.start_afresh(held)
                self._audit.record(breaker.EVENT_FOR[given], session, **details)
        finally:
            # The kill, and a VM's pause, are still to come. No failure above may prevent them.
            self._read_back(held, spawn(finish(processes)))

    def follow(self, held: Held) -> None:
        """Another node has moved the breaker, and has paged whoever needs to know."""
        session = held.session
        finish = containment.contain(held, time.monotonic())
        self._read_back(held, spawn(finish(None)))
        held.measure()
        self._network.tell_edge(held)
        self.revoker.follow(session)
        if not session.posture.cut:
            signalling.start_afresh(held)
        self._audit.record("followed", session, position=session.position, node=session.trip and session.trip.origin)

    def reimpose(self, held: Held) -> None:
        """Finish what a daemon that died in the middle of a change had begun."""
        finish, trip = containment.contain(held, time.monotonic()), held.session.trip
        if trip and trip.evidence is None:
            self._take_evidence(held, trip, list(held.sandboxes.values()))
        self._read_back(held, spawn(finish(None)))

    def _read_back(self, held: Held, finishing: asyncio.Task[list[Step]]) -> None:
        held.containing = spawn(self._record_steps(held, held.session.trip, finishing))
        self.pager.wait_for_details(held.session.id, held.containing)

    async def _record_steps(self, held: Held, trip: Trip | None, finishing: asyncio.Task[list[Step]]) -> list[Step]:
        session, steps = held.session, await finishing
        of_trip = trip.rule if trip and not trip.steps else None
        if trip:
            # A step that is taken again, as after a restart, is listed again only if its result is new.
            known = {(step.step, step.sandbox, step.result) for step in trip.steps}
            trip.steps += [step for step in steps if (step.step, step.sandbox, step.result) not in known]
        if steps:
            shown = [step.model_dump(exclude_none=True) for step in steps]
            self._audit.record("read_back", session, steps=shown, of_trip=of_trip)
        spawn(held.tell_systemd(self._network.janitor))
        return steps

    def note_signal(self, held: Held, firing: Firing) -> None:
        self._audit.record("signal", held.session, **firing.model_dump(exclude={"since", "evidence"}))
        self._take_evidence(held, firing, [held.sandboxes[firing.sandbox]])

    def _take_evidence(self, held: Held, of: Trip | Firing, sandboxes: list[Sandbox]) -> asyncio.Future[Any]:
        """Returns the part that needs the processes to be alive."""
        processes = self._witness.look_at_processes(sandboxes)

        async def complete() -> Evidence:
            of.evidence = await self._witness.complete(processes, held.session.id, sandboxes)
            self._audit.record("evidence", held.session, rule=of.rule, evidence=of.evidence.model_dump())
            return of.evidence

        task = spawn(complete())
        if isinstance(of, Firing) and held.session.posture.state == "open":
            self.pager.wait_for_details(held.session.id, task)
        return processes
