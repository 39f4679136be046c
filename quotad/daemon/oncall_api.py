"""The admin API's routes for credentials, alerts, drills, plans and the audit trail."""

from typing import Annotated

from aiohttp import web
from pydantic import BaseModel, Field

from quotad.daemon import commands, planning, status
from quotad.daemon.admission import Claim
from quotad.daemon.api import AdminApi, body_of, query_of
from quotad.daemon.custody import Custody
from quotad.daemon.drilling import Drills
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.revoking import Registration
from quotad.policy.base import Identifier
from quotad.policy.schema import Policy, Profile
from quotad.runtimes.discovery import Target
from quotad.store import history, retention

_TIMELINE_EVENTS = 100


class CredentialRequest(Claim, Registration):
    session: Identifier


class CanaryRequest(Target):
    profile: Profile


class AlertTest(BaseModel, extra="forbid"):
    receiver: str | None = None


class TrailQuery(BaseModel, extra="forbid"):
    after: Annotated[int, Field(ge=0, lt=2**63)] = 0
    limit: Annotated[int, Field(gt=0, le=10_000)] = 1000


class OnCallApi:
    def __init__(self, enforcer: Enforcer, custody: Custody, drills: Drills, api: AdminApi) -> None:
        self._enforcer = enforcer
        self._custody = custody
        self._drills = drills
        self._api = api

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/credentials", self._register),
            web.post("/v1/sessions/{id}/credentials/{credential}/forget", self._forget),
            web.get("/v1/sessions/{id}/explanation", self._explain),
            web.post("/v1/plans", self._plan),
            web.post("/v1/alerts/tests", self._test_alerts),
            web.post("/v1/drills", self._drill),
            web.post("/v1/canaries", self._canary),
            web.get("/v1/audit", self._trail),
        ]

    async def _register(self, request: web.Request) -> web.Response:
        by, asked = self._api.caller(request).name, await body_of(request, CredentialRequest)
        credential = await self._enforcer.tripping.revoker.admit(asked.session, asked)
        return web.json_response((await self._custody.admission.register_credential(asked, credential, by)).shown())

    async def _forget(self, request: web.Request) -> web.Response:
        by, order = self._api.caller(request).name, await body_of(request, commands.Order)
        held = self._enforcer.get(request.match_info["id"])
        self._enforcer.tripping.revoker.forget(held.session, request.match_info["credential"], by, order.reason)
        return web.json_response(await status.full_status(self._enforcer, held))

    async def _explain(self, request: web.Request) -> web.Response:
        held = self._enforcer.get(request.match_info["id"])
        await self._custody.denials.collect()
        answer = await status.full_status(self._enforcer, held)
        events = await self._api.read(history.events, held.session.id, _TIMELINE_EVENTS)
        timeline = [event for event in events if "seq" in event]
        return web.json_response(answer | {"timeline": timeline, "next_commands": held.session.next_commands()})

    async def _plan(self, request: web.Request) -> web.Response:
        policy = await body_of(request, Policy)
        return web.json_response({"sessions": [planning.plan_for(held, policy) for held in self._enforcer.sessions()]})

    async def _test_alerts(self, request: web.Request) -> web.Response:
        by, asked = self._api.caller(request).name, await body_of(request, AlertTest)
        results = await self._enforcer.tripping.pager.test(asked.receiver, by)
        self._enforcer.audit.record("alerts_tested", by=by)
        return web.json_response({"receivers": results})

    async def _drill(self, _request: web.Request) -> web.Response:
        return web.json_response({"guards": await self._drills.run()})

    async def _canary(self, request: web.Request) -> web.Response:
        asked = await body_of(request, CanaryRequest)
        return web.json_response({"sandbox": (await self._drills.launcher.attach_canary(asked.profile, asked)).id})

    async def _trail(self, request: web.Request) -> web.Response:
        query, store = query_of(request, TrailQuery), self._enforcer.store
        store.commit()
        bounds = {"pruned_through": retention.pruned_through(store), "last": store.head[0], "head": store.head[1]}
        return web.json_response(bounds | {"records": await self._api.read(history.trail, query.after, query.limit)})
