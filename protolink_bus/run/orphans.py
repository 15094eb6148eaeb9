"""Children that their caller gave up on. What they had begun may have happened, so a second call must know of it."""

import asyncio
from datetime import datetime, timedelta

from protolink_bus.data.ids import child_id, now
from protolink_bus.data.wire import Cancel, Retry
from protolink_bus.engine.branches import OpenStep
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.history import History
from protolink_bus.run import outcomes, repeats
from protolink_bus.run.task import RunningTask

REASON = "Its caller no longer waits for it."
GRACE = timedelta(seconds=5)
"""A child that has not taken its cancel in by then is held to have begun an effect."""
_FROM_THE_START = "0.0"
_SHORTEST_PAUSE, _LONGEST_PAUSE = timedelta(seconds=0.05), timedelta(minutes=1)


async def find(task: RunningTask, step: OpenStep, agent: str) -> str | None:
    """The key of the newest call that this one repeats, and in which an effect has begun."""
    history = task.history
    await repeats.wait_for_cancels(task, step)
    key = history.repeats.get(step.key)
    if key is None and repeats.may_repeat(task) and step.key not in history.started:
        key = repeats.take_over(task, step, idempotent=False)
    while key:
        orphan = child_id(history.task_id, key)
        if key in history.started and not await task.mesh.cancels.find([orphan]):  # it is sent in the background
            await task.mesh.cancels.send(agent, Cancel(orphan, REASON))
        if await has_begun_effects(task.mesh, orphan, agent):
            return key
        key = history.repeats.get(key)
    return None


async def retry_of(task: RunningTask, step: OpenStep, orphan: str, ended_at: datetime) -> Retry:
    """Once those beneath it have ended too. A clean-up may have undone any step, so after one no result is reused."""
    while True:
        tree = await task.mesh.journals.tree(orphan)
        if all(each.state.ended for each in tree):
            return Retry(orphan, _FROM_THE_START if any(each.cleanup_steps() for each in tree) else None)
        pause = min(max((now() - ended_at) / 2, _SHORTEST_PAUSE), _LONGEST_PAUSE)  # they send us no word
        await task.steps.wait(step, f"{step.key}/orphans", now() + pause, "sleep")


async def any_effect_given_up(task: RunningTask) -> bool:
    """In the task itself, or in a child that it has cancelled."""
    history = task.history
    await repeats.wait_until(lambda: not task.steps.cancelled())
    canceled = {key: start for key, start in history.started.items() if history.steps[key].type == "action.canceled"}
    if any(each.step in canceled for each in outcomes.possible_effects(task)):
        return True
    children = (start for start in canceled.values() if "child_id" in start)
    return any([await has_begun_effects(task.mesh, each["child_id"], each["name"]) for each in children])


async def has_begun_effects(mesh: Mesh, task_id: str, agent: str) -> bool:
    """Of a task that has been cancelled, and those beneath it."""
    deadline, pause = now() + GRACE, 0.005
    while (history := await mesh.journals.load(task_id, agent)) and _may_begin_more(history):
        if now() > deadline:
            return True
        await asyncio.sleep(pause := 2 * pause)
    for event in history.events if history else ():
        start = event.payload if event.type == "action.started" else event.payload.get("start")  # or it was reused
        if start and "child_id" in start:
            if await has_begun_effects(mesh, start["child_id"], start["name"]):
                return True
        elif start and not start["idempotent"]:
            return True
    return False


def _may_begin_more(history: History) -> bool:
    return bool(history.holder) and not (history.state.ended or history.canceling)
