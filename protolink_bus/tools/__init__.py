"""What an agent can call: functions, MCP servers and the built-in tools."""

from protolink_bus.tools.tool import Tool, ToolSource
from protolink_bus.tools.workspace import Workspace

__all__ = ["Tool", "ToolSource", "Workspace"]
