"""What a sandbox may ask of quotad itself: to propose an action, what became of one, and whether a tool may run."""

import re
from typing import Any

from aiohttp import web
from pydantic import BaseModel, ValidationError

from quotad.edge import protocol
from quotad.edge.enforcer_link import EnforcerLink
from quotad.edge.front import Visit, json_reply
from quotad.edge.tenants import Tenant
from quotad.gateway.calls import parse_json
from quotad.gateway.refusals import Refusal
from quotad.policy.document import explain_error

_MAX_TOOL_CALL = 1 << 20


def _filled[Form: BaseModel](form: type[Form], given: Any) -> Form:
    try:
        return form.model_validate(given)
    except ValidationError as error:
        raise Refusal("bad_request", explain_error(error, form)[:1000]) from None


class Desk:
    def __init__(self, enforcer: EnforcerLink) -> None:
        self._enforcer = enforcer

    async def _ask(self, tenant: Tenant, kind: type[protocol.Question], **content: Any) -> dict[str, Any]:
        if not tenant.may_query():
            raise Refusal("too_many_calls", "this sandbox asks too often")
        async with tenant.asking:
            answer = await self._enforcer.ask(
                _filled(kind, content | {"id": self._enforcer.new_id(), "sandbox": tenant.id})
            )
        if answer is None:
            raise Refusal("unavailable", "the daemon stopped before it answered")
        return answer.data

    async def propose(self, tenant: Tenant, given: Any) -> dict[str, Any]:
        answer = await self._ask(tenant, protocol.Propose, **dict(_filled(protocol.ProposalForm, given)))
        if answer["state"] == "blocked":
            tenant.deny("proposals", "(blocked)", 0, "tcp")
        return answer

    async def check(self, tenant: Tenant, proposal_id: object) -> dict[str, Any]:
        return await self._ask(tenant, protocol.CheckProposal, proposal=proposal_id)

    async def _use_tool(self, tenant: Tenant, given: Any) -> dict[str, Any]:
        call = _filled(protocol.ToolForm, given)
        ruling = await tenant.parse(lambda _: tenant.tools.judge(call.tool, call.paths, call.command), b"")
        name, is_denied = re.sub(r"[^a-z0-9_.-]", "_", call.tool.lower()), True
        try:
            answer = await self._ask(
                tenant, protocol.UseTool, **dict(call), verdict=ruling.verdict, ruling=ruling.reason
            )
            is_denied = tenant.observes and ruling.verdict != "allow"
            return answer
        finally:
            if is_denied:
                tenant.deny("tools", name, 0, "tcp")

    async def serve(self, visit: Visit) -> web.StreamResponse:
        match visit.request.method, visit.request.raw_path.split("/")[2:]:
            case "POST", ["proposals"]:
                answer = await self.propose(visit.tenant, parse_json(await visit.body(protocol.MAX_PROPOSAL)))
                return json_reply(answer, 403 if answer["state"] == "blocked" else 202)
            case "GET", ["proposals", proposal_id]:
                return json_reply(await self.check(visit.tenant, proposal_id))
            case "POST", ["tool-calls"]:
                return json_reply(await self._use_tool(visit.tenant, parse_json(await visit.body(_MAX_TOOL_CALL))))
        raise Refusal("not_found", "use POST /v1/proposals and GET /v1/proposals/ID; an upstream is at /NAME")
