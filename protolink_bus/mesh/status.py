"""A task as it stands: its journal, with the stored signals that no worker has taken in yet."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgspec

from protolink_bus.bus.watch import POLL, Notifier
from protolink_bus.data.context import Usage
from protolink_bus.data.failure import Failure
from protolink_bus.data.requests import InboxRequest
from protolink_bus.data.task import Task, TaskState
from protolink_bus.data.wire import Cancel, Submission, Wake
from protolink_bus.errors import DeletedError, NotFoundError, PermissionDeniedError
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.history import History, lineage
from protolink_bus.mesh.queues import Queued, session_of
from protolink_bus.mesh.subjects import place

CLEANING_UP = "It is canceled, and its clean-up has not finished."


async def locate(mesh: Mesh, task_id: str) -> History | Queued:
    """A task's journal or, before it has one, its message in the queue."""
    for _ in range(2):  # it may pass from the one to the other between our reads
        if len(task_id) > 400:
            break
        if (history := await mesh.journals.status(task_id)) and history.events:
            return history
        if history and history.is_deleted:
            raise DeletedError(f"Task {task_id} was deleted.")
        if queued := await mesh.queues.find(task_id):
            return queued
    raise NotFoundError(f"There is no task {task_id[:400]!r}. It may have expired, or be in another namespace.")


def submitted(found: History | Queued) -> Task:
    return submission_of(found).task


def submission_of(found: History | Queued) -> Submission:
    submission = found.submission if isinstance(found, History) else found.body
    assert isinstance(submission, Submission)
    return submission


def queued_seq(found: History | Queued) -> int:
    """Its place in its conversation."""
    return found.queued_seq if isinstance(found, History) else found.seq


async def get_task(mesh: Mesh, task_id: str) -> Task:
    found, cancel = await locate(mesh, task_id), None
    if isinstance(found, History) and found.state.ended:
        return found.task()
    # The cancel is read before what tells that nobody runs the task. Whoever takes it up later must see it too.
    if cancel := await mesh.cancels.find(lineage(submitted(found))):
        taken = isinstance(found, Queued) and await _was_delivered(mesh, found)
        found = await locate(mesh, task_id)
        if isinstance(found, History) and found.state.ended:
            return found.task()
    if isinstance(found, History):
        task = found.task()
    else:
        task = msgspec.structs.replace(submitted(found), agent=found.agent, usage=Usage())
    card = (await mesh.registry.cards()).get(found.agent)
    up = bool(card and card.replicas)
    if not up:
        task.status_message = f"No worker is up for {found.agent!r}. The task is kept until one is."
    if cancel and isinstance(found, History) and up:
        if found.canceling or not found.holder:
            task.status_message = CLEANING_UP
            return _canceled(task, cancel)
    elif cancel and not (up and taken):
        return _canceled(task, cancel)
    if due := submission_of(found).due:
        task.status_message = f"It is delayed until {due.isoformat(' ', 'seconds')}."
    if up and not cancel and not (isinstance(found, History) and found.steps):
        task.status_message = task.status_message or await _turn_before(mesh, found)
    if isinstance(found, History):
        task.requests = await mesh.inbox.requests(under=task_id)
        if found.submission.if_busy == "steer" and not task.requests:
            task.requests = await requests_of_steered_turn(mesh, task_id)
        if task.requests or task.state is TaskState.INPUT_REQUIRED:
            task.state = TaskState.INPUT_REQUIRED if task.requests else TaskState.WORKING
    return task


async def _was_delivered(mesh: Mesh, queued: Queued) -> bool:
    if submission_of(queued).due:  # whoever submits it again does so after the cancel
        return False
    return (await mesh.queues.backlog(queued.agent, queued.lane)).delivered >= queued.seq


async def requests_of_steered_turn(mesh: Mesh, message_id: str) -> list[InboxRequest]:
    turn = await mesh.steering.taken_by(message_id)
    return await mesh.inbox.requests(turn) if turn else []


async def _turn_before(mesh: Mesh, found: History | Queued) -> str | None:
    if not ((session := session_of(submission_of(found))) and session.id):
        return None
    if not (first := await mesh.turns.ahead_of(found.agent, session, queued_seq(found))):
        return None
    doing = "waits for a person" if await mesh.inbox.requests(first.task_id) else "has not ended"
    return f"It waits for its turn in the conversation: task {first.task_id} {doing}."


def is_over(task: Task) -> bool:
    """Whether it has ended, with any clean-up that a worker is up for."""
    return task.state.ended and task.status_message != CLEANING_UP


def _canceled(task: Task, cancel: Cancel) -> Task:
    task.state, task.failure = TaskState.CANCELED, Failure("canceled", cancel.reason or "It was canceled.")
    return task


async def wake_parent(mesh: Mesh, task_id: str) -> None:
    submission = submission_of(await locate(mesh, task_id))
    if parent := submission.parent:
        with suppress(PermissionDeniedError):  # then the child's worker does it, once one is up
            await mesh.queues.wake(parent.agent, lineage(submission.task)[-2], Wake(parent.step))


async def get_tree(mesh: Mesh, task_id: str) -> list[Task]:
    histories = await mesh.journals.tree(task_id)
    ended = {each.task_id: each.task() for each in histories if each.state.ended}
    known = [task_id, *(each.task_id for each in histories)]
    known += [start["child_id"] for each in histories for start in each.started.values() if "child_id" in start]
    tasks = []
    for id in dict.fromkeys(known):
        try:
            tasks.append(ended.get(id) or await get_task(mesh, id))
        except NotFoundError:  # a child that is about to be submitted
            if id == task_id:
                raise
    return tasks


async def changes(mesh: Mesh, task_id: str) -> AsyncGenerator[Task, None]:
    """The task now, and again whenever its state may have changed."""
    async with _notifier_for(mesh, task_id) as notifier:
        pause = 0.25
        while True:
            yield await get_task(mesh, task_id)
            if not await notifier.wait(pause):
                pause = min(pause * 4, POLL)
            await asyncio.sleep(0)


@asynccontextmanager
async def _notifier_for(mesh: Mesh, task_id: str) -> AsyncIterator[Notifier]:
    notifier, own, root = Notifier(), f".{place(task_id)}.task.status", place(task_id).partition(".")[0]

    def hear(subject: str, data: bytes, _: str) -> None:
        if not data or subject.endswith(own) or b'"state":"input-required"' in data:
            notifier.notify()

    statuses, cancels = (
        f"{mesh.subjects.prefix}.events.*.{root}.*.task.status",
        f"{mesh.subjects.cancel_notices}.{root}.*",
    )
    async with notifier.on(mesh.bus, statuses, cancels, listener=hear):
        yield notifier
