"""An MCP server, which is spoken to only inside steps."""

import asyncio
import sys
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from pydantic_ai import RunContext, ToolsetTool
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.exceptions import ModelRetry
from pydantic_ai.messages import InstructionPart
from pydantic_ai.toolsets import WrapperToolset

from protolink_bus.adapters.options import Args
from protolink_bus.adapters.pydantic_ai.callbacks import Definitions, record_definitions
from protolink_bus.run.run import current_run

_NO_ANSWER = (-32000, -32001)
"""The codes that MCP clients give a closed connection and a timeout."""


def is_server(toolset: object) -> bool:
    """The framework's module is there only with its extra."""
    module = sys.modules.get("pydantic_ai.mcp")
    return module is not None and isinstance(toolset, module.MCPToolset)


def has_no_answer(error: BaseException | None) -> bool:
    """Whether the call was lost on the way, so that the server may have run it."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(has_no_answer, error.exceptions))
    if isinstance(error, ModelRetry):
        return has_no_answer(error.__cause__)
    is_of_mcp = type(error).__module__.partition(".")[0] == "mcp"
    return is_of_mcp and getattr(getattr(error, "error", None), "code", None) in _NO_ANSWER


@dataclass
class Server(WrapperToolset[Any]):
    """The first step that needs the session opens it. Opened outside one, it would be this task's own: the task could
    not park, and its end would close the session under the other tasks that share it."""

    _session: AsyncExitStack | None = field(default=None, init=False)
    _opening: asyncio.Lock = field(default_factory=asyncio.Lock, init=False)
    _listed: Definitions | None = field(default=None, init=False)

    @property
    def id(self) -> str | None:
        return self.wrapped.id

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *args: Any) -> None:
        session, self._session = self._session, None
        if session:
            await session.aclose()

    async def _open(self) -> None:
        async with self._opening:
            if self._session is None:
                session = AsyncExitStack()
                await session.enter_async_context(self.wrapped)
                self._session = session

    async def _list(self, ctx: RunContext[Any]) -> Definitions:
        await self._open()
        return [tool.tool_def for tool in (await self.wrapped.get_tools(ctx)).values()]

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        if self._listed is None or not getattr(self.wrapped, "cache_tools", False):
            self._listed = await record_definitions("list tools", [], partial(self._list, ctx))
        return {each.name: await self.wrapped.get_tool_for_tool_def(each, ctx) for each in self._listed}

    async def get_instructions(self, ctx: RunContext[Any]) -> InstructionPart | None:
        async def work() -> Any:
            await self._open()
            return JSON_CODEC.dump(InstructionPart | None, await self.wrapped.get_instructions(ctx))

        if not getattr(self.wrapped, "include_instructions", False):
            return None
        recorded = await current_run().record("server instructions", work)
        part: InstructionPart | None = JSON_CODEC.load(InstructionPart | None, recorded)
        return part

    async def call_tool(self, name: str, tool_args: Args, ctx: RunContext[Any], tool: ToolsetTool[Any]) -> Any:
        await self._open()
        return await self.wrapped.call_tool(name, tool_args, ctx, tool)
