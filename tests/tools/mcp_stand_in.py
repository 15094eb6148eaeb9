"""An MCP server on HTTP, written by hand so that it can misbehave as real ones do."""

import asyncio
import json
from contextlib import asynccontextmanager

from aiohttp import web

from protolink_bus.tools import MCPServer
from tests.web_server import serve


def listed(name, **properties):
    return {"name": name, "inputSchema": {"type": "object", "properties": properties}}


def said(text):
    return {"content": [{"type": "text", "text": text}]}


class StandIn:
    """`on[method]` is a result, an HTTP response, or an async function from the request and its params to either."""

    def __init__(self, tools):
        self.tools = tools
        self.on = {"ping": {}, "tools/call": said("ok")}
        self.sessions = {}
        """The Authorization headers that each has seen."""
        self.ended, self.calls = [], []
        self.notices = asyncio.Queue()

    def source(self, **options):
        return MCPServer(url=self.url, **options)

    def change(self, *tools):
        self.tools = tools
        self.notices.put_nowait({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"})

    async def handle(self, request):
        session = request.headers.get("Mcp-Session-Id")
        if session in self.sessions:
            self.sessions[session].add(request.headers.get("Authorization"))
        if request.method == "DELETE":
            self.ended.append(session)
            return web.Response()
        if request.method == "GET":
            await (stream := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
            while notice := await self.notices.get():
                await stream.write(f"data: {json.dumps(notice)}\n\n".encode())
            return stream
        message = await request.json()
        if "id" not in message:
            return web.Response(status=202)
        reply, method = {"jsonrpc": "2.0", "id": message["id"]}, message["method"]
        if method == "initialize" and method not in self.on:
            self.sessions[session := str(len(self.sessions))] = {request.headers.get("Authorization")}
            about = {"protocolVersion": "2025-06-18", "serverInfo": {"name": "stand-in", "version": "1"}}
            result = about | {"capabilities": {"tools": {"listChanged": True}}}
            return web.json_response(reply | {"result": result}, headers={"Mcp-Session-Id": session})
        if method == "tools/call":
            self.calls.append(message["params"].get("arguments"))
        result = ({"tools/list": {"tools": self.tools}} | self.on).get(method)
        if callable(result):
            result = await result(request, message.get("params"))
        if isinstance(result, web.Response):
            return web.Response(status=result.status, headers=result.headers, body=result.body)
        unknown = {"error": {"code": -32601, "message": "Unknown method"}}
        return web.json_response(reply | (unknown if result is None else {"result": result}))


@asynccontextmanager
async def stand_in(*tools):
    server = StandIn(tools or [listed("t")])
    async with serve(server.handle) as http:
        server.url, server.stop = f"{http.url}/mcp", http.close
        yield server
