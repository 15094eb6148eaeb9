"""What an agent can call: functions, MCP servers and the built-in tools."""

from protolink_bus.tools.arithmetic import calculator
from protolink_bus.tools.clock import current_datetime
from protolink_bus.tools.mcp_server import MCPServer
from protolink_bus.tools.tool import Tool, ToolSource
from protolink_bus.tools.web import create_fetch_url, create_web_search, fetch_url, web_search
from protolink_bus.tools.workspace import Workspace

__all__ = [
    "MCPServer",
    "Tool",
    "ToolSource",
    "Workspace",
    "calculator",
    "create_fetch_url",
    "create_web_search",
    "current_datetime",
    "fetch_url",
    "web_search",
]
