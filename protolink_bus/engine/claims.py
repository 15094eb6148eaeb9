"""What a worker writes to take a task up, and to let it go again."""

from typing import Any

import msgspec

from protolink_bus.data.task import TaskState
from protolink_bus.data.wire import Wake
from protolink_bus.engine.environment import Environment
from protolink_bus.engine.journal import Journal
from protolink_bus.engine.script import ENGINE
from protolink_bus.mesh.queues import Queued

Ending = dict[str, Any]
"""The payload of a task's final event, with its new `artifacts`."""


def submit(journal: Journal, message: Queued) -> None:
    submitted = {"state": TaskState.SUBMITTED, "message": message.seq, "submission": msgspec.Raw(message.data)}
    journal.emit("task.status", submitted)


def begin(environment: Environment, journal: Journal) -> None:
    journal.emit("task.status", {"state": TaskState.WORKING, **_claim(environment)})


def hold(journal: Journal, reason: str, begins: bool) -> None:
    journal.emit("task.held", {"reason": reason, "begins": begins})


def admit(environment: Environment, journal: Journal) -> None:
    """No limit holds the task back, or none any more."""
    if journal.history.held:
        journal.emit("task.admitted", {})
    if journal.history.state is TaskState.SUBMITTED:
        begin(environment, journal)


def resume(environment: Environment, journal: Journal, after_crash: bool) -> None:
    journal.emit("task.resumed", {"reason": "crash" if after_crash else "wake", **_claim(environment)})


def _claim(environment: Environment) -> dict[str, Any]:
    return {"replica": environment.replica, "version": environment.version, "engine": ENGINE}


async def end(journal: Journal, ending: Ending) -> None:
    for artifact in ending.pop("artifacts", ()):
        journal.emit("task.artifact", {"artifact": artifact})
    journal.emit("task.status", ending, final=True)
    await journal.stored()


async def park(environment: Environment, journal: Journal, wake_up: Wake) -> None:
    """The wake-up first: once the queue message is done, nothing else would bring the task back."""
    if wake_up.due:
        await environment.mesh.queues.wake(journal.history.agent, journal.history.task_id, wake_up)
    journal.done.append(journal.holder)


async def release(journal: Journal) -> None:
    """Store that nobody holds the task."""
    if not journal.dry_run:
        journal.holder = 0
        await journal.stored()
