"""An MCP server on stdio, which notes each payment in the file that it is given."""

import asyncio
import sys

from mcp.server import MCPServer

server = MCPServer("till", log_level="CRITICAL")


@server.tool(structured_output=False)
async def charge(amount: int, hangs: bool = False) -> str:
    with open(sys.argv[1], "a") as file:
        file.write(f'{{"name": "charge {amount}"}}\n')
    if hangs:
        await asyncio.Event().wait()
    return f"Charged {amount}."


if __name__ == "__main__":
    server.run()
