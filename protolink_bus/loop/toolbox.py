"""What a model can call: its agent's tools, other agents, and whoever gave it the task."""

from typing import Any

from protolink_bus.data.task import Task
from protolink_bus.data.values import to_json
from protolink_bus.errors import BudgetExceededError, InvalidArgumentsError, ProtolinkError
from protolink_bus.llm import AGENT_CALL, ChatMessage, ToolCall, ToolSpec
from protolink_bus.loop.results import result_message
from protolink_bus.loop.roster import DELEGATION, SEARCH, roster_of
from protolink_bus.loop.sizes import shorten
from protolink_bus.runtime.calls import call_tool
from protolink_bus.runtime.execution import Execution
from protolink_bus.runtime.host import Host
from protolink_bus.runtime.run import Run
from protolink_bus.runtime.steps import Step
from protolink_bus.tools.tool import Tool

RESERVED = frozenset({AGENT_CALL, SEARCH.name})


async def ask_user(question: str, run: Run) -> Any:
    """Ask the person who gave you this task for something that only they can tell you, and wait for the reply."""
    return await run.ask(question)


def asking_tool() -> Tool:
    return Tool(ask_user, idempotent=True, capabilities=["user.ask"])


def tool_specs(host: Host, delegates: bool, search: bool) -> tuple[ToolSpec, ...]:
    """The same tuple each time, so that what models derive from it is cached."""
    if "tools" not in host.cache:
        own = tuple(ToolSpec(name, tool.description, tool.input_schema) for name, tool in host.tools.items())
        host.cache["tools"] = (own, (*own, DELEGATION), (*own, DELEGATION, SEARCH))
    specs: tuple[ToolSpec, ...] = host.cache["tools"][delegates + search]
    return specs


async def act(execution: Execution, call: ToolCall, max_chars: int) -> ChatMessage:
    """Run one call. What goes wrong goes back to the model, unless the budget is spent."""
    try:
        if call.name not in RESERVED:
            result = await call_tool(execution, call.name, call.args)
        elif call.name == AGENT_CALL:
            result = _answer(await execution.run.call(*_delegation(execution, call.args)))
        else:
            result = await _search(execution, call.args.get("query"))
    except BudgetExceededError:
        raise
    except Exception as error:
        text = str(error) if isinstance(error, ProtolinkError) else f"{type(error).__name__}: {error}"
        return ChatMessage("tool", shorten(text, max_chars), call_id=call.id, name=call.name, is_error=True)
    return result_message(call, result, max_chars)


def _answer(child: Task) -> Any:
    """The result with all its parts, such as a text and a picture."""
    parts = next((each.parts for each in reversed(child.artifacts) if each.kind == "result" and each.parts), [])
    values = [to_json(part, "The result") if part.type == "file" else part.content for part in parts]
    return values[0] if len(values) == 1 else values or None


async def _search(execution: Execution, query: Any) -> Any:
    if not isinstance(query, str):
        raise InvalidArgumentsError(f"{SEARCH.name} needs a `query`: a few key words.")

    async def work(step: Step) -> str:
        return (await roster_of(execution.host)).search(query)

    return await execution.steps.run(execution.steps.key(SEARCH.name, query), SEARCH.name, work, "step.completed")


def _delegation(execution: Execution, args: dict[str, Any]) -> tuple[str, Task]:
    agent, prompt, tool = args.get("agent"), args.get("prompt"), args.get("tool")
    action = args.get("action") or ("tool_call" if tool else "infer")
    if agent == execution.host.agent.name:
        raise InvalidArgumentsError("You cannot call yourself. Use your own tools, or answer.")
    if isinstance(agent, str) and action == "infer" and isinstance(prompt, str) and prompt:
        return agent, Task.create_infer(prompt)
    if (
        isinstance(agent, str)
        and action == "tool_call"
        and isinstance(tool, str)
        and isinstance(args.get("args") or {}, dict)
    ):
        return agent, Task.create_tool_call(tool, args.get("args") or {})
    raise InvalidArgumentsError(
        f"{AGENT_CALL} needs `agent`, and either action 'infer' with `prompt`, or 'tool_call' with `tool` and `args`."
    )
