"""A retry does not run the steps that it reuses. What they did to their task, it takes from the earlier journals."""

import re
from collections import defaultdict

import msgspec

from protolink_bus.data.events import RunEvent
from protolink_bus.engine.branches import OpenStep
from protolink_bus.mesh.cursors import parse_cursor
from protolink_bus.mesh.history import History
from protolink_bus.run.retry import EarlierTask
from protolink_bus.run.state import State, Write
from protolink_bus.run.task import RunningTask

_write = re.compile(r"state\.(\w+)\.(set|update|delete) (.*)", re.DOTALL).fullmatch


async def carry_over(task: RunningTask, step: OpenStep) -> None:
    assert task.earlier
    source = task.earlier.sources[step.key]
    await _take_over(task, source, _traces(task.earlier, source).get(step.prefix, []))


async def carry_over_rounds(task: RunningTask) -> None:
    """All that came before the round in which the retry begins."""
    assert task.earlier
    for source, marker in task.earlier.rounds:
        traces = _traces(task.earlier, source).get("", [])
        await _take_over(task, source, [each for each in traces if each.sequence < marker.sequence])


async def _take_over(task: RunningTask, source: History, traces: list[RunEvent]) -> None:
    state = State(task, lambda function: function())
    for event in traces:
        if event.type == "task.artifact":
            if event.step not in task.history.steps:
                task.journal.emit(event.type, event.payload, event.step)
        else:
            for write in await _writes(task, source, event):
                await state.take_over(write)


def _traces(earlier: EarlierTask, history: History) -> dict[str, list[RunEvent]]:
    """Artifacts, writes and the starts of children, under their own keys and those of all steps around them."""
    if history.task_id not in earlier.traces:
        traces = earlier.traces[history.task_id] = defaultdict(list)
        for event in history.events:
            if _is_trace(history, event):
                parts = (event.step or "").split("/")
                for depth in range(len(parts) + 1):
                    traces["/".join(parts[:depth])].append(event)
    return earlier.traces[history.task_id]


def _is_trace(history: History, event: RunEvent) -> bool:
    if event.type == "task.artifact":
        return history.steps.get(event.step or "") is event
    if event.type == "step.completed":
        return _write(event.payload["name"]) is not None
    return "child_id" in event.payload or "child_id" in event.payload.get("start", ())


async def _writes(task: RunningTask, history: History, event: RunEvent) -> list[Write]:
    """That of a step, or else those of a child and all beneath it to the tree's state."""
    assert task.earlier
    if event.type != "step.completed":
        start = event.payload.get("start", event.payload)
        child = await task.mesh.journals.load(start["child_id"], start["name"])
        below = _traces(task.earlier, child).get("", []) if child else []
        found = [await _writes(task, child, each) for each in below if child and each.type != "task.artifact"]
        return [write for writes in found for write in writes if write.store == "flow"]
    match = _write(event.payload["name"])
    assert match
    store, verb, key = match.groups()
    order = "{:020}.{:010}".format(*parse_cursor(event.cursor))
    if verb == "delete":
        return [Write(store, key, msgspec.UNSET, order)]
    proposals = (each for each in reversed(history.events[: event.sequence]) if _is_proposal(each, event))
    return [Write(store, key, each.payload["result"], order) for each in [next(proposals, None)] if each]


def _is_proposal(event: RunEvent, write: RunEvent) -> bool:
    return event.type == "step.recorded" and (event.step or "").rpartition("/")[0] == write.step
