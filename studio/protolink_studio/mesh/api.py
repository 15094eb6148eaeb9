"""The routes under /api/mesh/. Ids travel in queries and bodies, since they may hold any text."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from aiohttp import WSCloseCode, web
from msgspec import Meta, Struct

from protolink_bus import AgentClient, RunContext, Task
from protolink_bus.data.ids import Name, new_id, under_tenant
from protolink_bus.errors import DeniedError, ProtolinkError, UsageError
from protolink_bus.telemetry import RunStore

from . import markdown
from .connection import Connection
from .conversation import read_memory
from .reader import read_deleted, read_run, read_runs, read_task
from .verdicts import read_verdict

T = TypeVar("T")
Sending = Callable[[str, str], RunContext | None]
"""Hears a prompt's agent and id, and may give it a context."""
_CLOCK_SLACK = timedelta(seconds=10)
"""How far the bus's clock may be behind ours."""


class Prompt(Struct, forbid_unknown_fields=True):
    agent: str
    prompt: str
    id: str = ""
    """Sending the same id again starts nothing new."""
    session_id: str | None = None
    tenant: str | None = None
    if_busy: Literal["queue", "steer"] = "queue"


class Text(Struct, forbid_unknown_fields=True):
    text: str


class Ids(Struct, forbid_unknown_fields=True):
    ids: Annotated[list[Name], Meta(max_length=500)]


class Cancel(Struct, forbid_unknown_fields=True):
    id: str
    reason: str | None = None


class Answer(Struct, forbid_unknown_fields=True):
    id: str
    verdict: Literal["approve", "edit", "deny", "reply", "retry", "result", "fail"]
    value: Any = None
    reason: str | None = None


CONNECTION = web.AppKey("connection", Connection)


class MeshApi:
    def __init__(self, settings: Mapping[str, Any], archive: RunStore | None, sending: Sending) -> None:
        self._connection, self._archive, self._sending = Connection(settings), archive, sending

    def add_to(self, app: web.Application) -> None:
        of_mesh = (self.status, self.agents, self.runs, self.inbox, self.telemetry)
        of_one = (self.run, self.task, self.events, self.verdict, self.turns, self.memory)
        posts = (self.chat, self.cancel, self.answer, self.markdown, self.deleted)
        app.add_routes(web.get(f"/api/mesh/{each.__name__}", each) for each in (*of_mesh, *of_one))
        app.add_routes(web.post(f"/api/mesh/{each.__name__}", each) for each in posts)
        app.cleanup_ctx.append(self._connected)
        app[CONNECTION] = self._connection

    async def _connected(self, _: web.Application) -> AsyncIterator[None]:
        async with self._connection.kept():
            yield

    @asynccontextmanager
    async def _tasks(self, request: web.Request) -> AsyncIterator[AgentClient | RunStore]:
        """The bus or, with `?archive=1`, the run store, which needs no bus."""
        if not request.query.get("archive"):
            async with self._connection.use() as reader:
                yield reader.client
        elif self._archive is None:
            raise UsageError("There is no run store. Name one with --run-store.")
        else:
            yield self._archive

    async def status(self, _: web.Request) -> web.Response:
        return _json(await self._connection.status())

    async def agents(self, _: web.Request) -> web.Response:
        async with self._connection.use() as reader:
            return _json(await reader.agents())

    async def runs(self, request: web.Request) -> web.Response:
        filters = {name: request.query.get(name) or None for name in ("agent", "state", "tenant", "search", "before")}
        async with self._tasks(request) as tasks:
            return _json(await read_runs(tasks, children=bool(request.query.get("children")), **filters))

    async def run(self, request: web.Request) -> web.Response:
        async with self._tasks(request) as tasks:
            return _json(await read_run(tasks, _required(request, "id")))

    async def task(self, request: web.Request) -> web.Response:
        async with self._connection.use() as reader:
            return _json(await read_task(reader.client, _required(request, "id")))

    async def deleted(self, request: web.Request) -> web.Response:
        body = await _body(request, Ids)
        async with self._connection.use() as reader:
            return _json(await read_deleted(reader.client, body.ids))

    async def verdict(self, request: web.Request) -> web.Response:
        async with self._connection.use() as reader:
            return _json(await read_verdict(reader.client.mesh, _required(request, "id")))

    async def turns(self, request: web.Request) -> web.Response:
        """A page of a conversation's tasks. With its `since`, the next request reads only what is new."""
        agent, session_id = _required(request, "agent"), _required(request, "session_id")
        before, since = request.query.get("before") or None, _time(request.query.get("since"))
        tenant, next_since = request.query.get("tenant") or None, datetime.now(UTC) - _CLOCK_SLACK
        async with self._connection.use() as reader:
            page = await read_runs(
                reader.client, agent=agent, session_id=session_id, tenant=tenant, before=before, since=since
            )
        own = [row for row in page["runs"] if row.context.tenant == tenant]  # with none, the page has every tenant's
        return _json(page | {"runs": own, "since": next_since})

    async def memory(self, request: web.Request) -> web.Response:
        agent, session_id = _required(request, "agent"), _required(request, "session_id")
        async with self._connection.use() as reader:
            return _json(await read_memory(reader.client, agent, session_id, request.query.get("tenant") or None))

    async def markdown(self, request: web.Request) -> web.Response:
        return _json(await asyncio.to_thread(markdown.parse, (await _body(request, Text)).text))

    async def inbox(self, request: web.Request) -> web.Response:
        get = request.query.get
        async with self._connection.use() as reader:
            return _json(await reader.inbox(get("group") or None, get("tenant") or None))

    async def telemetry(self, request: web.Request) -> web.Response:
        get = request.query.get
        async with self._connection.use() as reader:
            return _json(await reader.telemetry(get("window", "1h"), get("by", "agent"), get("only") or None, 0.5))

    async def events(self, request: web.Request) -> web.StreamResponse:
        """A WebSocket, since a browser allows only six open HTTP streams to a server, across all its tabs."""
        task_id, socket = _required(request, "id"), web.WebSocketResponse(heartbeat=20, max_msg_size=1024, timeout=1)
        await socket.prepare(request)
        sending = asyncio.create_task(self._send_events(socket, task_id, request.query.get("after") or None))
        try:
            async for _ in socket:
                pass
        finally:
            sending.cancel()
        return socket

    async def _send_events(self, socket: web.WebSocketResponse, task_id: str, after: str | None) -> None:
        """A normal close says that the tree has ended. After any other, the page asks again from its cursor."""
        code = WSCloseCode.TRY_AGAIN_LATER
        try:
            with suppress(ProtolinkError, ConnectionError):
                async with (
                    self._connection.use() as reader,
                    aclosing(reader.client.events(task_id, after=after)) as tree,
                ):
                    async for event in tree:
                        await socket.send_str(msgspec.json.encode(event).decode())
                code = WSCloseCode.OK
        finally:
            await socket.close(code=code)

    async def chat(self, request: web.Request) -> web.Response:
        body = await _body(request, Prompt)
        if not body.prompt.strip():
            raise UsageError("The prompt is empty.")
        async with self._connection.use() as reader:
            if not (await reader.client.get_agent_card(body.agent)).expose_chat:
                raise DeniedError(f"Agent {body.agent!r} is not open to chat (expose_chat).")
            task_id = body.id or new_id()
            context = self._sending(body.agent, under_tenant(body.tenant, task_id))
            task = Task.create_infer(body.prompt, id=task_id, session_id=body.session_id, context=context)
            whose = None if body.tenant is None else RunContext(tenant=body.tenant)
            return _json({"id": await reader.client.submit(body.agent, task, context=whose, if_busy=body.if_busy)})

    async def cancel(self, request: web.Request) -> web.Response:
        body = await _body(request, Cancel)
        async with self._connection.use() as reader:
            return _json(await reader.client.cancel_task(body.id, body.reason))

    async def answer(self, request: web.Request) -> web.Response:
        body = await _body(request, Answer)
        async with self._connection.use() as reader:
            client = reader.client
            match body.verdict:
                case "approve":
                    await client.approve(body.id, reason=body.reason)
                case "edit":
                    if not isinstance(body.value, dict):
                        raise UsageError("An edit's value is an object of arguments by name.")
                    await client.approve(body.id, args=body.value, reason=body.reason)
                case "deny":
                    await client.deny(body.id, reason=body.reason)
                case "reply":
                    await client.reply(body.id, body.value)
                case "retry":
                    await client.settle(body.id, retry=True)
                case "result":
                    await client.settle(body.id, result=body.value)
                case "fail":
                    await client.settle(body.id, fail=body.reason or True)
        return _json({})


def _json(value: Any) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")


def _required(request: web.Request, name: str) -> str:
    if not (value := request.query.get(name)):
        raise UsageError(f"This needs ?{name}=.")
    return value


def _time(text: str | None) -> datetime | None:
    try:
        return datetime.fromisoformat(text).astimezone(UTC) if text else None
    except (ValueError, OverflowError):
        raise UsageError(f"{str(text)[:40]!r} is no time. Write it like 2027-01-31T09:00:00Z.") from None


async def _body(request: web.Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(await request.read(), type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UsageError(f"The request's body is wrong: {error}") from None
