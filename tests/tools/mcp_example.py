"""A real MCP server: on stdio, or given a listening socket's descriptor, on HTTP. It lists two tools a page."""

import asyncio
import os
import sys
from pathlib import Path

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from starlette.responses import Response


class Paged(MCPServer):
    async def _handle_list_tools(self, context, params):
        result = await super()._handle_list_tools(context, params)
        start = int(params.cursor) if params and params.cursor else 0
        more = start + 2 < len(result.tools)
        result.tools, result.next_cursor = result.tools[start : start + 2], str(start + 2) if more else None
        return result


server = Paged("example", log_level="CRITICAL")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool(structured_output=False)
def whoami() -> str:
    return f"{os.getpid()} {os.environ.get('GIVEN')} {os.environ.get('KEPT_BACK')}"


@server.tool()
def refuse() -> str:
    raise ToolError("out of stock")


@server.tool()
def draw() -> Image:
    return Image(data=b"png", format="png")


@server.tool(annotations=ToolAnnotations(idempotent_hint=True), structured_output=False)
async def hang_once(log: str) -> str:
    with open(log, "a") as file:
        print(os.getpid(), file=file)
    if len(Path(log).read_text().split()) == 1:
        await asyncio.Event().wait()
    return "done"


if os.environ.get("GROWS"):

    @server.tool(structured_output=False)
    async def grow(context: Context) -> str:
        server.add_tool(lambda: "new", name="grown", structured_output=False)
        await context.notify_tools_changed()
        return "grew"


if len(sys.argv) == 1:
    server.run()
else:
    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        allowed = scope["type"] != "http" or (b"authorization", b"Bearer key") in scope["headers"]
        await (app if allowed else Response(status_code=401))(scope, receive, send)

    uvicorn.run(guarded, fd=int(sys.argv[1]), log_level="critical")
