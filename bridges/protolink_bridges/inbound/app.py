"""The web application: which pages may call it, the routes of each agent, and those of the bridge itself."""

import hashlib
from collections.abc import Callable, Collection
from email.utils import formatdate
from functools import lru_cache

from aiohttp import web
from aiohttp.typedefs import Handler

from protolink_bridges.a2a.errors import A2AError, Reason
from protolink_bridges.a2a.protojson import encode
from protolink_bridges.inbound.bindings import http, websocket
from protolink_bridges.inbound.doors.door import Door
from protolink_bridges.inbound.push import Push
from protolink_bridges.inbound.service import Service
from protolink_bus.addresses import as_address, host_name
from protolink_bus.health import Sample, metrics_response, probe_routes

_PROBES = ("/healthz", "/readyz")
_PREFLIGHT = {
    "Access-Control-Allow-Methods": "GET, POST, DELETE",
    "Access-Control-Allow-Headers": "Authorization, Content-Type, X-API-Key, A2A-Version, A2A-Extensions",
    "Access-Control-Max-Age": "600",
}


def _preflight(request: web.Request) -> dict[str, str]:
    """The MCP and OpenAI SDKs send many headers of their own, which change from release to release."""
    asked = request.headers.get("Access-Control-Request-Headers")
    return _PREFLIGHT | {"Access-Control-Allow-Headers": asked} if asked else _PREFLIGHT


def build(
    service: Service,
    push: Push,
    ready: Callable[[], bool],
    hosts: Collection[str],
    origins: Collection[str],
    root_path: str,
    doors: Collection[Door],
) -> web.Application:
    @lru_cache(64)
    def known(host: str) -> bool:
        """A web page can point a name of its own at this server, but not an address."""
        return bool(name := host_name(host)) and (name in hosts or as_address(name) is not None)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if not known(host := request.headers.get("Host", "")) and request.path not in _PROBES:
                raise A2AError(Reason.PERMISSION_DENIED, f"{host[:200]!r} is not among this bridge's allowed hosts.")
            if (origin := request.headers.get("Origin")) is not None:
                if origin not in origins and origin.partition("://")[2] != host:
                    raise A2AError(Reason.PERMISSION_DENIED, f"{origin[:200]!r} is not among the allowed origins.")
                if request.method == "OPTIONS":
                    return web.Response(status=204, headers=_preflight(request))
            return await handler(request)
        except web.HTTPNotFound:
            return http.refuse(A2AError(Reason.METHOD_NOT_FOUND, "There is no such route. /agents lists the agents."))
        except web.HTTPMethodNotAllowed as error:  # as when an agent's URL is opened in a browser
            hint = "/agents lists the agents, and each has its card at /agents/NAME/.well-known/agent-card.json"
            error.text = f"This path takes {', '.join(sorted(error.allowed_methods))}. {hint}.\n"
            raise
        except web.HTTPException:
            raise
        except Exception as error:
            return http.refuse(service.refusal(error))

    async def allow_origin(request: web.Request, response: web.StreamResponse) -> None:
        response.headers["Vary"] = "Origin"
        if request.headers.get("Origin") in origins:
            response.headers["Access-Control-Allow-Origin"] = request.headers["Origin"]
            response.headers["Access-Control-Expose-Headers"] = "Mcp-Session-Id, Retry-After"

    @lru_cache(4096)
    def first_served(tag: str) -> str:
        return formatdate(usegmt=True)

    async def card(request: web.Request) -> web.Response:
        service.limits.count_request(request.remote or "")
        body = encode(service.directory.describe(await service.directory.find(request.match_info.get("agent"))))
        tag = hashlib.sha256(body).hexdigest()[:32]
        headers = {"Cache-Control": "max-age=60", "ETag": f'"{tag}"', "Last-Modified": first_served(tag)}
        if any(each.value in (tag, "*") for each in request.if_none_match or ()):
            return web.Response(status=304, headers=headers)
        return web.Response(body=body, content_type=http.JSON, headers=headers)

    async def agents(request: web.Request) -> web.Response:
        service.limits.count_request((await http.identify(service, request)).id)
        return web.Response(body=encode({"agents": await service.directory.listing()}), content_type=http.JSON)

    async def metrics(request: web.Request) -> web.Response:
        await http.identify(service, request)
        pushes = {"delivered": push.delivered, "failed": push.failed}
        families = {
            "requests_total counter": [Sample({"method": name}, count) for name, count in service.requests.items()],
            "errors_total counter": [Sample({"reason": name}, count) for name, count in service.errors.items()],
            "pushes_total counter": [Sample({"outcome": name}, count) for name, count in pushes.items()],
            "open_streams gauge": [Sample({}, service.limits.streams.total())],
        }
        return metrics_response("protolink_bridge", families)

    async def cut_streams(_: web.Application) -> None:
        """A stream goes on through another replica, so a stop waits only for the other requests."""
        service.limits.cut_streams()

    app = web.Application(middlewares=[guard], client_max_size=service.max_body)
    app.on_shutdown.append(cut_streams)
    if origins:
        app.on_response_prepare.append(allow_origin)
    app.add_routes([web.get("/agents", agents), web.get("/metrics", metrics), *probe_routes(ready)])
    for door in doors:
        door.add_to(app)
    for prefix in dict.fromkeys(["/agents/{agent:[^/]+}", "", root_path]):
        app.add_routes([*http.routes(service, prefix), *websocket.routes(service, prefix)])
        app.router.add_get(f"{prefix}/.well-known/agent-card.json", card)
    return app
