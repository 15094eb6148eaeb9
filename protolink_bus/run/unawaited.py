"""A write to `run.state` that async code never awaits does not happen. So it fails the task, and is not lost unseen."""

from collections.abc import Coroutine
from inspect import CORO_CREATED, getcoroutinestate
from typing import Any

from protolink_bus.data.failure import Failure
from protolink_bus.data.task import TaskState
from protolink_bus.engine.branches import OpenStep
from protolink_bus.errors import UsageError
from protolink_bus.run.task import RunningTask


def watch(task: RunningTask, write: Coroutine[Any, Any, Any], name: str) -> None:
    writes = task.writes
    while writes and getcoroutinestate(writes[-1][0]) != CORO_CREATED:
        writes.pop()
    writes.append((write, task.steps.current(), name))


def check(task: RunningTask, step: OpenStep | None = None) -> None:
    """Once the code of this step, or else all the code, has returned.

    It ends the task and raises nothing: a tool that has run must not be called failed, to a model or to a handler.
    """
    for write, made_in, name in task.writes:
        if step in (None, made_in) and getcoroutinestate(write) == CORO_CREATED:
            write.close()
            error = UsageError(
                f"{name} was never awaited, so nothing was written. In async code, write `await` before it."
            )
            task.execution.end({"state": TaskState.FAILED, "failure": Failure.of(error).for_callers()})
