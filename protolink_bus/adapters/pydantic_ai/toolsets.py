"""A run's tree of toolsets, rebuilt so that each call of a tool is a step. The user's own objects stay as they are."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic_ai import RunContext, ToolsetTool
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ApprovalRequired
from pydantic_ai.toolsets import (
    AbstractToolset,
    ApprovalRequiredToolset,
    CombinedToolset,
    DynamicToolset,
    ExternalToolset,
    FilteredToolset,
    FunctionToolset,
    PrefixedToolset,
    PreparedToolset,
    RenamedToolset,
    WrapperToolset,
)

from protolink_bus.adapters.delegates import is_agent_tool
from protolink_bus.adapters.options import Args
from protolink_bus.adapters.pydantic_ai import callbacks, mcp
from protolink_bus.adapters.pydantic_ai.state import state
from protolink_bus.adapters.pydantic_ai.tools import Relayed, relay
from protolink_bus.run.run import current_run

Toolset = AbstractToolset[Any]
Rename = Callable[[str], str]
"""From a tool's name in its own toolset to the name that the model knows."""


@dataclass
class _Steps(WrapperToolset[Any]):
    durable: Toolset
    rename: Rename

    @property
    def id(self) -> str | None:
        return self.wrapped.id

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = dict(await self.wrapped.get_tools(ctx))
        for name, tool in tools.items():
            if tool.args_validator_func:
                recorded = partial(callbacks.validate_arguments, self.rename(name), tool.args_validator_func)
                tools[name] = replace(tool, args_validator_func=recorded)
        return tools

    async def call_tool(self, name: str, tool_args: Args, ctx: RunContext[Any], tool: ToolsetTool[Any]) -> Any:
        known_as = self.rename(name)
        own = self.wrapped.tools.get(name) if isinstance(self.wrapped, FunctionToolset) else None
        relayed = Relayed(
            toolset=self.wrapped,
            tool_def=tool.tool_def,
            max_retries=tool.max_retries,
            args_validator=tool.args_validator,
            tool=tool,
            known_as=known_as,
            is_idempotent=known_as in state.get().options.idempotent or is_agent_tool(own and own.function),
        )
        return await relay(self.durable, name, tool_args, ctx, relayed)


@dataclass
class _Approvals(ApprovalRequiredToolset[Any]):
    async def call_tool(self, name: str, tool_args: Args, ctx: RunContext[Any], tool: ToolsetTool[Any]) -> Any:
        async def decide() -> bool:
            return bool(self.approval_required_func(ctx, tool.tool_def, tool_args))

        if not ctx.tool_call_approved and await current_run().record(f"needs approval {name}", decide):
            raise ApprovalRequired
        return await self.wrapped.call_tool(name, tool_args, ctx, tool)


def rebuilt(toolset: Toolset, durable: Toolset | None, rename: Rename = str) -> Toolset:
    """With no `durable`, its calls are inside a step already."""
    if isinstance(toolset, CombinedToolset):
        return replace(toolset, toolsets=[rebuilt(each, durable, rename) for each in toolset.toolsets])
    if isinstance(toolset, DynamicToolset):
        dynamic = copy.copy(toolset)
        dynamic.toolset_func = _rebuilding(toolset.toolset_func, partial(rebuilt, durable=durable, rename=rename))
        return dynamic
    if isinstance(toolset, WrapperToolset):
        if not _may_have_own_tools(toolset):
            return _around(toolset, rebuilt(toolset.wrapped, durable, _renaming(toolset, rename)))
        toolset = _around(toolset, rebuilt(toolset.wrapped, None))
    elif isinstance(toolset, FunctionToolset):
        toolset = _with_recorded_prepare(toolset)
    elif mcp.is_server(toolset):
        toolset = mcp.Server(toolset)
    return toolset if durable is None else _Steps(toolset, durable, rename)


def _is_the_users(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] != "pydantic_ai"


def _may_have_own_tools(toolset: WrapperToolset[Any]) -> bool:
    return _is_the_users(type(toolset).get_tools) and _is_the_users(type(toolset).call_tool)


def may_add_tools(capability: AbstractCapability[Any]) -> bool:
    return _is_the_users(type(capability).get_wrapper_toolset)


def _renaming(toolset: WrapperToolset[Any], rename: Rename) -> Rename:
    if isinstance(toolset, PrefixedToolset):
        return lambda name: rename(f"{toolset.prefix}_{name}")
    if isinstance(toolset, RenamedToolset):
        names = {old: new for new, old in toolset.name_map.items()}
        return lambda name: rename(names.get(name, name))
    return rename


def _around(wrapper: WrapperToolset[Any], wrapped: Toolset) -> Toolset:
    if type(wrapper) is FilteredToolset:
        return PreparedToolset(wrapped, partial(callbacks.filter_tools, wrapper.filter_func))
    if type(wrapper) is ApprovalRequiredToolset:
        return _Approvals(wrapped, wrapper.approval_required_func)
    if type(wrapper) is PreparedToolset and _is_the_users(wrapper.prepare_func):
        return PreparedToolset(wrapped, partial(callbacks.prepare_tools, wrapper.prepare_func))
    wrapper = copy.copy(wrapper)
    wrapper.wrapped = wrapped
    return wrapper


def _with_recorded_prepare(toolset: FunctionToolset[Any]) -> Toolset:
    if not any(tool.prepare for tool in toolset.tools.values()):
        return toolset
    toolset = copy.copy(toolset)
    toolset.tools = {name: copy.copy(tool) for name, tool in toolset.tools.items()}
    for tool in toolset.tools.values():
        if tool.prepare:
            tool.prepare = partial(callbacks.prepare_tool, tool.prepare)
    return toolset


def _rebuilding(factory: Callable[..., Any], rebuild: Callable[[Toolset], Toolset]) -> Callable[..., Any]:
    last: Toolset | None = None
    last_rebuilt: Toolset | None = None

    async def make(ctx: RunContext[Any]) -> Toolset | None:
        nonlocal last, last_rebuilt
        made = await callbacks.resolved(factory(ctx))
        if made is not last:  # the framework keeps a toolset open for as long as it gets the same one
            last, last_rebuilt = made, None if made is None else rebuild(made)
        return last_rebuilt

    return make


def tool_names(toolset: Toolset, rename: Rename = str) -> Iterator[str | None]:
    """As the model knows them. None stands for those that only a run can tell."""
    if isinstance(toolset, CombinedToolset):
        for each in toolset.toolsets:
            yield from tool_names(each, rename)
    elif isinstance(toolset, WrapperToolset):
        yield from tool_names(toolset.wrapped, _renaming(toolset, rename))
        if _may_have_own_tools(toolset):
            yield None
    elif isinstance(toolset, FunctionToolset):
        yield from map(rename, toolset.tools)
    elif isinstance(toolset, ExternalToolset):
        yield from (rename(each.name) for each in toolset.tool_defs)
    else:
        yield None
