"""Carrying out what was granted, at most once; and keeping after whatever is left waiting."""

import asyncio
import time
from contextlib import suppress

from quotad.actions.built_in import TOOL_CALL, OpenDestination, RaiseBudget
from quotad.actions.http import HttpAction, Outcome
from quotad.core.proposals import Proposal
from quotad.daemon import commands
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.gate import MOST_LISTED, Gate
from quotad.daemon.metrics import Metrics
from quotad.daemon.tasks import spawn
from quotad.errors import NotFound, QuotadError, Refused

# Past its action's timeout by this much, a call is taken to have died with its node.
_ABANDONED_AFTER = 60


class Executor:
    def __init__(self, gate: Gate, enforcer: Enforcer, metrics: Metrics, patience: float) -> None:
        self.running: dict[str, asyncio.Task[None]] = {}
        self._gate = gate
        self._enforcer = enforcer
        self._metrics = metrics
        self._patience = patience
        gate.on_change = self._follow

    def _follow(self, proposal: Proposal) -> None:
        self._enforcer.audit.reporter.follow_proposal(proposal, lambda: self._gate.describe(proposal).sentence)
        is_due = proposal.state == "granted" and proposal.node == self._gate.node and proposal.action != TOOL_CALL
        if is_due and proposal.id not in self.running:
            self.running[proposal.id] = spawn(self._execute(proposal))
            self.running[proposal.id].add_done_callback(lambda _: self.running.pop(proposal.id))

    async def spend(self, proposal: Proposal, seconds: float) -> Proposal | None:
        """Check the grant and use it up. None if it is no good, or another has used it first."""
        gate = self._gate
        try:
            await gate.running_session(proposal)
            gate.check_grant(proposal)
        except (Refused, NotFound) as error:
            await gate.move(proposal, "expired", outcome=f"it was not carried out: {error}")
            return None
        return await gate.move(proposal, "executing", expires_at=time.time() + seconds + _ABANDONED_AFTER)

    async def _execute(self, granted: Proposal) -> None:
        action = self._gate.actions.get(granted.action)
        # If the database is down, the next sweep finds it as it was left.
        with suppress(Refused):
            if proposal := await self.spend(granted, 3 * action.timeout if isinstance(action, HttpAction) else 0):
                state, outcome = await self._carry_out(proposal)
                await self._gate.move(proposal, state, outcome=outcome)

    async def _carry_out(self, proposal: Proposal) -> Outcome:
        action, parameters = self._gate.actions.get(proposal.action), proposal.parameters
        if self._enforcer.get(proposal.session).session.posture.cut:
            return "failed", "it was not sent: the session was stopped meanwhile"
        if isinstance(action, HttpAction):
            return await action.carry_out(parameters, proposal.id)
        if not isinstance(action, RaiseBudget | OpenDestination):
            return "failed", "the node settings no longer have this action"
        rule, value = action.override(parameters)
        order = commands.OverrideOrder(
            rule=rule, value=value, ttl=parameters["duration"], reason=f"proposal {proposal.id}"
        )
        try:
            await commands.override(self._enforcer, proposal.session, order, proposal.decided_by or "")
        except QuotadError as error:
            return "failed", str(error)
        return "done", f"{rule} has {value} for {parameters['duration']}"

    async def sweep(self) -> None:
        gate, now = self._gate, time.time()
        busy = set(self.running)
        with suppress(Refused):
            listed: list[Proposal] = await gate.use(gate.book.open, 4 * MOST_LISTED)
            own = [each for each in listed if each.node == gate.node]
            self._enforcer.audit.reporter.settle_proposals_but({each.id for each in own}, since=now)
            for proposal in listed:
                is_own, is_over = proposal.node == gate.node, proposal.expires_at <= now
                if proposal.id in busy or proposal.id in self.running:
                    continue
                if proposal.state == "executing" and (is_over or (is_own and proposal.action != TOOL_CALL)):
                    await gate.move(proposal, "unknown", node=gate.node, outcome="its node stopped during the call")
                elif proposal.state in {"pending", "granted"} and is_over:
                    await gate.move(proposal, "expired")
                elif is_own:
                    self._follow(proposal)
            waiting = [each.created_at for each in own if each.state == "pending" and each.expires_at > now]
            age = now - min(waiting, default=now)
            self._metrics.oldest_proposal.set(age)
            self._enforcer.audit.reporter.follow_backlog(len(waiting), age > self._patience)
