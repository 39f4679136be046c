"""The approval gate: what becomes of a proposal, from the rules to a person's decision."""

import secrets
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from pydantic import BaseModel, ValidationError

from quotad.actions.action import Action, Description, Parameters
from quotad.actions.built_in import OPEN_DESTINATION, RAISE_BUDGET, TOOL_CALL, OpenDestination, RaiseBudget, ToolCall
from quotad.core.proposals import Proposal, State, canonical_intent, id_of
from quotad.core.session import Session
from quotad.daemon.economy import Economy
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.metrics import Metrics
from quotad.daemon.settings import Settings
from quotad.errors import BadInput, NotFound, Refused
from quotad.gateway.refusals import Refusal
from quotad.outbound.retrying import Unavailable
from quotad.policy.document import explain_error
from quotad.policy.rules import Ruling
from quotad.store.keys import grant_key
from quotad.store.proposals import ProposalBook

MOST_LISTED = 500
_RATE_OVER = 100
_REST_WHEN_FULL = 10


class Gate:
    def __init__(self, settings: Settings, enforcer: Enforcer, economy: Economy, metrics: Metrics) -> None:
        self.actions: dict[str, Action] = {**settings.actions, TOOL_CALL: ToolCall()}
        self.actions |= {RAISE_BUDGET: RaiseBudget(), OPEN_DESTINATION: OpenDestination()}
        self.book = ProposalBook(economy.database)
        self._key = grant_key(settings.state_dir)
        self.node = economy.ledger.node
        self.on_change: Callable[[Proposal], None] = lambda proposal: None
        self._enforcer = enforcer
        self._economy = economy
        self._metrics = metrics
        self._full_until: dict[tuple[str, int], float] = {}
        self._escalated: deque[bool] = deque(maxlen=_RATE_OVER)
        metrics.escalation_rate.set_function(lambda: sum(self._escalated) / (len(self._escalated) or 1))

    async def use[Result](self, call: Callable[..., Result], *arguments: object) -> Result:
        try:
            return await self._economy.worker(call, *arguments)
        except Unavailable as error:
            raise Refused(str(error)) from None

    def _judge(self, session: Session, name: str, parameters: Parameters) -> Ruling:
        action = self.actions[name]
        if name == TOOL_CALL:
            return session.effective.tools.judge(parameters["tool"], parameters["paths"], parameters["command"])
        return session.effective.proposals.judge(
            name, action.fields(parameters), action.describe(parameters).reversible
        )

    def _check_rate(self, session: Session) -> None:
        """A session that has used up its proposals makes no further work for a while."""
        per_hour = session.effective.proposals.per_hour
        if self._full_until.get((session.id, per_hour), 0) > time.monotonic():
            raise Refusal("too_many_calls", f"a session may make {per_hour} proposals an hour")

    async def propose(self, session: Session, name: str, given: Parameters, reason: str, source: str) -> Proposal:
        """Raises Refusal."""
        self._check_rate(session)
        try:
            if name not in self.actions:
                raise BadInput(
                    f"there is no such action; there are {', '.join(sorted(self.actions.keys() - {TOOL_CALL}))}"
                )
            parameters = self.actions[name].check(given)
            ruling = await self.use(self._judge, session, name, parameters)
        except (BadInput, ValidationError) as error:
            cause = explain_error(error, BaseModel) if isinstance(error, ValidationError) else str(error)
            parameters, ruling = {}, Ruling("block", cause[:1000])
        return await self.file(session, name, parameters, ruling, reason, source)

    async def file(
        self,
        session: Session,
        name: str,
        parameters: Parameters,
        ruling: Ruling,
        reason: str,
        source: str,
        subject: str = "",
    ) -> Proposal:
        self._check_rate(session)
        intent = await self.use(canonical_intent, session.id, name, parameters, secrets.token_hex(8))
        now, terms = time.time(), session.effective.proposals
        proposal = Proposal(
            id=id_of(intent),
            session=session.id,
            intent=intent,
            reason=reason,
            source=source,
            verdict=ruling.verdict,
            ruling=ruling.reason,
            state="blocked" if ruling.verdict == "block" else "pending",
            node=self.node,
            created_at=now,
            expires_at=now + terms.expire_after,
            subject=subject,
        )
        if ruling.verdict == "allow":
            proposal = proposal.model_copy(update=await self._granting(proposal, "the policy"))
        if not await self.use(self.book.add, proposal, terms.per_hour):
            self._full_until = {key: until for key, until in self._full_until.items() if until > time.monotonic()}
            self._full_until[session.id, terms.per_hour] = time.monotonic() + _REST_WHEN_FULL
            raise Refusal("too_many_calls", f"a session may make {terms.per_hour} proposals an hour")
        self._metrics.proposals.labels(ruling.verdict).inc()
        self._escalated.append(ruling.verdict == "escalate")
        self._record(proposal, cause=ruling.reason)
        return proposal

    def check_grant(self, proposal: Proposal) -> None:
        """Only this node's own grants are carried out here, but a tool call is let through wherever its agent runs."""
        by_any_node = proposal.action == TOOL_CALL and proposal.node != self.node
        proposal.check_grant(None if by_any_node else self._key, self._enforcer.policy.sha256, time.time())

    async def _granting(self, proposal: Proposal, by: str) -> dict[str, Any]:
        grant = await self.use(proposal.sign, self._key, self._enforcer.policy.sha256, time.time())
        return {"state": "granted", "grant": grant, "expires_at": grant.expires_at, "decided_by": by, "node": self.node}

    def _record(self, proposal: Proposal, **details: str | None) -> None:
        session = self._enforcer.store.session(proposal.session)
        facts = {"proposal": proposal.id, "action": proposal.action, "state": proposal.state}
        self._enforcer.audit.record("proposal", session, **facts, **details)
        self.on_change(proposal)

    async def move(self, proposal: Proposal, state: State, by: str | None = None, **changes: Any) -> Proposal | None:
        """None if someone else has moved it first."""
        changed = proposal.model_copy(update={"state": state, **changes})
        if not await self.use(self.book.move, changed, proposal.state):
            return None
        self._record(changed, by=by, cause=changes.get("outcome"))
        return changed

    async def find(self, proposal_id: str) -> Proposal:
        if (
            not (proposal_id.isascii() and proposal_id.isalnum())
            or (proposal := await self.use(self.book.get, proposal_id.lower())) is None
        ):
            raise NotFound(f"there is no proposal {proposal_id[:64]!r}")
        return proposal

    async def running_session(self, proposal: Proposal) -> Session:
        await self._economy.hear_of([proposal.session])
        session = self._enforcer.get(proposal.session).session
        if session.posture.cut:
            raise Refused(
                f"session {session.id} is {'paused' if session.posture.state == 'open' else session.posture.state}"
            )
        return session

    async def _decide(self, proposal: Proposal, was: State, by: str, **changes: Any) -> Proposal:
        if proposal.state != was or (moved := await self.move(proposal, by=by, **changes)) is None:
            raise Refused(f"proposal {proposal.id} is {(await self.find(proposal.id)).state}, not {was}")
        return moved

    async def approve(self, proposal_id: str, by: str) -> Proposal:
        proposal = await self.find(proposal_id)
        if proposal.state == "pending":
            if proposal.expires_at <= time.time():
                raise Refused(f"proposal {proposal.id} has expired")
            if proposal.action not in self.actions:
                raise Refused(f"this node's settings have no action {proposal.action}")
            try:
                if proposal.action != TOOL_CALL:
                    self.actions[proposal.action].check(proposal.parameters)
            except BadInput, ValidationError:
                raise Refused(f"this node's settings for {proposal.action} do not take its parameters") from None
            session = await self.running_session(proposal)
            ruling = await self.use(self._judge, session, proposal.action, proposal.parameters)
            if ruling.verdict == "block":
                raise Refused(f"the policy now blocks it: {ruling.reason}")
            # Loosening must be on record.
            self._enforcer.store.commit_or_refuse()
        return await self._decide(proposal, "pending", by, **await self._granting(proposal, by))

    async def deny(self, proposal_id: str, by: str, reason: str | None) -> Proposal:
        proposal = await self.find(proposal_id)
        return await self._decide(proposal, "pending", by, state="denied", decided_by=by, outcome=reason)

    async def settle(self, proposal_id: str, state: State, by: str, reason: str) -> Proposal:
        return await self._decide(await self.find(proposal_id), "unknown", by, state=state, outcome=f"{by}: {reason}")

    def describe(self, proposal: Proposal) -> Description:
        if (proposal.state == "blocked" and not proposal.parameters) or proposal.action not in self.actions:
            return Description(f"Use the action {proposal.action}.", "nothing that this node can do")
        return self.actions[proposal.action].describe(proposal.parameters)

    def shown(self, proposal: Proposal) -> dict[str, Any]:
        facts = proposal.model_dump(exclude={"intent", "grant", "subject", "node"})
        return facts | {"action": proposal.action, "parameters": proposal.parameters} | asdict(self.describe(proposal))
