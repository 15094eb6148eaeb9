"""What can be known of an agent before it runs: whom it hands off to, its tools, and what must be refused."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import agents
from agents import Agent, FunctionTool, Handoff, HostedMCPTool, ShellTool, Tool
from agents.sandbox import SandboxAgent

from protolink_bus.adapters import Options
from protolink_bus.errors import UsageError

_RUN_BY_THE_PROVIDER = (
    agents.CodeInterpreterTool,
    agents.FileSearchTool,
    agents.ImageGenerationTool,
    agents.ProgrammaticToolCallingTool,
    agents.ToolSearchTool,
    agents.WebSearchTool,
)


def target_of(handoff: Agent[Any] | Handoff[Any, Any]) -> Agent[Any] | None:
    """None for a `Handoff` that was made by hand. In public the SDK tells only the target's name."""
    if isinstance(handoff, Agent):
        return handoff
    reference = getattr(handoff, "_agent_ref", None)
    return reference() if reference else None


def find(first: Agent[Any], name: str | None) -> Agent[Any] | None:
    """The only agent of this name that hand-offs lead to."""
    named = [each for each in _reached(first, with_helpers=False) if each.name == name]
    return named[0] if len(named) == 1 else None


def check(first: Agent[Any], options: Options) -> None:
    everyone = _reached(first, with_helpers=True)
    tools = [tool for agent in everyone for tool in agent.tools]
    for agent in everyone:
        check_agent(agent)
    for tool in tools:
        check_tool(tool, options)
    if not any(agent.mcp_servers or not all(map(target_of, agent.handoffs)) for agent in everyone):
        options.check_names({_name_of(tool) for tool in tools if isinstance(tool, FunctionTool | HostedMCPTool)})


def check_agent(agent: Agent[Any]) -> None:
    if isinstance(agent, SandboxAgent):
        raise UsageError(f"{agent.name!r} is a SandboxAgent, whose workspace would not outlive its worker.")
    if agent.mcp_servers and type(agent).get_mcp_tools is not Agent.get_mcp_tools:
        raise UsageError(f"{agent.name!r} has a get_mcp_tools of its own, which cannot be recorded. Use a tool_filter.")


def check_tool(tool: Tool, options: Options) -> None:
    if isinstance(tool, HostedMCPTool):
        if (label := _name_of(tool)) not in options.idempotent:
            raise UsageError(
                f"The hosted MCP server {label!r} acts inside a model call, which is repeated after a crash."
                f" If that is safe, say idempotent=[{label!r}]. If not, connect to it through mcp_servers."
            )
    elif not isinstance(tool, (FunctionTool, *_RUN_BY_THE_PROVIDER)) and not (
        isinstance(tool, ShellTool) and tool.executor is None
    ):
        raise UsageError(f"A {type(tool).__name__} would act again on each resume. Make it a function tool.")


def _name_of(tool: FunctionTool | HostedMCPTool) -> str:
    return tool.qualified_name if isinstance(tool, FunctionTool) else tool.tool_config["server_label"]


def _reached(first: Agent[Any], with_helpers: bool) -> list[Agent[Any]]:
    found = [first]
    for agent in found:
        for other in (*map(target_of, agent.handoffs), *(_helpers(agent) if with_helpers else ())):
            if isinstance(other, Agent) and not any(other is each for each in found):
                found.append(other)
    return found


def _helpers(agent: Agent[Any]) -> Iterator[object]:
    """All that its tools and guardrails refer to, among it the agents that they run."""
    functions: list[Any] = [agent.instructions]
    functions += [each.guardrail_function for each in agent.input_guardrails]
    functions += [each.guardrail_function for each in agent.output_guardrails]
    for tool in agent.tools:
        yield getattr(tool, "_agent_instance", None)  # of `as_tool`
        functions.append(getattr(tool, "__wrapped__", None))
    for function in filter(inspect.isroutine, functions):
        with suppress(TypeError, ValueError):  # a built-in, or a variable that has no value yet
            names = inspect.getclosurevars(inspect.unwrap(function))
            yield from (*names.nonlocals.values(), *names.globals.values())
