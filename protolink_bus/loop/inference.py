"""Ask the model, do what it asks for, and ask again until it answers."""

import asyncio
from typing import Any

from protolink_bus.data.task import Task
from protolink_bus.data.values import as_text
from protolink_bus.errors import BudgetExceededError, InvalidArgumentsError, ModelError, ProtolinkError
from protolink_bus.llm import AGENT_CALL, LLM, ChatMessage, Request, ToolCall
from protolink_bus.loop.model_call import call_model
from protolink_bus.loop.prompt import prepare, tool_specs
from protolink_bus.runtime.calls import call_tool
from protolink_bus.runtime.execution import Execution
from protolink_bus.runtime.steps import labelled


async def infer(execution: Execution, llm: LLM, task: Task, output: Any, instruction: str | None) -> Any:
    host, steps = execution.host, execution.steps
    key = steps.key("infer", task.essence()[0])
    guidance = "\n\n".join(filter(None, [instruction, as_text(task.flow_state.get("prompt") or "")]))
    with labelled(key):
        prepared = await steps.run(key, "infer", lambda _: prepare(host, guidance), "context.prepared")
        messages = [ChatMessage("system", prepared["system"]), ChatMessage("user", task.prompt)]
        tools, failures = tool_specs(host, prepared["delegates"]), 0
        for _ in range(host.agent.max_iterations):
            reply = await call_model(execution, llm, Request(messages, tools, None, next(execution.model_calls)))
            messages.append(reply.message)
            if reply.problem:
                if (failures := failures + 1) > llm.max_parse_failures:
                    raise ModelError(f"The model gave {failures} unusable replies in a row. The last: {reply.problem}")
                messages.append(ChatMessage("user", reply.problem))
            elif calls := reply.message.tool_calls:
                failures = 0
                if len(calls) == 1:
                    messages.append(await _act(execution, calls[0]))
                else:
                    messages += await asyncio.gather(*(_act(execution, call) for call in calls))
            else:
                return reply.message.content
    raise BudgetExceededError(f"The model gave no answer in {host.agent.max_iterations} calls (max_iterations).")


async def _act(execution: Execution, call: ToolCall) -> ChatMessage:
    """Run one call. What goes wrong goes back to the model, unless the budget is spent."""
    try:
        if call.name == AGENT_CALL:
            result = (await execution.run.call(*_delegation(execution, call.args))).result
        else:
            result = await call_tool(execution, call.name, call.args)
    except BudgetExceededError:
        raise
    except Exception as error:
        text = str(error) if isinstance(error, ProtolinkError) else f"{type(error).__name__}: {error}"
        return ChatMessage("tool", text, call_id=call.id, name=call.name, is_error=True)
    return ChatMessage("tool", as_text(result), call_id=call.id, name=call.name)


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
