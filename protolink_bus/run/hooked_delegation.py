"""A model delegates by calling the tool `agent_call`, so the tool hooks see that call and its result too."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec

from protolink_bus.data.content import Artifact, Part
from protolink_bus.data.results import Typed
from protolink_bus.data.task import Task, TaskState
from protolink_bus.data.values import to_json
from protolink_bus.data.wire import Outcome
from protolink_bus.engine.branches import OpenStep
from protolink_bus.errors import MiddlewareError
from protolink_bus.llm import AGENT_CALL
from protolink_bus.run import delegation, tool_hooks
from protolink_bus.run.hooking import Bind
from protolink_bus.run.task import RunningTask


class ModelsCall(NamedTuple):
    args: dict[str, Any]
    read: Callable[[dict[str, Any]], tuple[str, Task]]
    """From such arguments to the agent and its task."""
    answer: Callable[[list[Artifact]], Any]
    """From the child's artifacts to what the model is given."""


async def call_as_tool(task: RunningTask, bind: Bind, call: ModelsCall, remember: bool) -> Task:
    agent, asked = call.read(call.args)

    def hook(step: OpenStep) -> delegation.Rewriting:
        if screen := tool_hooks.screen(task, step, bind, AGENT_CALL):
            step.screen = partial(_screen_outcome, screen, call)
        return partial(rewriting, step, tool_hooks.Rewrite.of(task, step, bind, AGENT_CALL))

    async def rewriting(step: OpenStep, rewrite: tool_hooks.Rewrite | None) -> tuple[Task, Callable[[], None] | None]:
        args = await rewrite.apply(call.args) if rewrite else tool_hooks.as_rewritten(task, step, call.args)
        named, sent = call.read(args)
        if named != agent:
            raise MiddlewareError(f"before_tool cannot send {agent!r}'s task to another agent. It can refuse the call.")
        return sent, rewrite.record if rewrite else None

    is_hooked = task.agent._hooks or task.history.events  # a record may be from when the agent had other middleware
    return await delegation.call_agent(task, agent, asked, None, remember, hook if is_hooked else None)


async def _screen_outcome(screen: tool_hooks.Screen, call: ModelsCall, recorded: Any) -> Any:
    """Of what the child has made, this task keeps only what the hooks have passed."""
    outcome = msgspec.convert(recorded, Outcome)
    answer = await screen(call.answer(outcome.artifacts)) if outcome.state is TaskState.COMPLETED else None
    value = answer.result if type(answer) is Typed else answer
    artifacts = [] if value is None else [Artifact([Part.infer_output(value)])]
    kept = to_json(msgspec.structs.replace(outcome, artifacts=artifacts, messages=[], metadata={}), "The result")
    return Typed(kept, answer.form) if type(answer) is Typed else kept
