"""Requests to an MCP server, over sessions that are made again when they die. This module imports `mcp`."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

import httpx2
from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError

from protolink_bus.errors import OutcomeUnknownError, ToolError
from protolink_bus.scrubbing import Scrubber
from protolink_bus.tools.mcp_session import Session, UnauthorizedError, responses
from protolink_bus.tools.mcp_wire import AS_LISTED, value_of
from protolink_bus.tools.tool import ToolTimeoutError

if TYPE_CHECKING:
    from protolink_bus.tools.mcp_server import MCPServer

MAX_PAGES = 1000
MAX_IDLE_SESSIONS = 100
# The SDK has no class for these errors, which it makes up when the server's own reply is missing or unreadable.
_NO_REPLY = (
    "Server returned an error response",
    "Failed to parse",
    "SSE stream",
    "Unexpected content type",
    "server answered a request with 202",
)
# A gateway passes on, as an error of its own, that it has had no reply that it could read.
_NO_REPLY_CODES = (types.PARSE_ERROR, types.REQUEST_TIMEOUT)
_NO_REPLY_WORDS = re.compile(r"\btimed.?out\b|\bconnection (closed|lost|reset)\b", re.IGNORECASE)
# A proxy may give these, like any 5xx, after it has passed the request on, whatever their body says.
_FROM_PROXY = (408, 499)


class _RepeatableError(ToolError):
    """The request has come to nothing, and may be sent again."""


class MCPConnection:
    """Each set of headers has a session of its own, so that what a server keeps for one user serves no other."""

    def __init__(self, server: "MCPServer", on_change: Callable[[], None]) -> None:
        self._server, self._on_change = server, on_change
        self._context = copy_context()  # a session outlives the task that first needs it
        self._tls = httpx2.create_ssl_context() if server.url else None  # 30 ms, too long to spend on each user
        self._sessions: dict[frozenset[tuple[str, str]], Session] = {}
        """The last used comes last."""
        self._open: set[Session] = set()
        self._listed_on: Session | None = None
        self._subscription: asyncio.Task[None] | None = None
        self._closed = False

    async def list_tools(self) -> list[dict[str, Any]]:
        """Each tool as the server has listed it. Only its name is sure to be there."""
        headers = await self._server._headers_for(None)
        async with self._session(headers, is_listing=True) as (session, client, answered):
            tools: list[dict[str, Any]] = []
            cursor = None
            for _ in range(MAX_PAGES):
                try:
                    page = await client.list_tools(cursor=cursor)
                except (MCPError, RuntimeError, ValueError) as error:
                    if not answered:
                        session.retire()
                    raise ToolError(f"{self._server} did not list its tools: {error}") from None
                tools += [each.meta[AS_LISTED] for each in page.tools if each.meta]
                if not (cursor := page.next_cursor):
                    self._subscribe(session, client)
                    return tools
        raise ToolError(f"{self._server} lists more than {MAX_PAGES} pages of tools.")

    async def call(self, name: str, idempotent: bool, args: dict[str, Any], run: object) -> Any:
        headers, retries = await self._server._headers_for(run), 2
        while True:
            try:
                async with self._session(headers) as (session, client, answered):
                    return await self._call(session, client, answered, name, idempotent, args)
            except (_RepeatableError, UnauthorizedError) as error:
                tried = headers
                if is_unauthorized := isinstance(error, UnauthorizedError):
                    headers = await self._server._headers_for(run)
                if not retries or (is_unauthorized and headers == tried):
                    raise ToolError(str(error)) from None
                retries -= 1

    async def _call(
        self, session: Session, client: Client, answered: bool, name: str, idempotent: bool, args: dict[str, Any]
    ) -> Any:
        what, timeout = f"Tool {name!r} of {self._server}", self._server.timeout
        heard: list[httpx2.Response] = []
        token = responses.set(heard)
        kind: type[Exception]
        try:
            result = await client.call_tool(name, args, read_timeout_seconds=timeout)
        except RequestTimeoutError:
            if session.has_answered_ping and not answered:  # it used to, so it hangs
                session.retire()
            kind = ToolTimeoutError if idempotent else OutcomeUnknownError
            raise kind(f"{what} did not answer within {timeout:g} s.") from None
        except MCPError as error:
            if _is_forgotten(error, heard, answered):
                session.retire()
            raise _verdict(error, heard, session.is_retired, idempotent, what) from None
        except (RuntimeError, ValueError) as error:
            kind = ToolError if idempotent else OutcomeUnknownError
            raise kind(f"{what} was called, but its result is not valid: {error}") from None
        finally:
            responses.reset(token)
        return value_of(result, what)

    @asynccontextmanager
    async def _session(
        self, headers: dict[str, str], is_listing: bool = False
    ) -> AsyncIterator[tuple[Session, Client, bool]]:
        """A live session, its client, and whether the server has just answered on it.

        It asks each time: a server that died while idle must not leave the next call's outcome unknown.
        """
        session = self._enter(headers, is_listing)
        try:
            answered = not session.is_connected or await session.ping()
            if session.is_retired and not answered:
                dead, session = session, self._enter(headers, is_listing)
                dead.leave()
                answered = True
            yield session, await session.client(), answered
        except (ToolError, OutcomeUnknownError) as error:
            error.args = (Scrubber()(str(error)),)  # a user's headers are known only while the session lives
            raise
        finally:
            session.leave()

    def _enter(self, headers: dict[str, str], is_listing: bool) -> Session:
        if self._closed:
            raise ToolError(f"{self._server} is closed.")
        before = session = self._sessions.pop(key := frozenset(headers.items()), None)
        if session is None or session.is_retired:
            idle = [key for key, each in self._sessions.items() if not each.users and each is not self._listed_on]
            for oldest in idle[:-MAX_IDLE_SESSIONS]:
                self._sessions.pop(oldest).retire()
            self._open.add(session := Session(self._server, headers, self._on_change, self._context, self._tls))
            session.owner.add_done_callback(lambda _: self._open.discard(session), context=self._context.copy())
            if before and not is_listing:  # a server that has started again may have other tools
                self._on_change()
        self._sessions[key] = session
        session.users += 1
        return session

    def _subscribe(self, session: Session, client: Client) -> None:
        if session is self._listed_on:
            return
        if self._subscription:
            self._subscription.cancel()
        self._listed_on, tools = session, client.server_capabilities.tools
        # From the protocol of 2026 on, a server tells of changes only those who ask.
        if client.session.discover_result and tools and tools.list_changed:
            self._subscription = asyncio.create_task(self._listen(client), context=self._context.copy())

    async def _listen(self, client: Client) -> None:
        pause = 1
        while True:
            with suppress(MCPError, RuntimeError, TimeoutError):
                async with client.listen(tools_list_changed=True) as changes:
                    pause = 1
                    self._on_change()  # for what has changed before the server heard us
                    async for _ in changes:
                        self._on_change()
            if not self._server.url:  # a process that has died starts again with the next call
                return
            await asyncio.sleep(pause)
            pause = min(2 * pause, 60)
            self._on_change()  # listing gets fresh headers, and with them perhaps another session

    async def aclose(self) -> None:
        self._closed = True
        tasks = [each.owner for each in self._open]
        if self._subscription:
            self._subscription.cancel()
            tasks.append(self._subscription)
        for each in self._open:
            each.close()
        if tasks:
            await asyncio.wait(tasks)


def _is_forgotten(error: MCPError, heard: list[httpx2.Response], answered: bool) -> bool:
    """Many servers do not say by a 404 that a session is gone. Then both the ping and the call fail on it."""
    status = heard[-1].status_code if heard else 0
    is_suspect = status in (400, 404, 500) or (status == 200 and "session" in error.message.lower())
    return isinstance(error, SessionNotFoundError) or (is_suspect and not answered)


def _verdict(error: MCPError, heard: list[httpx2.Response], is_gone: bool, idempotent: bool, what: str) -> Exception:
    """Whether the call was not begun, has failed, or may have run."""
    if not heard and isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.PoolTimeout):
        return _RepeatableError(f"{what} was not called, since there is no connection: {error}.")
    is_broken = any(each.is_server_error or each.status_code in _FROM_PROXY for each in heard)
    is_reply = not (isinstance(error, ConnectionClosedError) or error.message.startswith(_NO_REPLY))
    details = [error.message[:1000]] if is_reply else []
    if heard and not is_broken and all(each.is_client_error for each in heard):
        status, wait = heard[-1].status_code, heard[-1].headers.get("retry-after")
        kind = UnauthorizedError if status == 401 else _RepeatableError if is_gone else ToolError
        details += [f"Retry-After: {wait[:40]}"] if wait else []
        return kind(" ".join([f"{what} was refused with HTTP {status}, and did not run.", *details]))
    if is_reply and not (is_broken or error.code in _NO_REPLY_CODES or _NO_REPLY_WORDS.search(error.message)):
        return ToolError(f"{what} failed: {error}")
    if idempotent:
        said = "keeps giving no result" if is_reply else "keeps losing its connection"
        return _RepeatableError(" ".join([f"{what} {said}.", *details]))
    said = "gave no result" if is_reply else "lost its connection in mid-call"
    return OutcomeUnknownError(" ".join([f"{what} {said}, and may have run.", *details]))
