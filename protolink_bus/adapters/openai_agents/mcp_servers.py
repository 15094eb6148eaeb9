"""The tools of an agent's MCP servers. Each listing is recorded, and so is what a `tool_filter` has left of it."""

from copy import copy
from functools import partial
from typing import Any

from agents import Agent, RunContextWrapper, Tool, default_tool_error_function
from agents.mcp import MCPServer, MCPUtil
from mcp.types import Tool as Definition

from protolink_bus.adapters import Options
from protolink_bus.adapters.openai_agents import callbacks
from protolink_bus.errors import UsageError

Listings = list[list[dict[str, Any]]]


class RecordedListings:
    def __init__(self, agent: Agent[Any], options: Options) -> None:
        self._agent, self._options = agent, options
        self._listings: Listings | None = None
        self._tools: list[Tool] = []

    async def get_mcp_tools(self, context: RunContextWrapper[Any]) -> list[Tool]:
        if (listings := await callbacks.step("list MCP tools", context, self._list, context)) is not None:
            self._listings, self._tools = listings, await self._convert(listings, context)
        return list(self._tools)

    async def _list(self, context: RunContextWrapper[Any]) -> Listings | None:
        """None if nothing has changed: the SDK lists before every model call."""
        agent, listings = callbacks.original(self._agent), []
        for server in agent.mcp_servers:
            tools = await server.list_tools(context, agent)
            listings.append([each.model_dump(mode="json", by_alias=True, exclude_unset=True) for each in tools])
        return None if listings == self._listings else listings

    async def _convert(self, listings: Listings, context: RunContextWrapper[Any]) -> list[Tool]:
        agent = callbacks.original(self._agent)
        definitions = [[Definition.model_validate(each) for each in listing] for listing in listings]
        # The SDK names the tools from stand-ins. They are then bound to the real servers, which approval policies know.
        naming = copy(self._agent)
        naming.mcp_servers = list(map(_stand_in, agent.mcp_servers, definitions))
        names = [each.name for each in await Agent.get_mcp_tools(naming, context)]
        served = [(server, each) for server, own in zip(agent.mcp_servers, definitions, strict=True) for each in own]
        is_strict = agent.mcp_config.get("convert_schemas_to_strict", False)
        on_failure = agent.mcp_config.get("failure_error_function", default_tool_error_function)
        tools: list[Tool] = []
        for name, (server, definition) in zip(names, served, strict=True):
            if getattr(server, "max_retry_attempts", 0) and name not in self._options.idempotent:
                raise UsageError(f"The server of {name!r} has max_retry_attempts, and the tool is not idempotent.")
            tools.append(MCPUtil.to_function_tool(definition, server, is_strict, agent, on_failure, name))
        return tools


def _stand_in(server: MCPServer, definitions: list[Definition]) -> MCPServer:
    made = copy(server)
    vars(made)["list_tools"] = partial(_listed, definitions)
    return made


async def _listed(definitions: list[Definition], *_: Any) -> list[Definition]:
    return definitions
