"""Answering what a sandbox asks through the edge: proposals, and its agent's tool calls."""

import hashlib
from collections.abc import Awaitable, Callable
from decimal import Decimal
from functools import partial
from typing import Any

from quotad.actions.built_in import TOOL_CALL
from quotad.core.loops import Fingerprint
from quotad.core.proposals import Proposal
from quotad.core.session import Session
from quotad.daemon.executor import Executor
from quotad.daemon.gate import Gate
from quotad.daemon.network import Network
from quotad.daemon.spending import Order, Spending
from quotad.daemon.tasks import spawn
from quotad.edge import protocol
from quotad.errors import NotFound, Refused
from quotad.gateway.refusals import Refusal
from quotad.policy.rules import Ruling

_ONE_CALL = {"tool_calls": Decimal(1)}
_NO_CALL = {"tool_calls": Decimal(0)}


def _told(proposal: Proposal) -> dict[str, Any]:
    """Until it has an outcome it is pending, whether it waits for a person or for the executor."""
    state = "pending" if proposal.state in {"granted", "executing"} else proposal.state
    return {"id": proposal.id, "state": state, "detail": proposal.outcome or proposal.ruling}


class Asking:
    def __init__(self, network: Network, gate: Gate, executor: Executor, spending: Spending) -> None:
        self._network = network
        self._gate = gate
        self._executor = executor
        self._spending = spending
        answers: dict[type[protocol.Question], Callable[[Any, Session], Awaitable[dict[str, Any]]]] = {
            protocol.Propose: self._propose,
            protocol.CheckProposal: self._check,
            protocol.UseTool: self._use_tool,
        }
        for kind, answer in answers.items():
            network.edge.handle(kind, partial(self._start, answer))

    def _start(self, answer: Callable[[Any, Session], Awaitable[dict[str, Any]]], asked: protocol.Question) -> None:
        async def reply() -> None:
            outcome = protocol.Answer.refusing(asked.id, Refusal("unavailable", "the daemon failed"))
            try:
                session = self._spending.running(asked.sandbox).held.session
                outcome = protocol.Answer(id=asked.id, data=await answer(asked, session))
            except Refusal as refusal:
                outcome = protocol.Answer.refusing(asked.id, refusal)
            except Refused as error:
                outcome = protocol.Answer.refusing(asked.id, Refusal("unavailable", str(error)))
            finally:
                self._network.edge.send(outcome)

        spawn(reply())

    async def _propose(self, asked: protocol.Propose, session: Session) -> dict[str, Any]:
        return _told(await self._gate.propose(session, asked.action, asked.parameters, asked.reason, asked.source))

    async def _check(self, asked: protocol.CheckProposal, session: Session) -> dict[str, Any]:
        try:
            if (proposal := await self._gate.find(asked.proposal)).session == session.id:
                return _told(proposal)
        except NotFound:
            pass
        raise Refusal("not_found", "this session has no such proposal")

    async def _use_tool(self, asked: protocol.UseTool, session: Session) -> dict[str, Any]:
        """The edge has applied the rules, which take time in proportion to the command."""
        profile, ruling = session.effective, Ruling(asked.verdict, asked.ruling)
        call = asked.model_dump_json(include=set(protocol.ToolForm.model_fields)).encode()
        subject = hashlib.sha256(call).hexdigest()[:24]
        if ruling.verdict == "block" and not profile.observes:
            raise Refusal("not_allowed", f"the policy blocks this: {ruling.reason}")
        step = None if asked.tool in profile.signals.loop.polling_tools else subject
        order = Order(asked.id, asked.sandbox, _ONE_CALL, Fingerprint(step=step))
        if ruling.verdict == "escalate" and not profile.observes:
            if len(call) > protocol.MAX_PROPOSAL:
                raise Refusal("too_large", "this needs a person, and is too long to show one; make it smaller")
            await self._admit_if_approved(asked, session, ruling, subject, order)
        else:
            await self._spending.admit(order)
            self._spending.settle(order.call, {})
        return {"allowed": True}

    async def _admit_if_approved(
        self, asked: protocol.UseTool, session: Session, ruling: Ruling, subject: str, order: Order
    ) -> None:
        """Returns only if a person has approved this very call, and that is now used up."""
        gate = self._gate
        proposal: Proposal | None = await gate.use(gate.book.open_about, session.id, subject)
        if proposal and proposal.state == "granted":
            # The budget is asked first: its reservation can be given back, and an approval cannot.
            await self._spending.admit(order)
            try:
                if spent := await self._executor.spend(proposal, 0):
                    await gate.move(spent, "done", outcome="the hook let it through")
                    self._spending.settle(order.call, {})
                    return
            finally:
                # This does nothing to a call that is settled.
                self._spending.settle(order.call, _NO_CALL, failed=True)
            proposal = None
        parameters = asked.model_dump(include=set(protocol.ToolForm.model_fields))
        proposal = proposal or await gate.file(session, TOOL_CALL, parameters, ruling, "", "", subject)
        raise Refusal(
            "needs_approval",
            f"a person must approve this first ({ruling.reason}). It is proposal {proposal.id}; "
            "make exactly the same call again once they have",
        )
