"""JSON-RPC and HTTP+JSON, with server-sent events for streams."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from aiohttp import web

from protolink_bridges.a2a import protojson
from protolink_bridges.a2a.errors import A2AError, Reason
from protolink_bridges.inbound.auth import KEY_HEADER, Caller
from protolink_bridges.inbound.bindings.jsonrpc import Exchange
from protolink_bridges.inbound.operations import STREAMING
from protolink_bridges.inbound.service import Service

JSON, A2A_JSON = "application/json", "application/a2a+json"
KEEP_ALIVE = 15.0

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-store", "X-Accel-Buffering": "no"}
_EVENT, _ERROR_EVENT = b"data: %b\n\n", b"event: error\ndata: %b\n\n"
_WEBHOOKS = "/tasks/{taskId}/pushNotificationConfigs"
ROUTES = (
    ("POST", "/message:send", "SendMessage"),
    ("POST", "/message:stream", "SendStreamingMessage"),
    ("GET", "/tasks", "ListTasks"),
    ("POST", "/tasks/{id}:cancel", "CancelTask"),
    ("POST", "/tasks/{id}:subscribe", "SubscribeToTask"),
    ("GET", "/tasks/{id}:subscribe", "SubscribeToTask"),
    ("GET", "/tasks/{id}", "GetTask"),
    ("POST", _WEBHOOKS, "CreateTaskPushNotificationConfig"),
    ("GET", _WEBHOOKS, "ListTaskPushNotificationConfigs"),
    ("GET", _WEBHOOKS + "/{id}", "GetTaskPushNotificationConfig"),
    ("DELETE", _WEBHOOKS + "/{id}", "DeleteTaskPushNotificationConfig"),
    ("GET", "/extendedAgentCard", "GetExtendedAgentCard"),
)


def routes(service: Service, prefix: str) -> list[web.RouteDef]:
    rpc = [web.post(path, partial(_rpc, service)) for path in dict.fromkeys([prefix or "/", f"{prefix}/"])]
    return rpc + [web.route(verb, prefix + path, partial(_rest, service, method)) for verb, path, method in ROUTES]


async def identify(service: Service, request: web.Request) -> Caller:
    headers = request.headers
    return await service.identify(headers.get("Authorization"), headers.get(KEY_HEADER), request.remote or "")


def version(request: web.Request) -> str | None:
    return request.headers.get("A2A-Version") or request.query.get("A2A-Version")


def refuse(error: A2AError, body: bytes | None = None, media_type: str = JSON) -> web.Response:
    body = body or protojson.encode({"error": error.for_rest()})
    response = web.Response(body=body, status=error.reason.http, content_type=media_type)
    if error.reason is Reason.UNAUTHENTICATED:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif error.reason in (Reason.LIMIT_EXCEEDED, Reason.UNAVAILABLE):
        response.headers["Retry-After"] = "1"
    return response


async def _rpc(service: Service, request: web.Request) -> web.StreamResponse:
    exchange = Exchange()

    def failure(error: A2AError) -> bytes:
        # 0.3 has only plain events, and each is a JSON-RPC response.
        return (_EVENT if exchange.is_legacy_stream else _ERROR_EVENT) % exchange.error(error)

    try:
        caller = await identify(service, request)
        exchange.read(await read_body(service, request))
        if service.is_legacy(version(request), offered=True):
            exchange.upgrade()
        call = (exchange.method, exchange.params, request.match_info.get("agent"), caller, exchange.legacy)
        if exchange.method in STREAMING:
            async with service.stream(*call) as updates:
                return await send_events(service, request, updates, exchange.result, failure)
        return web.Response(body=exchange.result(await service.perform(*call)), content_type=JSON)
    except Exception as error:
        refusal = service.refusal(error)
        if refusal.reason.rpc == Reason.UNAUTHENTICATED.rpc:  # those that A2A leaves to HTTP
            return refuse(refusal, exchange.error(refusal))
        if exchange.is_legacy_stream:  # its clients read no other kind of answer
            return web.Response(body=failure(refusal), headers=_STREAM_HEADERS)
        return web.Response(body=exchange.error(refusal), content_type=JSON)


async def _rest(service: Service, method: str, request: web.Request) -> web.StreamResponse:
    named = request.content_type == A2A_JSON or A2A_JSON in request.headers.get("Accept", "")
    media_type = A2A_JSON if named else JSON
    try:
        caller = await identify(service, request)
        service.is_legacy(version(request))
        body = await read_body(service, request)
        params = protojson.decode(body) if body else dict(request.query)
        if not isinstance(params, dict):
            raise A2AError(Reason.INVALID_REQUEST, "The body is one JSON object.")
        call = (method, params | request.match_info, request.match_info.get("agent"), caller)
        if method in STREAMING:
            async with service.stream(*call) as updates:
                return await send_events(service, request, updates, protojson.encode, _rest_error)
        return web.Response(body=protojson.encode(await service.perform(*call)), content_type=media_type)
    except Exception as error:
        return refuse(service.refusal(error), media_type=media_type)


def _rest_error(error: A2AError) -> bytes:
    return _ERROR_EVENT % protojson.encode({"error": error.for_rest()})


async def read_body(service: Service, request: web.Request) -> bytes:
    try:
        body = None if (request.content_length or 0) > service.max_body else await request.read()
    except web.HTTPRequestEntityTooLarge:
        body = None
    if body is None:
        raise A2AError(Reason.TOO_LARGE, f"The limit for a body is {service.max_body} bytes.")
    if body and request.content_type not in (JSON, A2A_JSON):
        raise A2AError(Reason.CONTENT_TYPE_NOT_SUPPORTED, f"Send the body with Content-Type: {JSON}.")
    return body


async def send_events(
    service: Service,
    request: web.Request,
    updates: AsyncIterator[Any],
    item: Callable[[Any], bytes],
    failure: Callable[[A2AError], bytes],
) -> web.StreamResponse:
    """Each write waits for the reader, so a slow one holds the stream back and nothing piles up."""
    first = await anext(updates)  # before the headers, so that an early error is an ordinary response
    response = web.StreamResponse(headers=_STREAM_HEADERS)

    async def keep_alive() -> None:
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(KEEP_ALIVE)
                await response.write(b":\n\n")

    keeper = asyncio.create_task(keep_alive())
    try:
        await response.prepare(request)
        await response.write(_EVENT % item(first))
        async for update in updates:
            await response.write(_EVENT % item(update))
    except ConnectionError:
        pass
    except Exception as error:
        with suppress(ConnectionError):
            await response.write(failure(service.refusal(error)))
    finally:
        keeper.cancel()
    return response
