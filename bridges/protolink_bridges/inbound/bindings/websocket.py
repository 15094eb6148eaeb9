"""JSON-RPC over WebSocket, with many requests at once on one socket. docs/a2a-websocket.md defines it."""

import asyncio
from contextlib import suppress
from functools import partial

from aiohttp import WSMsgType, web

from protolink_bridges.a2a.errors import A2AError, Reason
from protolink_bridges.inbound.auth import Caller
from protolink_bridges.inbound.bindings import http
from protolink_bridges.inbound.bindings.jsonrpc import Exchange
from protolink_bridges.inbound.operations import STREAMING
from protolink_bridges.inbound.service import Service

MAX_OPEN_REQUESTS = 1000


def routes(service: Service, prefix: str) -> list[web.RouteDef]:
    return [web.get(f"{prefix}/ws", partial(_connect, service), allow_head=False)]


async def _connect(service: Service, request: web.Request) -> web.StreamResponse:
    caller = await http.identify(service, request)
    service.limits.count_request(caller.account)
    service.is_legacy(http.version(request) or "1.0")
    agent = await service.directory.find(request.match_info.get("agent"))
    with service.limits.stream(caller.account):
        socket = web.WebSocketResponse(heartbeat=30, max_msg_size=service.max_body, compress=False)
        await socket.prepare(request)
        await _Connection(service, socket, agent.name, caller).serve()
    return socket


class _Connection:
    def __init__(self, service: Service, socket: web.WebSocketResponse, agent: str, caller: Caller) -> None:
        self._service, self._socket, self._agent, self._caller = service, socket, agent, caller
        self._open: dict[object, asyncio.Task[None]] = {}
        self._writing = asyncio.Lock()

    async def serve(self) -> None:
        try:
            async for frame in self._socket:
                if self._writing.locked():
                    async with self._writing:  # whoever does not read its answers gets no more requests in
                        pass
                if frame.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                    await self._take(frame.data.encode() if frame.type is WSMsgType.TEXT else frame.data)
        finally:
            for task in self._open.values():
                task.cancel()

    async def _take(self, data: bytes) -> None:
        exchange = Exchange()
        try:
            exchange.read(data)
            if exchange.method == "CancelStream":
                if task := self._open.pop(exchange.id, None):
                    task.cancel()
                    await self._send(exchange.frame(streamEnd=True))
            elif exchange.id in self._open:
                taken, exchange.id = exchange.id, None  # or the error would seem to end the open request
                raise A2AError(Reason.INVALID_REQUEST, f"A request with the id {str(taken)[:80]} is still open.")
            elif len(self._open) >= MAX_OPEN_REQUESTS:
                raise A2AError(Reason.LIMIT_EXCEEDED, f"The limit is {MAX_OPEN_REQUESTS} open requests on a socket.")
            else:
                self._open[exchange.id] = asyncio.create_task(self._answer(exchange))
        except A2AError as error:
            await self._send(exchange.error(self._service.refusal(error)))

    async def _answer(self, exchange: Exchange) -> None:
        call = (exchange.method, exchange.params, self._agent, self._caller)
        try:
            if exchange.method in STREAMING:
                async with self._service.stream(*call) as updates:
                    async for update in updates:
                        await self._send(exchange.result(update))
                last = exchange.frame(streamEnd=True)
            else:
                last = exchange.result(await self._service.perform(*call))
        except Exception as error:
            last = exchange.error(self._service.refusal(error))
        del self._open[exchange.id]
        await self._send(last)

    async def _send(self, data: bytes) -> None:
        with suppress(ConnectionError):
            async with self._writing:
                await self._socket.send_frame(data, WSMsgType.TEXT)
