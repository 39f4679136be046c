"""The admin API: HTTP on a unix socket. docs/api.md lists the routes."""

import asyncio
import dataclasses
import grp
import logging
import os
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote

from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from quotad.client import ON_BEHALF_OF
from quotad.core.breaker import Input
from quotad.daemon import commands, logs, status
from quotad.daemon.admission import Claim
from quotad.daemon.callers import Caller, identify
from quotad.daemon.custody import Custody
from quotad.daemon.economy import Economy
from quotad.daemon.enforcer import Enforcer
from quotad.daemon.health import Health
from quotad.daemon.launching import Launcher
from quotad.errors import BadInput, Forbidden, QuotadError, Refused
from quotad.policy.document import explain_error
from quotad.runtimes.discovery import AbsolutePath, Target
from quotad.store import history

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_MAX_BODY = 2 << 20
_IDLE_SESSIONS_LISTED = 500
_ACCEPT_RETRY_SECONDS = 0.5


class AttachRequest(Claim, Target):
    pass


class LaunchRequest(Claim):
    pid: Annotated[int, Field(gt=0, lt=2**31)]
    workspace: AbsolutePath | None = None


class EventsQuery(BaseModel, extra="forbid"):
    session: str | None = None
    limit: Annotated[int, Field(gt=0, le=100_000)] = 200


def query_of[Body: BaseModel](request: web.Request, model: type[Body]) -> Body:
    return _validated(model, lambda: model.model_validate(dict(request.query)))


def _validated[Body: BaseModel](model: type[Body], validate: Callable[[], Body]) -> Body:
    try:
        return validate()
    except ValidationError as error:
        raise BadInput(explain_error(error, model)) from None


async def body_of[Body: BaseModel](request: web.Request, model: type[Body]) -> Body:
    content = await request.read()
    return _validated(model, lambda: model.model_validate_json(content))


def bind_admin_socket(path: Path, group: str | None) -> socket.socket:
    try:
        gid = grp.getgrnam(group).gr_gid if group else -1
    except KeyError:
        raise BadInput(f"admin_group: there is no group {group!r}; create it with `groupadd`") from None
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(str(path)) == 0:
            raise Refused(f"another daemon listens on {path}; stop it, or set QUOTAD_SOCKET")
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    listener.bind(str(path))
    os.chown(path, -1, gid)
    path.chmod(0o660 if group else 0o600)
    return listener


class AdminApi:
    def __init__(
        self, enforcer: Enforcer, custody: Custody, launcher: Launcher, health: Health, economy: Economy
    ) -> None:
        self._economy = economy
        self._enforcer = enforcer
        self._custody = custody
        self._launcher = launcher
        self._health = health
        self._callers: dict[int, Caller | None] = {}
        self.app = web.Application(middlewares=[self._guard], client_max_size=_MAX_BODY)
        self.app.add_routes(
            [
                web.post("/v1/sandboxes", self._attach),
                web.post("/v1/launches", self._launch),
                web.get("/v1/sessions", self._sessions),
                web.get("/v1/sessions/{id}", self._session),
                web.post("/v1/sessions/{id}/sandboxes/{sandbox}/finish", self._finish),
                web.post("/v1/sessions/{id}/{command:pause|resume|terminate|close}", self._command),
                web.post("/v1/sessions/{id}/overrides", self._override),
                web.post("/v1/sessions/{id}/overrides/withdraw", self._withdraw),
                web.get("/v1/events", self._events),
                *health.routes(),
            ]
        )

    async def serve(self, listener: socket.socket) -> None:
        runner = web.AppRunner(self.app, access_log=None)
        await runner.setup()
        assert runner.server
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError as error:
                # Such as no free descriptor. The caller waits in the backlog.
                logs.write(logging.WARNING, "accept_failed", {"cause": error.strerror})
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                continue
            self._callers[connection.fileno()] = identify(connection, self._custody.root)
            await loop.connect_accepted_socket(runner.server, connection)

    def caller(self, request: web.Request) -> Caller:
        connection = request.get_extra_info("socket")
        caller = self._callers.get(connection.fileno()) if connection else None
        if caller is None:
            raise Forbidden("the daemon cannot see the calling process; run both in the node's pid namespace")
        if self._enforcer.index.holder_of(caller.cgroup):
            raise Forbidden("a process in a sandbox may not use the admin API")
        return dataclasses.replace(caller, on_behalf_of=unquote(request.headers.get(ON_BEHALF_OF, ""))[:253])

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self.caller(request)
            if session_id := request.match_info.get("id"):
                await self._economy.hear_of([session_id])
            return await handler(request)
        except QuotadError as error:
            return web.json_response(error.fields(), status=error.http_status)
        except web.HTTPError as error:
            allowed = {name: value for name, value in error.headers.items() if name == "Allow"}
            told = f"{request.method} {request.path[:200]}: {error.reason}; docs/api.md lists the routes and limits"
            return web.json_response({"error": told}, status=error.status, headers=allowed)
        except Exception as error:  # noqa: BLE001 (it is logged, and the caller is told)
            logs.write(logging.ERROR, "request_failed", {"path": request.path[:200]}, error)
            return web.json_response({"error": "the daemon failed; its log has the cause"}, status=500)

    async def _attach(self, request: web.Request) -> web.Response:
        by = self.caller(request).name
        asked = await body_of(request, AttachRequest)
        sandbox = await self._custody.attach(asked, asked, by)
        return web.json_response(status.snapshot(self._enforcer, sandbox.held) | {"sandbox": sandbox.id})

    async def _launch(self, request: web.Request) -> web.Response:
        by = self.caller(request).name
        asked = await body_of(request, LaunchRequest)
        sandbox = await self._launcher.launch(asked, asked.pid, asked.workspace, by)
        record, resolver = sandbox.record, self._enforcer.network.edge.addresses[0]
        answer = {
            "session": record.session,
            "sandbox": record.id,
            "cgroup": str(record.cgroup),
            "resolver": str(resolver),
            "environment": self._economy.gateway.environment_for(sandbox.held.session.effective),
        }
        return web.json_response(answer)

    async def _finish(self, request: web.Request) -> web.Response:
        """Answer once nothing is left of a launched sandbox whose command has ended."""
        sandbox = self._enforcer.index.by_id.get(request.match_info["sandbox"])
        if sandbox and sandbox.state == "exited":
            self._custody.release(sandbox)
        await self._custody.released(request.match_info["sandbox"])
        return await self._session(request)

    async def _session(self, request: web.Request) -> web.Response:
        return web.json_response(await status.full_status(self._enforcer, self._enforcer.get(request.match_info["id"])))

    async def _sessions(self, request: web.Request) -> web.Response:
        states = ["tripped", "open", "closed"] if request.query.get("all") == "true" else ["tripped"]
        self._enforcer.store.commit()
        live = frozenset(self._enforcer.held)
        idle = await self.read(history.count_idle_sessions, states, live)
        stored = await self.read(history.idle_sessions, states, _IDLE_SESSIONS_LISTED, live)
        listed = []
        for held in self._enforcer.sessions():
            held.measure()
            sandboxes = [{"id": sandbox.id, "state": sandbox.state} for sandbox in held.sandboxes.values()]
            listed.append(status.summary(held.session) | {"sandboxes": sandboxes})
        listed += [status.summary(session) | {"sandboxes": []} for session in stored]
        return web.json_response(
            {"daemon": self._health.report(), "sessions": listed, "left_out": max(idle - len(stored), 0)}
        )

    async def _command(self, request: web.Request) -> web.Response:
        by = self.caller(request).name
        order = await body_of(request, commands.Order)
        given = Input(request.match_info["command"])
        held = self._enforcer.get(request.match_info["id"])
        trip = held.session.trip
        steps = await commands.carry_out(self._enforcer, self._custody, held, given, order, by)
        answer = await status.full_status(self._enforcer, held)
        if given is Input.RESUME:
            lost = [each for each in answer["credentials"] if trip and (each["due_at"] or 0) >= trip.at]
            answer["reissue"] = lost
        return web.json_response(answer | {"steps": [step.model_dump() for step in steps]})

    async def _override(self, request: web.Request) -> web.Response:
        by = self.caller(request).name
        order = await body_of(request, commands.OverrideOrder)
        held = await commands.override(self._enforcer, request.match_info["id"], order, by)
        return web.json_response(await status.full_status(self._enforcer, held))

    async def _withdraw(self, request: web.Request) -> web.Response:
        by = self.caller(request).name
        order = await body_of(request, commands.WithdrawOrder)
        held = await commands.withdraw(self._enforcer, request.match_info["id"], order, by)
        return web.json_response(await status.full_status(self._enforcer, held))

    async def _events(self, request: web.Request) -> web.Response:
        query = query_of(request, EventsQuery)
        if query.session is not None:
            self._enforcer.get(query.session)
        await self._custody.denials.collect()
        return web.json_response({"events": await self.read(history.events, query.session, query.limit)})

    async def read(self, query: Callable[..., Any], *arguments: object) -> Any:
        def read() -> Any:
            with self._enforcer.store.connect_again() as connection:
                return query(connection, *arguments)

        return await asyncio.to_thread(read)
