"""The admin API's routes for proposals."""

import asyncio
from typing import Annotated, Literal

from aiohttp import web
from pydantic import BaseModel, StringConstraints

from quotad.daemon import commands
from quotad.daemon.api import AdminApi, body_of
from quotad.daemon.executor import Executor
from quotad.daemon.gate import MOST_LISTED, Gate

_OUTCOME_WAITED_FOR = 30


class Denial(BaseModel, extra="forbid"):
    reason: Annotated[str, StringConstraints(strip_whitespace=True, max_length=1000)] | None = None


class Settlement(commands.Order):
    state: Literal["done", "failed"]


class ApprovalsApi:
    def __init__(self, gate: Gate, executor: Executor, api: AdminApi) -> None:
        self._gate = gate
        self._executor = executor
        self._api = api

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/proposals", self._list),
            web.get("/v1/proposals/{proposal}", self._show),
            web.post("/v1/proposals/{proposal}/approve", self._approve),
            web.post("/v1/proposals/{proposal}/deny", self._deny),
            web.post("/v1/proposals/{proposal}/settle", self._settle),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        book = self._gate.book
        found = await self._gate.use(book.latest if request.query.get("all") == "true" else book.open, MOST_LISTED)
        return web.json_response({"proposals": [self._gate.shown(each) for each in found]})

    async def _show(self, request: web.Request) -> web.Response:
        return web.json_response(self._gate.shown(await self._gate.find(request.match_info["proposal"])))

    async def _approve(self, request: web.Request) -> web.Response:
        proposal = await self._gate.approve(request.match_info["proposal"], self._api.caller(request).name)
        if running := self._executor.running.get(proposal.id):
            await asyncio.wait([running], timeout=_OUTCOME_WAITED_FOR)
        return await self._show(request)

    async def _deny(self, request: web.Request) -> web.Response:
        by, asked = self._api.caller(request).name, await body_of(request, Denial)
        await self._gate.deny(request.match_info["proposal"], by, asked.reason)
        return await self._show(request)

    async def _settle(self, request: web.Request) -> web.Response:
        by, asked = self._api.caller(request).name, await body_of(request, Settlement)
        await self._gate.settle(request.match_info["proposal"], asked.state, by, asked.reason)
        return await self._show(request)
