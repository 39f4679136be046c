"""Proposals over MCP's streamable HTTP, with no session. The SDK speaks ASGI, so each request is handed across."""

import asyncio
import json
from collections.abc import MutableMapping
from typing import Any

from aiohttp import web
from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from quotad.edge.desk import Desk
from quotad.edge.front import Visit
from quotad.edge.protocol import MAX_PROPOSAL, ProposalForm
from quotad.gateway.refusals import Refusal

_TOOLS = [
    types.Tool(
        name="propose_action",
        description="Ask for an action that you cannot take yourself. This does not carry it out: the answer is "
        "`pending` or `blocked`. raise_budget takes budget, amount and duration; open_destination takes destination "
        "and duration. An unknown action's answer lists the others.",
        input_schema=ProposalForm.model_json_schema(),
    ),
    types.Tool(
        name="check_proposal",
        description="Learn what has become of a proposal. It has happened only if the state is `done`.",
        input_schema={"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]},
    ),
]


class McpServer:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        server: Server[Any] = Server("quotad", on_list_tools=self._list_tools, on_call_tool=self._call_tool)
        self._manager = StreamableHTTPSessionManager(server, json_response=True, stateless=True)
        self._ready = asyncio.Event()
        self._running = asyncio.create_task(self._run())

    async def _run(self) -> None:
        async with self._manager.run():
            self._ready.set()
            await asyncio.Future()

    async def _list_tools(self, _context: object, _parameters: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=_TOOLS)

    async def _call_tool(
        self, context: ServerRequestContext[Any], asked: types.CallToolRequestParams
    ) -> types.CallToolResult:
        assert context.request
        tenant, arguments = context.request.scope["tenant"], asked.arguments or {}
        try:
            if asked.name == "propose_action":
                answer = await self._desk.propose(tenant, arguments)
            elif asked.name == "check_proposal":
                answer = await self._desk.check(tenant, arguments.get("id"))
            else:
                tenant.deny("proposals", "(unknown-tool)", 0, "tcp")
                raise MCPError(types.INVALID_PARAMS, "the only tools are propose_action and check_proposal")
        except Refusal as refusal:
            return types.CallToolResult(content=[types.TextContent(text=str(refusal))], is_error=True)
        content: list[types.ContentBlock] = [types.TextContent(text=json.dumps(answer))]
        return types.CallToolResult(content=content, structured_content=answer, is_error=answer["state"] == "blocked")

    async def serve(self, visit: Visit) -> web.StreamResponse:
        request, response = visit.request, web.Response()
        if request.method != "POST":
            return web.Response(status=405, headers={"Allow": "POST"})
        # A page that the agent is browsing would send one.
        if "Origin" in request.headers:
            raise Refusal("not_allowed", "a web page may not call this server")
        if not visit.tenant.may_query():
            raise Refusal("too_many_calls", "this sandbox asks too often")
        unread, body = [{"type": "http.request", "body": await visit.body(MAX_PROPOSAL)}], bytearray()

        async def receive() -> dict[str, Any]:
            return unread.pop() if unread else await asyncio.Future()

        async def send(message: MutableMapping[str, Any]) -> None:
            body.extend(message.get("body", b""))
            if message["type"] == "http.response.start":
                response.set_status(message["status"])
                response.headers.update({key.decode(): value.decode() for key, value in message["headers"]})

        headers = [(key.lower(), value) for key, value in request.raw_headers]
        scope = {"type": "http", "method": "POST", "path": "/mcp", "query_string": b"", "headers": headers}
        await self._ready.wait()
        await self._manager.handle_request(scope | {"tenant": visit.tenant}, receive, send)
        response.body = bytes(body)
        return response
