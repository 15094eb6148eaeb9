"""A root task waits for its turn in its conversation. A steering message may be answered without one."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec

from protolink_bus.data.requests import ApprovalRequest, InboxRequest, Question
from protolink_bus.data.task import TaskState
from protolink_bus.data.values import as_text, to_json
from protolink_bus.data.wire import Outcome
from protolink_bus.engine.branches import OpenStep
from protolink_bus.engine.claims import Ending
from protolink_bus.errors import RejectedError
from protolink_bus.inference.sizes import shorten
from protolink_bus.mesh import status
from protolink_bus.mesh.turns import TURN
from protolink_bus.run.requests import alert_caller
from protolink_bus.run.task import RunningTask

_SHOWN_CHARS, _SHOWN_REQUESTS = 2000, 10


async def wait(task: RunningTask, answer_aside: Callable[[str], Awaitable[Ending]] | None) -> Ending | None:
    """None once it is the task's turn. `answer_aside` is told what the running turn waits for."""
    steps, steers = task.steps, task.history.submission.if_busy == "steer"
    waiting = partial(_wait, task, steers and answer_aside is not None)
    if pending := await steps.run(steps.ask(TURN, key=TURN), waiting, "step.completed"):
        is_claimed = await steps.run(steps.ask(TURN, TURN, "claims"), partial(_is_claimed, task), "step.completed")
        if answer_aside and not is_claimed:
            return await answer_aside(pending)
        await steps.run(steps.ask(TURN, TURN, "again"), partial(_wait, task, False), "step.completed")
    if not steers:
        return None
    taken = await steps.run(steps.ask(TURN, TURN, "taken"), partial(_taken, task), "step.completed")
    return _ending_of(taken["turn"], msgspec.convert(taken["outcome"], Outcome)) if taken else None


async def _wait(task: RunningTask, may_answer_aside: bool, step: OpenStep) -> str | None:
    history, turns, session = task.history, task.mesh.turns, task.session
    await task.journal.stored()  # the claim first: a duplicate submit must not sign in
    await turns.sign_in(history.agent, session, history.queued_seq, history.task_id, may_answer_aside)
    while not await turns.is_next(history.agent, session, history.queued_seq):
        if may_answer_aside or history.submission.if_busy == "reject":
            if first := await turns.ahead_of(history.agent, session, history.queued_seq):
                if not may_answer_aside:  # two clients have both found it idle
                    raise RejectedError(f"The conversation is busy with task {first.task_id}.")
                if requests := await task.mesh.inbox.requests(first.task_id):
                    return _describe(status.submitted(await status.locate(task.mesh, first.task_id)).prompt, requests)
        elif history.submission.if_busy == "steer":
            await _tell_of_requests(task)
        await task.steps.wait(step, TURN)
    return None


async def _tell_of_requests(task: RunningTask) -> None:
    """Its caller waits for the turn that has taken the message, and so must learn when that needs a person."""
    if requests := await status.requests_of_steered_turn(task.mesh, task.history.task_id):
        task.steps.check_open()
        task.journal.emit("task.status", {"state": TaskState.INPUT_REQUIRED, "request_id": requests[0].id})
        await alert_caller(task)


def _describe(prompt: str, requests: list[InboxRequest]) -> str:
    lines = [f"- {shorten(_waits_for(each), _SHOWN_CHARS)}" for each in requests[:_SHOWN_REQUESTS]]
    return "\n".join([f"The earlier request was: {shorten(prompt, _SHOWN_CHARS)}", "It waits for:", *lines])


def _waits_for(request: InboxRequest) -> str:
    if isinstance(request, Question):
        return f"a reply to the question: {request.prompt}"
    call = f"{request.action.name} {as_text(request.action.payload)}"
    if isinstance(request, ApprovalRequest):
        return f"a person to approve {call}, which has not run"
    return f"a person to find out whether {call} has happened"


async def _is_claimed(task: RunningTask, step: OpenStep) -> bool:
    await task.journal.stored()
    return bool(await task.mesh.steering.claims(task.history.task_id))


async def _taken(task: RunningTask, step: OpenStep) -> Any:
    turn = await task.mesh.steering.taken_by(task.history.task_id)
    history = await task.mesh.journals.status(turn, task.history.agent) if turn else None
    return history and {"turn": turn, "outcome": to_json(history.outcome(), "The answer")}


def _ending_of(turn: str, outcome: Outcome) -> Ending:
    ending: Ending = {"state": outcome.state, "metadata": {"steered": turn}}
    ending["artifacts"] = [each for each in outcome.artifacts if each.kind == "result"]
    return {**ending, "failure": outcome.failure} if outcome.failure else ending
