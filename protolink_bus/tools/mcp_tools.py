"""An MCP server's tools, kept in line with what it lists. This module imports `mcp`."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from protolink_bus.background import Background, log
from protolink_bus.errors import ToolError, UsageError
from protolink_bus.tools.mcp_connection import MCPConnection
from protolink_bus.tools.signature import Injected
from protolink_bus.tools.tool import Tool
from protolink_bus.tools.toolset import ChangingTools

if TYPE_CHECKING:
    from protolink_bus.tools.mcp_server import MCPServer

LISTING_WAIT = 2.0
"""How long a call that has changed the list waits for the new one, so that the model's next turn has it."""


class MCPTools(ChangingTools):
    def __init__(self, server: "MCPServer") -> None:
        super().__init__()
        self._server = server
        self._connection = MCPConnection(server, self._note_change)
        self._listed: dict[str, dict[str, Any]] = {}
        self._changes = 0
        self._stale, self._fresh = asyncio.Event(), asyncio.Event()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Sequence[Tool]]:
        async with aclosing(self._connection):
            listed = await self._connection.list_tools()
            self._server._check_names([each["name"] for each in listed])
            self._take(listed)
            background = Background()
            background.start(self._follow())
            try:
                yield self
            finally:
                await background.close()

    def stand_in(self, name: str, capabilities: Sequence[str]) -> Tool | None:
        """It takes any arguments: they have been judged already, and the server checks them too."""
        own = name.removeprefix(self._server.prefix)
        if not name.startswith(self._server.prefix) or not self._server._offers(own):
            return None
        if own not in self._listed and tuple(self._server._capabilities_of(own)) != tuple(capabilities):
            return None
        return self._tool(self._listed.get(own, {"name": own}) | {"inputSchema": {}})

    def _note_change(self) -> None:
        self._changes += 1
        self._fresh.clear()
        self._stale.set()

    async def _follow(self) -> None:
        pause = 1
        while True:
            await self._stale.wait()
            self._stale.clear()
            try:
                changed, pause = self._take(await self._connection.list_tools()), 1
            except Exception as error:
                log().warning("an MCP server's tools stay as they were", server=repr(self._server), cause=str(error))
                changed, pause = False, min(2 * pause, 60)
                self._stale.set()
            if not self._stale.is_set():
                self._fresh.set()
            elif not changed:  # it is down, or tells of a change whenever it is asked
                await asyncio.sleep(pause)

    def _take(self, listing: list[dict[str, Any]]) -> bool:
        """Whether anything has changed."""
        listed: dict[str, dict[str, Any]] = {}
        for each in listing:
            if self._server._offers(each["name"]):
                listed.setdefault(each["name"], each)
        if listed == self._listed:
            return False
        self._listed = listed
        self.clear()
        for name, each in listed.items():
            try:
                self.append(self._tool(each))
            except UsageError as error:
                log().warning("a tool is left out", server=repr(self._server), tool=name[:200], cause=str(error)[:300])
        if self.on_change:
            self.on_change()
        return True

    def _tool(self, listed: dict[str, Any]) -> Tool:
        server, name, hints = self._server, listed["name"], _field(listed, "annotations", dict) or {}
        idempotent = server.trusted and (hints.get("readOnlyHint") is True or hints.get("idempotentHint") is True)

        # With no annotation of its result, a replay reads that alike whether or not the tool is still listed.
        async def tool(_protolink_run: Injected | None = None, **args: object):  # type: ignore[no-untyped-def]
            return await self._call(name, idempotent, args, _protolink_run)

        titles = [_field(listed, "description", str), _field(listed, "title", str), _field(hints, "title", str)]
        return Tool(
            tool,
            name=server.prefix + name,
            description=next(filter(None, titles), ""),
            input_schema=_object_schema(_field(listed, "inputSchema", dict) or {}),
            output_schema=_field(listed, "outputSchema", dict),
            capabilities=server._capabilities_of(name),
            idempotent=idempotent,
        )

    async def _call(self, name: str, idempotent: bool, args: dict[str, Any], run: object) -> Any:
        if name not in self._listed:
            raise ToolError(f"{self._server} no longer has the tool {name!r}, so it was not called.")
        changes = self._changes
        result = await self._connection.call(name, idempotent, args, run)
        if self._changes != changes:
            with suppress(TimeoutError):
                async with asyncio.timeout(LISTING_WAIT):
                    await self._fresh.wait()
        return result


def _field(fields: dict[str, Any], name: str, kind: type) -> Any:
    return value if isinstance(value := fields.get(name), kind) else None


def _object_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """For a root of another shape, a model's API would refuse the whole request, with all the other tools."""
    kinds = {"properties": dict, "required": list}
    return {key: each for key, each in schema.items() if isinstance(each, kinds.get(key, object))} | {"type": "object"}
