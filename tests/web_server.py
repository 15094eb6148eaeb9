"""A web server on loopback."""

from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import TestServer


@asynccontextmanager
async def serve(handler, host="127.0.0.1"):
    """Yields the server, with its base `url` and the requests that it has `seen`."""
    seen = []

    async def record(request):
        seen.append(request)
        return await handler(request)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", record)
    async with TestServer(app, host=host) as server:
        server.seen, server.url = seen, f"http://{host}:{server.port}"
        yield server
