"""`retry=`: further attempts at an idempotent action. All lie in its one step, and so share its key and approval."""

from datetime import datetime, timedelta
from typing import Any

from protolink_bus.backoff import RetryPolicy
from protolink_bus.data.failure import Failure
from protolink_bus.data.ids import now
from protolink_bus.engine.branches import OpenStep
from protolink_bus.errors import (
    BudgetExceededError,
    CanceledError,
    DeniedError,
    MiddlewareError,
    OutcomeUnknownError,
    RejectedError,
)
from protolink_bus.run.task import RunningTask

_FINAL = (DeniedError, RejectedError, BudgetExceededError, OutcomeUnknownError, CanceledError, MiddlewareError)


def plan(task: RunningTask, step: OpenStep, policy: RetryPolicy, error: BaseException) -> bool:
    """Record that the attempt has failed, and when the next is due. False if there is to be none."""
    if not isinstance(error, Exception) or _is_final(error) or step.cancel or not task.execution.is_open:
        return False
    last = _last(task, step) or {"attempt": 0, "waited": 0}
    attempt = last["attempt"] + 1
    if (wait := policy._next_wait(error, attempt, last["waited"])) is None:
        return False
    payload = {
        "name": step.name,
        "attempt": attempt,
        "attempt_id": step.attempt,
        "failure": Failure.of(error).for_callers(),
        "due": (now() + timedelta(seconds=wait)).isoformat(),
        "waited": last["waited"] + wait,
    }
    task.steps.emit(step, "action.retrying", payload, _key(step))
    return True


async def wait(task: RunningTask, step: OpenStep) -> None:
    """For the attempt that is planned, in this execution or an earlier one."""
    if last := _last(task, step):
        # The next attempt is charged under the name of the one before it, and so once, whatever crashes.
        step.begun, step.attempt = True, last["attempt_id"]
        step.partial, step.streamed = None, 0
        if task.history.started[step.key]["attempt"] == last["attempt_id"]:
            await task.steps.wait(step, _key(step), datetime.fromisoformat(last["due"]), "sleep")


def _is_final(error: Exception) -> bool:
    return isinstance(error, _FINAL) or (isinstance(error, ExceptionGroup) and error.subgroup(_FINAL) is not None)


def _key(step: OpenStep) -> str:
    return f"{step.key}/retry"


def _last(task: RunningTask, step: OpenStep) -> dict[str, Any] | None:
    event = task.history.steps.get(_key(step))
    return event.payload if event else None
