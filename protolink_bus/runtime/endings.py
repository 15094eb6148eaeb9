"""Whom a task's end concerns. All of it happens before the ack, so a crash repeats it and cannot lose it."""

import asyncio
from typing import TYPE_CHECKING, Any

from protolink_bus.data.requests import Answer
from protolink_bus.data.values import encode
from protolink_bus.data.wire import Cancel, Notice, Outcome, Parent, Wake
from protolink_bus.mesh.history import History
from protolink_bus.mesh.inbox import request_id
from protolink_bus.mesh.queues import session_of
from protolink_bus.runtime.host import Host
from protolink_bus.runtime.requests import outcome_key
from protolink_bus.runtime.steps import Step

if TYPE_CHECKING:
    from protolink_bus.runtime.execution import Execution

TAKEN = b"1"


async def announce(host: Host, history: History, cancel: Cancel | None = None) -> None:
    mesh, submission = host.mesh, history.submission
    if submission.parent:
        await _wake_parent(host, history, submission.parent)
    else:
        tell_caller(host, history, history.outcome())
    if history.started and (children := [each for each in history.started.values() if "child_id" in each]):
        # A stored cancel covers them already, and they need only be woken.
        send = mesh.queues.cancel if cancel else mesh.cancels.send
        reason = cancel.reason if cancel else f"The task that called it is {history.state}."
        await asyncio.gather(*(send(child["name"], Cancel(child["child_id"], reason)) for child in children))
    if (session := session_of(submission)) is not None:
        await mesh.turns.sign_out(history.agent, session, history.queued_seq, history.task_id)
    if history.had_requests:
        await mesh.inbox.remove(history.task_id, history.agent)


def tell_caller(host: Host, history: History, outcome: Outcome | None) -> None:
    """Spare whoever waits for the root a read. With no outcome, it only says to look."""
    if caller := history.submission.caller:
        root = history.task_id if outcome else history.lineage[0]
        host.mesh.bus.publish(host.mesh.subjects.results(caller), _fitted(host, Notice(root, outcome)))


async def tell_replica(host: Host, replica: str, notice: Notice) -> bool:
    """Whether that worker runs the task, and has taken the notice in."""
    return await host.mesh.bus.request(host.mesh.subjects.replica(replica), _fitted(host, notice), 1) == TAKEN


def _fitted(host: Host, notice: Notice) -> bytes:
    if len(data := encode(notice)) <= host.mesh.bus.max_payload:
        return data
    return encode(Notice(notice.task_id, None, notice.step))


async def _wake_parent(host: Host, history: History, parent: Parent) -> None:
    """A parent in memory needs no stored wake-up: should it die, its successor looks at every child."""
    parent_id = history.lineage[-2]
    notice = Notice(parent_id, history.outcome(), parent.step)
    if await tell_replica(host, parent.replica, notice):
        return
    head = await host.mesh.journals.head(parent_id, parent.agent)
    if head is None or head.state.ended:
        return
    if not (head.holder and head.replica != parent.replica and await tell_replica(host, head.replica, notice)):
        await host.mesh.queues.wake(parent.agent, parent_id, Wake(parent.step))


async def offer(execution: "Execution", step: Step, result: dict[str, Any] | None) -> None:
    """Settle an effect for our successor: with its result or failure or, if it never began, with leave to run it."""
    history = execution.history
    id = request_id(history.task_id, outcome_key(step.key, step.attempt))
    answer = Answer(id, step.action.digest, "retry", decided_by=f"replica {execution.host.replica}")
    if result and "failure" in result:
        answer.verdict, answer.reason = "fail", str(result["failure"])
    elif result:
        answer.verdict, answer.value = "result", result["result"]
    await execution.host.mesh.queues.answer(history.agent, history.task_id, answer)
