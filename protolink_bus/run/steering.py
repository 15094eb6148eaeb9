"""A running turn takes the steering messages that are queued behind it."""

from typing import Any

import msgspec

from protolink_bus.data.context import RunContext
from protolink_bus.data.task import Task
from protolink_bus.data.values import to_json
from protolink_bus.errors import NotFoundError
from protolink_bus.mesh import status
from protolink_bus.mesh.history import STEERED, History
from protolink_bus.mesh.turns import TURN
from protolink_bus.run.task import RunningTask


async def take(task: RunningTask, call: int) -> list[Task]:
    """Before that model call. Only what is taken is recorded, so a conversation that nobody steers stores nothing."""
    taken: list[Task] = []
    while task.steered_up_to:
        key = f"steered-{call}-{len(taken)}"
        if key not in task.history.steps:
            if not (payload := await _find(task, key)):
                break
            task.steps.check_open()
            task.journal.emit(STEERED, payload, key)
        payload = task.history.steps[key].payload
        taken.append(msgspec.convert(payload["task"], Task))
        task.steered_up_to = payload["message"]
    return taken


async def _find(task: RunningTask, key: str) -> dict[str, Any] | None:
    if task.earlier:  # the replies that a retry reuses have seen the earlier task's messages, and no others
        reused = task.earlier.result(key)
        return reused and reused[1]
    if task.steps.has_more_recorded() or task.journal.dry_run:
        return None
    mesh, context, history = task.mesh, task.context, task.history
    if not (turn := await mesh.turns.after(context.agent_chain[0], task.session, task.steered_up_to)):
        return None
    try:
        submission = status.submission_of(await status.locate(mesh, turn.task_id))
    except NotFoundError:
        return None
    if submission.if_busy != "steer" or not _is_alike(submission.task, history.submission.task):
        return None
    # A steering task stores that it answers by itself, and then reads the claims. So one of us sees the other.
    await mesh.steering.claim(turn.task_id, history.task_id, history.agent)
    if _answers_by_itself(await mesh.journals.load(turn.task_id, context.agent_chain[0])):
        return None
    message = Task(id=turn.task_id, messages=submission.task.messages)
    return {"task_id": turn.task_id, "message": turn.seq, "task": to_json(message, "The task"), "instant": True}


def _is_alike(message: Task, own: Task) -> bool:
    """Whether its sender could have got from a turn of its own all that this one can do, and an answer of that form."""
    theirs, ours = message.context or RunContext(), own.context or RunContext()
    has_same_limits = (theirs.permissions, theirs.budget) == (ours.permissions, ours.budget)
    return has_same_limits and is_prompt(message) and not message.artifacts and _schemas(message) == _schemas(own)


def is_prompt(task: Task) -> bool:
    return bool(task.messages) and all(part.type != "tool_call" for part in task.messages[-1].parts)


def _schemas(task: Task) -> list[Any]:
    parts = (part for message in task.messages[-1:] for part in message.parts)
    return [part.metadata["output_schema"] for part in parts if "output_schema" in part.metadata][-1:]


def _answers_by_itself(history: History | None) -> bool:
    return bool(history and TURN in history.steps and history.steps[TURN].payload.get("result"))
