"""Code that gives an effect up often asks for it again. The new step then stands in for the old one."""

import asyncio
from collections.abc import Callable, Iterator

from protolink_bus.engine.branches import OpenStep
from protolink_bus.engine.script import split
from protolink_bus.mesh.history import RESULTS, SUCCESSES, History
from protolink_bus.run import likeness
from protolink_bus.run.task import RunningTask

_TURNS = 100
"""Of the event loop, for a cancel to find its way down through task groups."""


async def wait_for_cancels(task: RunningTask, step: OpenStep) -> None:
    """Code need not wait for a step that it has cancelled. An equal step must, to know that it was given up."""
    base, number = split(step.key)
    if number == 1 or step.resumed or len(task.steps.in_flight) == 1:
        return
    await wait_for_quiet(step)
    await wait_until(lambda: all(each is step or split(each.key)[0] != base for each in task.steps.cancelled()))


async def wait_for_quiet(step: OpenStep) -> None:
    """Let the other branches do what they are about to do."""
    for _ in range(_TURNS):
        if not (step.branch and step.branch.scope.ready):
            break
        await asyncio.sleep(0)


async def wait_until(is_done: Callable[[], bool]) -> None:
    pause = 0.0
    while not is_done():
        await asyncio.sleep(pause)
        pause = min(2 * pause + 0.001, 0.1)


def note_call(task: RunningTask, step: OpenStep, *call: object) -> None:
    """Each prompt has keys of its own, so they cannot tell that a model repeats what it asked for under another."""
    if prompt := task.prompts.get(step.label):
        task.asked_by_model.setdefault(step.key, (prompt, []))[1].append((step.parent, prompt.step.label, call))


def may_repeat(task: RunningTask) -> bool:
    return bool(task.history.given_up) or task.has_given_up_prompt


def take_over(task: RunningTask, step: OpenStep, idempotent: bool) -> str | None:
    """The key of the step that this one repeats, which is recorded."""
    earlier = None if idempotent else next(_twins(task.history, step), None)
    if earlier := earlier or next(_given_up(task, step), None):
        task.steps.emit(step, "action.repeating", {"step": earlier}, f"{step.key}/repeats")
    return earlier


def _given_up(task: RunningTask, step: OpenStep) -> Iterator[str]:
    history = task.history
    if step.key in task.asked_by_model:
        same = _given_up_by_models(task, step)
    else:
        equal, held = history.given_up.get(split(step.key)[0], ()), task.held.get(step.key, ())
        untold = (key for key in equal if not _has_given_result(history, key))
        same = (key for key in untold if likeness.are_same(task.held.get(key, ()), held))
    return (key for key in same if key != step.key and not _is_taken(history, key))


def _given_up_by_models(task: RunningTask, step: OpenStep) -> Iterator[str]:
    """A call that had finished counts too, if the same prompt was given up: this model knows nothing of it."""
    history, (own, forms) = task.history, task.asked_by_model[step.key]
    for key, (prompt, other_forms) in task.asked_by_model.items():
        if key not in history.steps or not any(each in forms for each in other_forms):
            continue
        if _has_given_result(history, key):
            if prompt.is_given_up and split(prompt.step.key)[0] == split(own.step.key)[0]:
                yield key
        elif key in history.given_up.get(split(key)[0], ()):
            yield key


def _twins(history: History, step: OpenStep) -> Iterator[str]:
    """The same effect inside the steps that those around this one repeat, if it may have happened there."""
    for around in step.parent.enclosing() if step.parent else ():
        key = around.key
        while key := history.repeats.get(key, ""):
            twin = key + step.key.removeprefix(around.key)
            if twin in history.started or (twin in history.steps and history.steps[twin].type in SUCCESSES):
                yield twin


def _has_given_result(history: History, key: str) -> bool:
    record = history.steps[key]
    return record.type in SUCCESSES and "interrupted" not in record.payload


def _is_taken(history: History, key: str) -> bool:
    """A repeat that was itself cancelled before it began leaves the earlier one to the next."""
    if (repeat := history.repeated_by.get(key)) is None:
        return False
    record, has_tried = history.steps[repeat], repeat in history.given_up.get(split(repeat)[0], ())
    return has_tried or not (record.type == "action.canceled" or "interrupted" in record.payload)


def has_told(history: History, key: str) -> bool:
    """Whether the code has learnt the step's outcome through a repeat."""
    repeat = history.repeated_by.get(key)
    return repeat is not None and history.steps[repeat].type in RESULTS and _is_taken(history, key)


def first(history: History, key: str) -> str:
    """The step whose idempotency key this one has."""
    while key in history.repeats:
        key = history.repeats[key]
    return key
