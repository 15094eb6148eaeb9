"""Whom a task's end concerns. All of it happens before the ack, so a crash repeats it and cannot lose it."""

import asyncio
import time
from enum import Enum, auto

from protolink_bus.data.values import encode
from protolink_bus.data.wire import Cancel, Notice, Parent, Wake
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.history import History
from protolink_bus.mesh.queues import session_of

TAKEN = b"1"
REPLY_TIMEOUT = 1.0


async def announce(mesh: Mesh, history: History, cancel: Cancel | None = None) -> None:
    submission = history.submission
    if submission.parent:
        await _wake_parent(mesh, history, submission.parent)
    elif submission.caller:  # which spares whoever waits for the root a read
        notice = Notice(history.task_id, history.outcome())
        mesh.bus.publish(mesh.subjects.results(submission.caller), _fitted(mesh, notice))
    if history.started and (children := [each for each in history.started.values() if "child_id" in each]):
        # A stored cancel covers them already, and they need only be woken.
        send = mesh.queues.cancel if cancel else mesh.cancels.send
        reason = cancel.reason if cancel else f"The task that called it is {history.state}."
        await asyncio.gather(*(send(child["name"], Cancel(child["child_id"], reason)) for child in children))
    if (session := session_of(submission)) is not None:
        await mesh.turns.sign_out(history.agent, session, history.queued_seq, submission)
    if submission.if_busy == "steer":
        await mesh.steering.forget(history.task_id)
    if history.had_requests:
        await mesh.inbox.remove(history.task_id, history.agent)


class Hearing(Enum):
    TAKEN = auto()  # The worker runs the task, and has taken the notice in.
    NOT_TAKEN = auto()  # It does not, or is gone.
    SILENCE = auto()  # It is connected, and does not answer.


async def ask_replica(mesh: Mesh, replica: str, notice: Notice) -> Hearing:
    asked = time.monotonic()
    reply = await mesh.bus.request(mesh.subjects.replica(replica), _fitted(mesh, notice), REPLY_TIMEOUT)
    if reply is None and time.monotonic() - asked >= REPLY_TIMEOUT:  # the server says at once if nobody listens
        return Hearing.SILENCE
    return Hearing.TAKEN if reply == TAKEN else Hearing.NOT_TAKEN


async def _tell_replica(mesh: Mesh, replica: str, notice: Notice) -> bool:
    return await ask_replica(mesh, replica, notice) is Hearing.TAKEN


def _fitted(mesh: Mesh, notice: Notice) -> bytes:
    if len(data := encode(notice)) <= mesh.bus.max_payload:
        return data
    return encode(Notice(notice.task_id, None, notice.step))


async def _wake_parent(mesh: Mesh, history: History, parent: Parent) -> None:
    """A parent in memory needs no stored wake-up: should it die, its successor looks at every child."""
    parent_id = history.lineage[-2]
    notice = Notice(parent_id, history.outcome(), parent.step)
    if await _tell_replica(mesh, parent.replica, notice):
        return
    head = await mesh.journals.head(parent_id, parent.agent)
    if head is None or head.state.ended:
        return
    if not (head.holder and head.replica != parent.replica and await _tell_replica(mesh, head.replica, notice)):
        await mesh.queues.wake(parent.agent, parent_id, Wake(parent.step))
