"""MCP at `/mcp`: the official SDK's server, behind the bridge's sign-in and limits. This module imports `mcp`."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from functools import partial
from importlib.metadata import version
from typing import Self

from aiohttp import web
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from protolink_bridges.a2a import protojson
from protolink_bridges.a2a.errors import A2AError, Reason
from protolink_bridges.inbound.auth import Caller
from protolink_bridges.inbound.bindings import http
from protolink_bridges.inbound.doors import asgi
from protolink_bridges.inbound.doors.door import Door
from protolink_bridges.inbound.doors.mcp_tools import Tools
from protolink_bridges.inbound.service import Service
from protolink_bus import AgentClient
from protolink_bus.background import Background

_SESSION, _SESSION_IDLE = "Mcp-Session-Id", 1800
_VERSION = version("protolink-bus")


class MCPDoor(Door):
    def __init__(self, service: Service, client: AgentClient) -> None:
        super().__init__(service, client)
        self._background = Background()
        self._tools = tools = Tools(service, client, self._background)
        server = Server(
            "protolink-bus",
            version=_VERSION,
            on_list_tools=tools.listing,
            on_call_tool=tools.call,
            get_tool_input_schema=lambda name: None,  # no argument goes in a header, so no call needs a listing
        )
        self._manager = StreamableHTTPSessionManager(
            server, session_idle_timeout=_SESSION_IDLE, max_request_body_size=service.max_body, max_sessions=None
        )
        self._sessions: dict[str, dict[str, float]] = {}
        """By caller, with the time of their last use. The SDK's own limit would let one caller shut out the rest."""

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        started, stop = asyncio.Event(), asyncio.Event()

        async def run() -> None:  # anyio must be left by the task that entered it
            async with self._manager.run():
                started.set()
                await stop.wait()

        owner = asyncio.create_task(run(), name="mcp sessions")
        try:
            await started.wait()
            yield self
        finally:
            stop.set()
            await owner
            await self._background.close(grace=1)

    def add_to(self, app: web.Application) -> None:
        async def stopping(_: web.Application) -> None:
            self._tools.is_stopping = True

        app.on_shutdown.insert(0, stopping)
        app.add_routes([web.route(verb, "/mcp", self._serve) for verb in ("POST", "GET", "DELETE")])

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        service, id = self._service, None
        try:
            caller = await self._admit(request)
            body = await http.read_body(service, request)
            message = protojson.decode(body) if body else None
            method, id = (message.get("method"), message.get("id")) if isinstance(message, dict) else (None, None)
            if method == "initialize":
                self._check_room(caller)
            room: AbstractContextManager[None] = nullcontext()
            if method == "tools/call" or request.method == "GET":
                room = service.limits.stream(caller.account, drain=method == "tools/call")
            with room:
                note = partial(self._note_session, caller, request)
                app, user = self._manager.handle_request, _user(caller)
                return await asgi.serve(app, self._background, request, body, note, user=user, caller=caller)
        except A2AError as error:
            # MCP has its own meanings for A2A's codes.
            code = error.reason.rpc if error.reason is Reason.PARSE_ERROR else Reason.INVALID_REQUEST.rpc
            refusal = {"code": code, "message": str(service.refusal(error))}
            return http.refuse(error, protojson.encode({"jsonrpc": "2.0", "id": id, "error": refusal}))

    def _check_room(self, caller: Caller) -> None:
        oldest, most = time.monotonic() - _SESSION_IDLE, self._service.limits.max_streams
        for who, sessions in list(self._sessions.items()):
            while sessions and sessions[first := next(iter(sessions))] < oldest:
                del sessions[first]
            if not sessions:
                del self._sessions[who]
        if len(self._sessions.get(caller.account, ())) >= most:
            raise A2AError(Reason.LIMIT_EXCEEDED, f"The limit is {most} open sessions for each caller.")

    def _note_session(self, caller: Caller, request: web.Request, response: web.StreamResponse) -> None:
        if response.status < 400 and (id := response.headers.get(_SESSION)):
            sessions = self._sessions.setdefault(caller.account, {})
            sessions.pop(id, None)
            if request.method != "DELETE":
                sessions[id] = time.monotonic()


def _user(caller: Caller) -> AuthenticatedUser:
    """The SDK shows a session only to the user who opened it.

    The right to approve is part of that, since a call is not told which token has sent the answer to its form.
    """
    return AuthenticatedUser(AccessToken(token="", client_id=repr((caller.account, caller.may_approve)), scopes=[]))
