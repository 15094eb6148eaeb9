"""The aiohttp application: the page, its files and the API."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from protolink_bus.addresses import listening_socket
from protolink_bus.errors import (
    BusUnavailableError,
    ConflictError,
    DeniedError,
    NotFoundError,
    ProtolinkError,
    UsageError,
)
from protolink_bus.telemetry import RunStore

from ..blueprint import BlueprintError
from ..blueprint.limits import MAX_BYTES
from ..mesh import MeshApi
from ..page import WEB, served_page, stylesheet
from .guard import ForbiddenError, Guard, UnauthenticatedError, add_headers
from .refusal import refusal_page, sign_in_page
from .studio_api import Generator, StudioApi

GUARD = web.AppKey("guard", Guard)
VIEWS = ("registry", "runs", "telemetry", "chat", "studio")
_STATUSES = {
    BlueprintError: 422,
    UsageError: 400,
    UnauthenticatedError: 401,
    ForbiddenError: 403,
    DeniedError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    BusUnavailableError: 503,
}


def create_app(
    *,
    host: str = "127.0.0.1",
    token: str | None = None,
    allowed_hosts: Iterable[str] = (),
    bus: Mapping[str, Any] | None = None,
    archive: RunStore | None = None,
    document: Any = None,
    generator: Generator | None = None,
    environment: Mapping[str, str] | None = None,
) -> web.Application:
    """The app for one address. Routes that are added to it get its guard and its error format.

    Off loopback it needs a `token`, and makes one if none is given. `bus` holds the `Settings` of the mesh to show,
    and `archive` its finished runs. The editor opens on `document`, a blueprint's JSON, which need not be valid yet.
    `generator` turns on Generate and Run, and `environment` is added to that of the project that runs.
    """
    guard = Guard(host, token, allowed_hosts)
    studio = StudioApi(guard, generator, environment or {}, bus)
    given = [name for name, part in {"mesh": bus, "archive": archive}.items() if part is not None]
    html = served_page([*studio.features, *given], document)

    async def page(_: web.Request) -> web.Response:
        return web.Response(text=html, content_type="text/html")

    app = web.Application(middlewares=[_show_errors, guard.check, _finish_writes], client_max_size=MAX_BYTES + 1024)
    app[GUARD] = guard
    app.on_response_prepare.append(add_headers)
    app.on_shutdown.append(lambda _: studio.close())
    app.add_routes(studio.routes())
    if bus is not None:
        MeshApi(bus, archive, studio.note_prompt).add_to(app)
    app.router.add_get("/", page)
    app.router.add_get(f"/{{view:(?:{'|'.join(VIEWS)})(?:/.*)?}}", page)
    app.router.add_get("/style.css", _style)
    app.router.add_static("/static", WEB)
    return app


@asynccontextmanager
async def listen(app: web.Application, port: int = 8765, view: str = "") -> AsyncIterator[str]:
    """Serve the app while the block runs. Gives the link to open, with the token if one is needed."""
    guard = app[GUARD]
    # An access log would hold the token.
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5, handler_cancellation=True)
    await runner.setup()
    try:
        await web.SockSite(runner, listening_socket("The dashboard", guard.host, port)).start()
        host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(guard.host, guard.host)
        query = {"token": guard.token} if guard.token else {}
        yield str(URL.build(scheme="http", host=host, port=runner.addresses[0][1], path=f"/{view}", query=query))
    finally:
        await runner.cleanup()


async def _style(_: web.Request) -> web.Response:
    return web.Response(text=await asyncio.to_thread(stylesheet), content_type="text/css")


@web.middleware
async def _show_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPRequestEntityTooLarge:
        return web.json_response({"code": "too_large", "error": "A request may have 1 MiB at most."}, status=413)
    except ProtolinkError as error:
        status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
        if "text/html" in request.headers.get("Accept", "") and not request.path.startswith("/api/"):
            return sign_in_page(request) if status == 401 else refusal_page(status, str(error))
        problems = [asdict(problem) for problem in error.problems] if isinstance(error, BlueprintError) else []
        return web.json_response({"code": error.code, "error": str(error), "problems": problems}, status=status)


@web.middleware
async def _finish_writes(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A read, such as a long search, ends when its page leaves. A write is seen through."""
    return await (handler(request) if request.method == "GET" else asyncio.shield(handler(request)))
