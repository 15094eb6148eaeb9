"""What an agent can call: functions, MCP servers and the built-in tools."""
