"""Asking a person, and taking the answer in."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import Any

import msgspec

from protolink_bus.data.ids import now
from protolink_bus.data.requests import VERDICTS, Answer, ApprovalRequest, InboxRequest
from protolink_bus.data.task import TaskState
from protolink_bus.data.values import encode, to_json
from protolink_bus.data.wire import Notice
from protolink_bus.engine.branches import Interrupt, OpenStep
from protolink_bus.mesh.history import ANSWERS, REQUESTS
from protolink_bus.mesh.inbox import counts, request_id
from protolink_bus.run.task import RunningTask, refuse_in_cleanup

MakeRequest = Callable[[], Awaitable[tuple[InboxRequest, Answer | None]]]

ANY_ATTEMPT = "any"
"""The result of one attempt at an idempotent step is as good as another's."""

_WAITS_FOR = {"approval": "an approval", "question": "a reply", "outcome": "an unknown outcome to be settled"}


def outcome_key(step: str, attempt: str) -> str:
    return f"{step}/outcome-{attempt}"


def numbered(first: str, number: int) -> str:
    """The key of a request that is made again, since an answer could not be used."""
    return first if number == 1 else f"{first}-{number}"


def newest(task: RunningTask, first: str) -> int:
    return next(number for number in count(1) if numbered(first, number + 1) not in task.history.steps)


def _is_answered(task: RunningTask, key: str) -> bool:
    return (record := task.history.steps.get(key)) is not None and record.type in ANSWERS.values()


def envelope(task: RunningTask, key: str, digest: str, timeout: float | None = None) -> dict[str, Any]:
    """The fields that every request has."""
    history = task.history
    expires_at = None if timeout is None else now() + timedelta(seconds=timeout)
    where = {"id": request_id(history.task_id, key), "task_id": history.task_id, "agent": history.agent}
    return {**where, "digest": digest, "expires_at": expires_at}


async def ask(task: RunningTask, step: OpenStep, key: str, make: MakeRequest) -> Answer:
    """Open the request that `make` gives, unless it comes with its answer, and wait until it is answered."""
    if key not in task.history.requests and not _is_answered(task, key):
        task.steps.at_work(step)
        await _open(task, step, key, *await make())
    try:
        await _wait(task, step, key)
    except asyncio.CancelledError:
        withdraw(task, key)
        raise
    record = task.history.steps[key]
    answer = msgspec.convert(record.payload["answer"], Answer)
    if answer.verdict not in ("approve", "edit", "retry"):  # it ends the step, and so may win a race
        stored_at = record.payload.get("stored_at")
        await task.steps.wait_in_order(step, datetime.fromisoformat(stored_at) if stored_at else record.timestamp)
    return answer


async def _open(task: RunningTask, step: OpenStep, key: str, request: InboxRequest, answer: Answer | None) -> None:
    if answer is None:
        refuse_in_cleanup(step, f"wait for {_WAITS_FOR[request.kind]}")
        if not task.is_in_inbox:
            await task.mesh.inbox.add(task.history.task_id, task.history.agent)
            task.is_in_inbox = True
    task.steps.check_open()
    if not _is_answered(task, key):
        task.steps.emit(step, REQUESTS[request.kind], {"request": to_json(request, "The request")}, key)
        task.asked[key] = request
        if answer:
            _record(task, key, request.kind, answer)
        else:
            task.journal.emit("task.status", {"state": TaskState.INPUT_REQUIRED, "request_id": request.id})


async def alert_caller(task: RunningTask) -> None:
    """Once a request is stored, whoever waits for the root should look."""
    await task.journal.stored()
    if caller := task.history.submission.caller:
        task.mesh.bus.publish(task.mesh.subjects.results(caller), encode(Notice(task.history.lineage[0])))


async def _wait(task: RunningTask, step: OpenStep, key: str) -> None:
    history = task.history
    if key in history.requests:
        await alert_caller(task)
        if task.context.session_id:
            await task.mesh.turns.wake_steering(task.context.agent_chain[0], task.session)
    while request := history.requests.get(key):
        escalates_at = await _escalate(task, step, key, request) if isinstance(request, ApprovalRequest) else None
        await task.steps.wait(step, key, escalates_at or request.expires_at)
        if key in history.requests and request.expires_at and request.expires_at <= now():
            # An answer that was stored in time counts, even if no worker was up to take it.
            in_time = await task.mesh.inbox.stored_answer(request)
            if key in history.requests:
                answer = in_time or Answer(request.id, request.digest, "expire")
                _record(task, key, request.kind, answer, request.expires_at)


async def _escalate(task: RunningTask, step: OpenStep, key: str, request: ApprovalRequest) -> datetime | None:
    """Tell those who follow events whose turn it is, and give the time of the next. The inbox goes by the clock."""
    current = request.at(now())
    passed = len(request.escalations) - len(current.escalations)
    is_new = passed and (own_key := f"{key}-escalated-{passed}") not in task.history.steps
    is_unanswered = is_new and not await task.mesh.inbox.stored_answer(request)
    if is_unanswered and key in task.history.requests and task.execution.is_open:
        task.steps.emit(step, "approval.escalated", {"request_id": request.id, "group": current.group}, own_key)
    return current.escalations[0].at if current.escalations else None


def withdraw(task: RunningTask, key: str) -> None:
    if task.execution.is_open and (request := task.history.requests.get(key)):
        task.journal.emit("request.withdrawn", {"request_id": request.id}, key)
        _back_to_work(task)


def accept(task: RunningTask, answer: Answer, stored_at: float) -> None:
    """Record an answer from the queue if it is the first valid one."""
    history, time = task.history, datetime.fromtimestamp(stored_at, UTC)
    for key, request in history.requests.items():
        if counts(answer, stored_at, request):
            return _record(task, key, request.kind, answer, time)
    # A replaced worker's offer may come before we have asked.
    for step, start in history.started.items():
        key = outcome_key(step, start["attempt"])
        offered = answer.request_id == request_id(history.task_id, key) and answer.verdict in VERDICTS["outcome"]
        if offered and key not in history.steps:
            return _record(task, key, "outcome", answer, time)
        key = outcome_key(step, ANY_ATTEMPT)
        offered = answer.request_id == request_id(history.task_id, key) and answer.verdict == "result"
        if offered and start["idempotent"] and key not in history.steps and step not in task.execution.recording.scopes:
            _record(task, key, "outcome", answer, time)
            return _stop_attempt(task, step, answer)
    return None


def _stop_attempt(task: RunningTask, key: str, answer: Answer) -> None:
    step, body = task.steps.in_flight.get(key), task.steps.bodies.get(key)
    if step and body and not (body.is_used or step.cancel) and answer.digest == step.action.digest:
        body.interrupt(Interrupt())


def _record(task: RunningTask, key: str, kind: str, answer: Answer, stored_at: datetime | None = None) -> None:
    payload = {"answer": to_json(answer, "The answer")}
    if stored_at:
        payload["stored_at"] = stored_at.isoformat()
    task.journal.emit(ANSWERS[kind], payload, key)
    _back_to_work(task)
    task.steps.signal(key)


def _back_to_work(task: RunningTask) -> None:
    if task.history.state is TaskState.INPUT_REQUIRED and not task.history.requests:
        task.journal.emit("task.status", {"state": TaskState.WORKING})
