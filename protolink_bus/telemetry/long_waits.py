"""A back end keeps a span for only so long while it waits for the span's parent, which is sent when its task ends."""

from collections.abc import AsyncIterator
from datetime import timedelta

from protolink_bus.data.ids import child_id
from protolink_bus.mesh.history import History
from protolink_bus.mesh.journals import Journals

LONG_WAIT = timedelta(hours=1)
"""LangSmith waits for 12 hours, and delegation goes 10 deep by default."""


async def ended_long_before(task: History, journals: Journals) -> list[History]:
    """The children that ended long before the task, with all beneath them. Parents come before their children."""
    if task.updated_at - task.started_at <= LONG_WAIT:
        return []
    found = [each async for each in _children(task, journals) if task.updated_at - each.updated_at > LONG_WAIT]
    for parent in found:
        found += [each async for each in _children(parent, journals)]
    return [each for each in found if each.state.ended]


async def _children(task: History, journals: Journals) -> AsyncIterator[History]:
    requested = (each for each in task.events if each.type == "action.requested")
    calls = {each.step or "": each.payload["name"] for each in requested if each.payload["kind"] == "agent.call"}
    for step, agent in calls.items():
        if (child := await journals.load(child_id(task.task_id, step), agent)) and child.events:
            yield child
