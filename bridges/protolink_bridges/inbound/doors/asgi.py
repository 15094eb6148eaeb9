"""An ASGI application behind an aiohttp route."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, MutableMapping
from contextlib import suppress
from typing import Any

from aiohttp import web

from protolink_bus.background import Background

Message = MutableMapping[str, Any]
App = Callable[
    [Message, Callable[[], Awaitable[Message]], Callable[[Message], Awaitable[None]]], Coroutine[Any, Any, None]
]


async def serve(
    app: App,
    owner: Background,
    request: web.Request,
    body: bytes,
    on_headers: Callable[[web.StreamResponse], None],
    **extras: Any,
) -> web.StreamResponse:
    """`extras` join the scope. When a client leaves, aiohttp cancels, but an application expects only to be told."""
    response, unread, has_left = web.StreamResponse(), [body], asyncio.Event()

    async def receive() -> Message:
        if unread:
            return {"type": "http.request", "body": unread.pop(), "more_body": False}
        await has_left.wait()
        return {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        if has_left.is_set():
            return
        with suppress(ConnectionError):
            if message["type"] == "http.response.start":
                response.set_status(message["status"])
                for name, value in message.get("headers", ()):
                    response.headers.add(name.decode("latin-1"), value.decode("latin-1"))
                on_headers(response)
                await response.prepare(request)
            elif data := message.get("body"):
                await response.write(data)

    scope = {
        "type": "http",
        "method": request.method,
        "scheme": request.scheme,
        "path": request.path,
        "query_string": b"",
        "headers": [(name.lower(), value) for name, value in request.raw_headers],
    }
    try:
        await asyncio.shield(owner.start(app(scope | extras, receive, send)))
    finally:
        has_left.set()
    return response
