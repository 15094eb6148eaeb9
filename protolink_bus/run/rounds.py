"""`continue_as_new`: the task's code starts again on new input, and later replays start there."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from protolink_bus.data.task import Task
from protolink_bus.data.values import to_json
from protolink_bus.data.wire import Cancel
from protolink_bus.engine.branches import OpenStep
from protolink_bus.errors import UsageError
from protolink_bus.mesh.history import History
from protolink_bus.run import orphans, outcomes, repeats, reuse
from protolink_bus.run.task import RunningTask, refuse_in_cleanup


async def continue_as_new(task: RunningTask, given: Task) -> None:
    steps = task.steps
    if given.context not in (None, task.context):
        raise UsageError("A task keeps its context when it continues. Give continue_as_new a task without one.")
    fields = {name: getattr(given, name) for name in ("messages", "artifacts", "metadata", "flow_state")}
    input = to_json(Task(id=task.history.task_id, **fields), "The task")

    async def prepare(step: OpenStep) -> dict[str, Any]:
        refuse_in_cleanup(step, "continue as new")
        await repeats.wait_for_quiet(step)
        await repeats.wait_until(lambda: not steps.cancelled() - {step})
        # A cancelled step has its record by now, though its branch may not have woken yet.
        if other := next((each for each in steps.open() if each is not step and not each.cancel), None):
            raise UsageError(f"continue_as_new is refused while the step {other.name!r} is open. Await or cancel it.")
        history, cut_short = task.history, outcomes.possible_effects(task)
        unsettled = history.unsettled | {each.name for each in cut_short[len(history.carried_effects) :]}
        for start in list(history.started.values()):
            if "child_id" in start:  # no later round will know of it
                await task.mesh.cancels.send(start["name"], Cancel(start["child_id"], orphans.REASON))
                if await orphans.has_begun_effects(task.mesh, start["child_id"], start["name"]):
                    unsettled |= {start["name"]}
        marker = {"round": history.round + 1, "task": input}
        if cut_short:
            marker["may_have_happened"] = to_json(cut_short, "The effects")
        if unsettled:
            marker["unsettled"] = sorted(unsettled)
        return marker

    await _continue(task, prepare)


async def join(task: RunningTask) -> None:
    """A retry goes straight to the round in which the earlier task went wrong."""

    async def prepare(step: OpenStep) -> dict[str, Any]:
        assert task.earlier
        await reuse.carry_over_rounds(task)
        return dict(task.earlier.rounds[-1][1].payload)

    await _continue(task, prepare)


def needs_earlier_task(history: History) -> bool:
    """A retry that has come further than all attempts before it has nothing more to learn from them."""
    return not history.round or bool(history.events[0].payload.get("retries"))


async def _continue(task: RunningTask, prepare: Callable[[OpenStep], Awaitable[dict[str, Any]]]) -> None:
    """It is a step, so that it waits for the end of a replay, and a refusal is replayed too."""

    async def work(step: OpenStep) -> None:
        marker = await prepare(step)
        marker["retries"] = task.earlier is not None and marker["round"] <= task.earlier.last_round
        task.steps.at_work(step)
        task.execution.continue_with(marker)
        await asyncio.Future()  # the code is stopped here

    step = task.steps.ask("continue_as_new", "continue_as_new")
    step.is_reusable = False
    await task.steps.run(step, work, "step.completed")
