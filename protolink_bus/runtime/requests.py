"""Asking a person, and taking the answer in."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import msgspec

from protolink_bus.data.ids import now
from protolink_bus.data.requests import VERDICTS, Answer, InboxRequest
from protolink_bus.data.task import TaskState
from protolink_bus.data.values import to_json
from protolink_bus.mesh.history import ANSWERS, REQUESTS
from protolink_bus.mesh.inbox import counts, request_id

if TYPE_CHECKING:
    from protolink_bus.runtime.execution import Execution


def outcome_key(step: str, attempt: str) -> str:
    return f"{step}/outcome-{attempt}"


def recorded_answer(execution: "Execution", key: str) -> Answer | None:
    record = execution.history.steps.get(key)
    return msgspec.convert(record.payload["answer"], Answer) if record and record.type in ANSWERS.values() else None


def envelope(execution: "Execution", key: str, digest: str, timeout: float | None = None) -> dict[str, Any]:
    """The fields that every request has."""
    history = execution.history
    expires_at = None if timeout is None else now() + timedelta(seconds=timeout)
    where = {"id": request_id(history.task_id, key), "task_id": history.task_id, "agent": history.agent}
    return {**where, "digest": digest, "expires_at": expires_at}


async def ask(
    execution: "Execution", key: str, make: Callable[[], Awaitable[tuple[InboxRequest, Answer | None]]]
) -> Answer:
    """Open the request that `make` gives, unless it comes with its answer, and wait until it is answered."""
    history, mesh = execution.history, execution.host.mesh
    if key not in history.requests and not recorded_answer(execution, key):
        request, answer = await make()
        if answer is None and not execution.in_inbox:
            await mesh.inbox.add(history.task_id, history.agent)
            execution.in_inbox = True
        if not recorded_answer(execution, key):
            execution.emit(REQUESTS[request.kind], {"request": to_json(request, "The request")}, key)
            if answer:
                _record(execution, key, request.kind, answer)
            else:
                execution.emit("task.status", {"state": TaskState.INPUT_REQUIRED, "request_id": request.id})
    try:
        if open_request := history.requests.get(key):
            await execution.writer.stored()
            execution.tell_caller()
            await execution.steps.wait(key, open_request.expires_at)
        while open_request := history.requests.get(key):
            if open_request.expires_at is None:
                await execution.steps.wait(key)
                continue
            # An answer that was stored in time counts, even if no worker was up to take it.
            in_time = await mesh.inbox.stored_answer(open_request)
            if key in history.requests:
                _record(
                    execution, key, open_request.kind, in_time or Answer(open_request.id, open_request.digest, "expire")
                )
    except asyncio.CancelledError:
        withdraw(execution, key)
        raise
    answer = recorded_answer(execution, key)
    assert answer is not None
    return answer


def withdraw(execution: "Execution", key: str) -> None:
    if not execution.closed and (request := execution.history.requests.get(key)):
        execution.emit("request.withdrawn", {"request_id": request.id}, key)
        _back_to_work(execution)


def accept(execution: "Execution", answer: Answer, stored_at: float) -> None:
    """Record an answer from the queue if it is the first valid one."""
    history = execution.history
    for key, request in history.requests.items():
        if counts(answer, stored_at, request):
            return _record(execution, key, request.kind, answer)
    # A replaced worker's offer may come before we have asked.
    for step, start in history.started.items():
        key = outcome_key(step, start["attempt"])
        offered = answer.request_id == request_id(history.task_id, key) and answer.verdict in VERDICTS["outcome"]
        if offered and key not in history.steps:
            return _record(execution, key, "outcome", answer)
    return None


def _record(execution: "Execution", key: str, kind: str, answer: Answer) -> None:
    execution.emit(ANSWERS[kind], {"answer": to_json(answer, "The answer")}, key)
    _back_to_work(execution)
    execution.steps.signal(key)


def _back_to_work(execution: "Execution") -> None:
    if execution.history.state is TaskState.INPUT_REQUIRED and not execution.history.requests:
        execution.emit("task.status", {"state": TaskState.WORKING})
