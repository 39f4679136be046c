"""The approver's page: proposals that wait for a person, and sessions that have tripped."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from aiohttp import web
from pydantic import ValidationError

from quotad.core.breaker import Input
from quotad.daemon import commands
from quotad.daemon.custody import Custody
from quotad.daemon.economy import Economy
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.executor import Executor
from quotad.daemon.gate import Gate
from quotad.errors import QuotadError, Refused
from quotad.page import rendering
from quotad.page.access import Access
from quotad.page.settings import PageSettings
from quotad.policy.addresses import parse_address
from quotad.policy.document import explain_error

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_MOST_SHOWN = 100
_DECIDED_SHOWN = 10
_OUTCOME_WAITED_FOR = 3


class Page:
    def __init__(
        self,
        settings: PageSettings,
        enforcer: Enforcer,
        custody: Custody,
        economy: Economy,
        gate: Gate,
        executor: Executor,
    ) -> None:
        self._settings = settings
        self._enforcer = enforcer
        self._custody = custody
        self._economy = economy
        self._gate = gate
        self._executor = executor
        self._access = Access(settings)

    async def listen(self) -> None:
        app = web.Application(middlewares=[self._keep_sandboxes_out, self._access.guard], client_max_size=1 << 16)
        app.add_routes([web.get("/", self._show), web.post("/", self._act)])
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, *self._settings.listen).start()
        except OSError as error:
            raise Refused(f"cannot serve the page: {error.strerror}; give page.listen a free port") from None

    @web.middleware
    async def _keep_sandboxes_out(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """The firewall does too, unless a profile observes or opens the node's address."""
        if not request.remote or parse_address(request.remote) in self._enforcer.index.by_address:
            raise web.HTTPForbidden
        return await handler(request)

    async def _tripped(self) -> list[dict[str, Any]]:
        enforcer, economy = self._enforcer, self._economy
        enforcer.store.commit()
        ids = set(enforcer.store.tripped_session_ids(_MOST_SHOWN))
        if economy.fleet:
            with suppress(Refused):
                ids.update(await self._gate.use(economy.ledger.tripped_sessions, _MOST_SHOWN))
            await economy.hear_of(ids)
        sessions = [held.session for held in map(enforcer.find, ids) if held and not held.session.is_canary]
        tripped = [(each.trip.at, each.id, each) for each in sessions if each.trip and each.posture.state == "tripped"]
        return [rendering.story_of(session) for *_, session in sorted(tripped, reverse=True)]

    async def _show(self, request: web.Request, problem: str | None = None) -> web.Response:
        gate, waiting, latest = self._gate, [], []
        try:
            waiting = await gate.use(gate.book.open, _MOST_SHOWN)
            latest = await gate.use(gate.book.latest, _MOST_SHOWN)
        except Refused as error:
            problem = problem or str(error)
        content = {
            "waiting": [gate.shown(each) for each in waiting if each.state in {"pending", "unknown"}],
            "decided": [gate.shown(each) for each in latest[::-1] if each.state not in {"pending", "unknown"}][
                :_DECIDED_SHOWN
            ],
            "tripped": await self._tripped(),
            "problem": problem,
            "user": request[Access.USER],
            "csrf": self._access.csrf_token(request[Access.USER]),
            "now": time.time(),
        }
        text = await asyncio.to_thread(rendering.render, "index.html", **content)
        return web.Response(text=text, content_type="text/html", status=409 if problem else 200)

    async def _act(self, request: web.Request) -> web.Response:
        form = {key: value for key, value in (await request.post()).items() if isinstance(value, str)}
        try:
            await self._carry_out(form.get("do", ""), form.get("id", ""), form, f"{request[Access.USER]} on the page")
        except QuotadError as error:
            return await self._show(request, str(error))
        except ValidationError as error:
            return await self._show(request, explain_error(error, commands.OverrideOrder))
        raise web.HTTPSeeOther(".")

    async def _carry_out(self, command: str, target: str, form: dict[str, str], by: str) -> None:
        gate, enforcer = self._gate, self._enforcer
        match command:
            case "approve":
                if running := self._executor.running.get((await gate.approve(target, by)).id):
                    await asyncio.wait([running], timeout=_OUTCOME_WAITED_FOR)
            case "deny":
                await gate.deny(target, by, None)
            case "done" | "failed":
                await gate.settle(target, command, by, "checked by hand")
            case "override":
                order = commands.OverrideOrder.model_validate(
                    {key: form.get(key, "") for key in ("rule", "value", "ttl", "reason")}
                )
                await self._economy.hear_of([target])
                await commands.override(enforcer, target, order, by)
            case "resume" | "terminate":
                reason = commands.Order(reason=form.get("reason", ""))
                await self._economy.hear_of([target])
                steps = await commands.carry_out(
                    enforcer, self._custody, enforcer.get(target), Input(command), reason, by
                )
                for step in steps:
                    if step.result == "failed":
                        raise Refused(f"{step.step} failed: {step.detail}")
            case _:
                raise web.HTTPBadRequest
