"""One session with an MCP server, under one set of headers. This module imports `mcp`."""

import asyncio
import ssl
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any

import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError

from protolink_bus.errors import ToolError
from protolink_bus.scrubbing import hide
from protolink_bus.tools.mcp_text import ENCODING, mend_body
from protolink_bus.tools.mcp_wire import tolerate

if TYPE_CHECKING:
    from protolink_bus.tools.mcp_server import MCPServer

# However short the timeout for calls, a server gets this long to start: `npx` may have to download it first.
START_SECONDS = 60
PING_SECONDS = 1.0

responses: ContextVar[list[httpx2.Response] | None] = ContextVar("responses", default=None)
"""Collects the answers to POSTs, whose status the SDK does not pass on. It sends each in its caller's context."""


class UnauthorizedError(ToolError):
    """An MCP server answered 401. Other headers, such as a fresh token, may help."""


class Session:
    """It connects at once. It ends when it has been retired and its last user has left."""

    def __init__(
        self,
        server: "MCPServer",
        headers: dict[str, str],
        on_change: Callable[[], None],
        context: Context,
        tls: ssl.SSLContext | None,
    ) -> None:
        self._server, self._headers, self._on_change, self._tls = server, headers, on_change, tls
        if callable(server.headers):  # whatever their names, these tell one user from another
            hide(self, *headers.values(), *(word for each in headers.values() for word in each.split()[-1:]))
        self.users = 0
        self.is_retired = False
        self.has_answered_ping = self._has_ignored_ping = False
        self._ready: asyncio.Future[Client | ToolError] = asyncio.get_running_loop().create_future()
        self._stop = asyncio.Event()
        self.owner = asyncio.create_task(self._own(), name="mcp-session", context=context.copy())

    @property
    def is_connected(self) -> bool:
        return self._ready.done()

    async def client(self) -> Client:
        if not self._ready.done():
            await asyncio.wait([self._ready], timeout=max(self._server.timeout, START_SECONDS))
        outcome = self._ready.result() if self._ready.done() else self._failure("it does not answer")
        if isinstance(outcome, ToolError):
            self.retire()
            raise type(outcome)(str(outcome))
        return outcome

    def leave(self) -> None:
        self.users -= 1
        if self.is_retired:
            self.retire()

    def retire(self) -> None:
        self.is_retired = True
        if not self.users:
            self.close()

    def close(self) -> None:
        self.is_retired = True
        self._stop.set()
        if not self._ready.done():
            self._ready.set_result(self._failure("it was closed"))
            self.owner.cancel()

    async def ping(self) -> bool:
        """Whether the server has answered. It retires the session only if that is surely gone.

        A server may be busy or know no ping, and a gateway may refuse one.
        """
        is_deaf = self._has_ignored_ping and not self.has_answered_ping
        if is_deaf and self._server.url:
            return False
        try:
            session = (await self.client()).session
            # Even a process that never answers is asked, since a closed pipe shows at once.
            seconds = PING_SECONDS / 100 if is_deaf else PING_SECONDS
            await session.send_request(types.PingRequest(), types.EmptyResult, request_read_timeout_seconds=seconds)
        except RequestTimeoutError:
            self._has_ignored_ping = True
            return False
        except MCPError as error:
            if error.code != types.METHOD_NOT_FOUND:  # newer servers have no ping, and saying so is an answer
                if isinstance(error, ConnectionClosedError) and not self._server.url:
                    self.retire()
                return False
        except RuntimeError:
            self.retire()
            return False
        except ValueError:
            pass  # an odd answer is one too
        self.has_answered_ping = True
        return True

    async def _own(self) -> None:
        """anyio wants a client entered and left by one task, and may cancel that task. This is that task."""
        failure = self._failure("it was closed")
        heard: list[httpx2.Response] = []
        responses.set(heard)
        try:
            async with AsyncExitStack() as stack:
                client = Client(
                    await self._transport(stack),
                    read_timeout_seconds=max(self._server.timeout, START_SECONDS),
                    message_handler=self._hear,
                    middleware=[tolerate],
                    validate_tool_results=False,  # the tool has run, and its caller is better off with what it said
                )
                self._ready.set_result(await stack.enter_async_context(client))
                await self._stop.wait()
        except Exception as error:
            status = heard[-1].status_code if heard else 0
            failure = self._failure(f"it answered HTTP {status}" if status >= 400 else _cause(error), status)
        finally:
            self.is_retired = True
            if not self._ready.done():
                self._ready.set_result(failure)

    def _failure(self, cause: str, status: int = 0) -> ToolError:
        return (UnauthorizedError if status == 401 else ToolError)(f"Cannot connect to {self._server}: {cause}.")

    async def _hear(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._on_change()

    async def _transport(self, stack: AsyncExitStack) -> Any:
        server = self._server
        if not server.url:
            process = StdioServerParameters(
                command=str(server.command), args=server.args, env=server.env, cwd=server.cwd, encoding=ENCODING
            )
            return stdio_client(process, errlog=sys.__stderr__ or sys.stderr)  # A notebook's stderr is not a file.
        timeout = httpx2.Timeout(30, read=None)
        http = httpx2.AsyncClient(
            headers=self._headers,
            verify=self._tls or True,
            timeout=timeout,
            event_hooks={"response": [_collect, mend_body]},
        )
        await stack.enter_async_context(http)
        return streamable_http_client(
            server.url, http_client=http, keep_open_on_network_error=True, max_sse_event_size=64 * 2**20
        )


async def _collect(response: httpx2.Response) -> None:
    if (heard := responses.get()) is not None and response.request.method == "POST" and not response.is_redirect:
        heard.append(response)
        del heard[1:-1]  # a session's own list lives long


def _cause(error: BaseException) -> str:
    return _cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else str(error) or type(error).__name__
