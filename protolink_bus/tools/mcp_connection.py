"""A connection to an MCP server that is made again when it dies. This module imports `mcp`."""

import asyncio
import sys
from contextlib import AsyncExitStack
from typing import Any

import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError

from protolink_bus.errors import OutcomeUnknownError, ToolError
from protolink_bus.tools.mcp_server import MCPServer
from protolink_bus.tools.tool import ToolTimeoutError

# However short the timeout for calls, a server gets this long to start: `npx` may have to download it first.
START_SECONDS = 60
MAX_PAGES = 1000


class MCPConnection:
    def __init__(self, server: MCPServer) -> None:
        self._server = server
        self._client: Client | None = None
        self._owner: asyncio.Task[None] | None = None
        self._stop = asyncio.Event()
        self._connecting = asyncio.Lock()
        self._closed = False
        self._http_status = 0

    async def list_tools(self) -> list[types.Tool]:
        client = await self._live_client()
        tools: list[types.Tool] = []
        cursor = None
        for _ in range(MAX_PAGES):
            try:
                page = await client.list_tools(cursor=cursor)
            except (MCPError, ValueError) as error:
                raise ToolError(f"{self._server} did not list its tools: {error}") from None
            tools += page.tools
            if not (cursor := page.next_cursor):
                return tools
        raise ToolError(f"{self._server} lists more than {MAX_PAGES} pages of tools.")

    async def call(self, name: str, idempotent: bool, args: dict[str, Any], *, retries: int = 2) -> Any:
        client = await self._live_client()
        kind: type[Exception]
        what = f"Tool {name!r} of {self._server}"
        try:
            result = await client.call_tool(name, args, read_timeout_seconds=self._server.timeout)
        except RequestTimeoutError:
            kind = ToolTimeoutError if idempotent else OutcomeUnknownError
            raise kind(f"{what} did not answer within {self._server.timeout:g} s.") from None
        except MCPError as error:
            if not _is_lost(error):
                raise ToolError(f"{what} failed: {error}") from None
            if not idempotent and not isinstance(error, SessionNotFoundError):  # With no session, nothing ran.
                raise OutcomeUnknownError(f"{what} lost its connection in mid-call, and may have run.") from None
            if not retries:
                raise ToolError(f"{what} keeps losing its connection.") from None
            return await self.call(name, idempotent, args, retries=retries - 1)
        except (RuntimeError, ValueError) as error:
            kind = ToolError if idempotent else OutcomeUnknownError
            raise kind(f"{what} was called, but its result is not valid: {error}") from None
        return _value(what, result)

    async def aclose(self) -> None:
        self._closed = True
        await self._disconnect()

    async def _live_client(self) -> Client:
        """Ask before each call. A server that died while idle must not leave the next call's outcome unknown."""
        tried = self._client
        if tried and await _answers(tried):
            return tried
        async with self._connecting:
            if self._client and self._client is not tried:
                return self._client
            await self._disconnect()
            if self._closed:
                raise ToolError(f"{self._server} is closed.")
            ready: asyncio.Future[Client | str] = asyncio.get_running_loop().create_future()
            self._stop = asyncio.Event()
            self._owner = asyncio.create_task(self._own(ready, self._stop), name="mcp-connection")
            await asyncio.wait([ready], timeout=max(self._server.timeout, START_SECONDS))
            outcome = ready.result() if ready.done() else "it does not answer"
            if isinstance(outcome, str):
                await self._disconnect()
                raise ToolError(f"Cannot connect to {self._server}: {outcome}.")
            self._client = outcome
            return outcome

    async def _disconnect(self) -> None:
        connected, self._client = self._client, None
        if self._owner:
            self._stop.set()
            if not connected and not self._owner.cancelling():
                self._owner.cancel()
            await asyncio.wait([self._owner])

    async def _own(self, ready: asyncio.Future[Client | str], stop: asyncio.Event) -> None:
        """anyio wants a client entered and left by one task, and may cancel that task. This is that task."""
        cause = "it was closed"
        try:
            async with AsyncExitStack() as stack:
                client = Client(
                    await self._transport(stack), read_timeout_seconds=max(self._server.timeout, START_SECONDS)
                )
                ready.set_result(await stack.enter_async_context(client))
                await stop.wait()
        except Exception as error:
            cause = f"it answered HTTP {self._http_status}" if self._http_status >= 400 else _cause(error)
        finally:
            if not ready.done():
                ready.set_result(cause)

    async def _transport(self, stack: AsyncExitStack) -> Any:
        server = self._server
        if not server.url:
            process = StdioServerParameters(
                command=str(server.command), args=server.args, env=server.env, cwd=server.cwd
            )
            return stdio_client(process, errlog=sys.__stderr__ or sys.stderr)  # A notebook's stderr is not a file.

        async def note_status(response: httpx2.Response) -> None:
            self._http_status = response.status_code

        self._http_status = 0
        timeout = httpx2.Timeout(30, read=None)
        http = httpx2.AsyncClient(headers=server.headers, timeout=timeout, event_hooks={"response": [note_status]})
        await stack.enter_async_context(http)
        return streamable_http_client(
            server.url, http_client=http, keep_open_on_network_error=True, max_sse_event_size=64 * 2**20
        )


async def _answers(client: Client) -> bool:
    try:
        await client.session.send_request(types.PingRequest(), types.EmptyResult)
    except MCPError as error:
        # Newer servers have no ping, and saying so is an answer. Many answer 400, not 404, to a session that is gone.
        return not _is_lost(error) and "session" not in error.message.lower()
    except RuntimeError:
        return False
    return True


def _is_lost(error: MCPError) -> bool:
    """Whether no reply came from the server itself. The message is the SDK's for a bare HTTP error, as from a proxy."""
    lost = isinstance(error, ConnectionClosedError | SessionNotFoundError | RequestTimeoutError)
    return lost or error.message == "Server returned an error response"


def _cause(error: BaseException) -> str:
    return _cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else str(error) or type(error).__name__


def _value(what: str, result: types.CallToolResult) -> Any:
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    if result.is_error:
        raise ToolError(f"{what} failed: {' '.join(texts) or result.structured_content or 'no reason given'}")
    if len(texts) < len(result.content):
        return result.model_dump(
            mode="json", by_alias=True, exclude_none=True, include={"content", "structured_content"}
        )
    return "\n".join(texts) if result.structured_content is None else result.structured_content
