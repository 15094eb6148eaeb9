"""The ways in which a task leaves a worker: it ends, parks, is handed over or blocked, or is taken from us."""

from typing import TYPE_CHECKING, Any, Literal

from protolink_bus.background import log
from protolink_bus.data.content import Artifact, Part
from protolink_bus.data.failure import Failure
from protolink_bus.data.task import TaskState
from protolink_bus.data.wire import Wake
from protolink_bus.errors import BusError, ConflictError
from protolink_bus.runtime import endings
from protolink_bus.tools.tool import call_function

if TYPE_CHECKING:
    from protolink_bus.runtime.execution import Execution

Exit = Literal["done", "handed over", "blocked", "mismatched", "beaten", "replaced"]
"""Done: parked or ended. Beaten: another worker's claim was stored first. Replaced: a successor has taken over."""


def conclude(execution: "Execution") -> bool:
    """Stop the code for good, and keep the text that it had streamed. The first caller gets True, and must `end`."""
    if not execution.close():
        return False
    for step in execution.steps.in_flight.values():
        execution.writer.emit("action.canceled", {}, step.key)
        if step.partial:
            text = Artifact([Part.text("".join(step.partial))], "partial")
            execution.writer.emit("task.artifact", {"artifact": text})
    execution.stop_code()
    return True


async def end(execution: "Execution", ending: dict[str, Any]) -> None:
    writer = execution.writer
    writer.held = False
    try:
        for hook in execution.before_end:
            await hook()
    except Exception as error:
        writer.emit("task.blocked", {"reason": f"It cannot end yet, and will be tried again: {Failure.of(error)}"})
        return await _release(execution, "blocked")
    if ending["state"] is not TaskState.COMPLETED and (on_abort := execution.host.agent._on_abort):
        done = (each.payload for each in execution.history.steps.values() if each.type == "action.completed")
        try:
            await call_function(on_abort, execution.history.task_id, {each["name"]: each["result"] for each in done})
        except Exception as error:  # it must not keep a cancel from ending the task
            log().error("on_abort failed", task=execution.history.task_id, exc_info=error)
    for artifact in ending.pop("artifacts", ()):
        writer.emit("task.artifact", {"artifact": artifact})
    writer.emit("task.status", ending, final=True)
    await writer.stored()
    execution.gate.give_back()
    try:
        await endings.announce(execution.host, execution.history, execution.canceled)
    except BusError as error:  # the redelivery tries again
        log().error("a task's end cannot be announced", task=execution.history.task_id, cause=str(error))
        return execution.leave("blocked")
    return execution.leave("done")


def abort(execution: "Execution", state: TaskState, failure: Failure) -> None:
    if conclude(execution):
        execution.host.background.start(end(execution, {"state": state, "failure": failure}))


def end_canceled(execution: "Execution") -> None:
    reason = execution.canceled and execution.canceled.reason
    abort(execution, TaskState.CANCELED, Failure("canceled", reason if isinstance(reason, str) else "It was canceled."))


def park(execution: "Execution") -> None:
    due, key = min(((due, key) for key, (_, due) in execution.steps.waits.items() if due), default=(None, ""))
    _depart(execution, "done", Wake(key, due) if due else None)


def hand_over(execution: "Execution") -> None:
    _depart(execution, "handed over")


def block(execution: "Execution", reason: str) -> None:
    """Leave the task as it is, for a replica whose code matches its journal."""
    execution.mismatch = reason
    if execution.canceled:
        end_canceled(execution)
    elif not execution.closed and not execution.writer.held:
        log().warning("a task does not match this code", task=execution.history.task_id, cause=reason)
        message = f"It waits for a worker whose code matches its journal. {reason}"
        execution.emit("task.blocked", {"reason": message, "version": execution.host.card.version})
    _depart(execution, "mismatched")


def _depart(execution: "Execution", how: Exit, timer: Wake | None = None) -> None:
    if execution.close():
        execution.stop_code()
        execution.host.background.start(_release(execution, how, timer))


async def _release(execution: "Execution", how: Exit, timer: Wake | None = None) -> None:
    writer, history = execution.writer, execution.history
    try:
        if timer:
            await execution.host.mesh.queues.wake(history.agent, history.task_id, timer)
    except BusError as error:  # keep the queue message, which then serves as the timer
        log().error("a timer cannot be stored", task=history.task_id, cause=str(error))
        how = "blocked"
    if not writer.held:
        writer.holder = 0
        writer.done += [execution.message.seq] if how == "done" else []
        await writer.stored()
    execution.leave(how)


def lose(execution: "Execution", error: BaseException) -> None:
    """An append has failed. An effect under way may finish, and what we know of effects goes to the successor."""
    writer, start, task_id = execution.writer, execution.host.background.start, execution.history.task_id
    execution.close()
    for step, event in execution.unstored:
        if event.sequence > writer.stored_sequence:
            start(endings.offer(execution, step, event.payload))
    for step in execution.steps.in_flight.values():
        if step.pinned and not step.begun:
            start(endings.offer(execution, step, None))
    if not execution.steps.pinned:
        execution.stop_code()
    execution.gate.update()
    if not isinstance(error, ConflictError):
        log().error("a journal cannot be written", task=task_id, cause=str(error))
        execution.leave("blocked")
    elif writer.confirmed_at:
        log().warning("another worker has taken a task over", task=task_id)
        execution.leave("replaced")
    else:
        execution.leave("beaten")
