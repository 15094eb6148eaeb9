"""Effects that were cut short or given up on. Each is unknown until its result comes, or it is settled."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec

from protolink_bus.background import log
from protolink_bus.data.failure import Failure
from protolink_bus.data.ids import now
from protolink_bus.data.requests import Answer, PossibleEffect, UnknownOutcome
from protolink_bus.data.results import as_fields, from_fields, record
from protolink_bus.engine.abandoned import Attempt
from protolink_bus.engine.branches import OpenStep, labelled
from protolink_bus.errors import CanceledError, OutcomeUnknownError, ProtolinkError
from protolink_bus.mesh.history import RESULTS, History
from protolink_bus.mesh.inbox import request_id
from protolink_bus.run import repeats, requests
from protolink_bus.run.task import RunningTask
from protolink_bus.tools.tool import RETRY

OFFER_GRACE = timedelta(seconds=1)
"""A replaced worker, or a thread, may still hold an action's result. It has this long before a person is asked."""
MAX_RETRIES = 5
"""A call that times out again and again is not left to `reconcile` for ever."""


class Unknown(NamedTuple):
    """An attempt at a step."""

    step: str
    attempt: str

    @property
    def key(self) -> str:
        return requests.outcome_key(self.step, self.attempt)


def find(task: RunningTask, step: OpenStep, idempotent: bool) -> Unknown | None:
    """What must be settled before the step may start: its own earlier attempt, or the same call that was given up."""
    history = task.history
    own, repeated = history.started.get(step.key), None
    if repeats.may_repeat(task):
        repeated = history.repeats.get(step.key) or (None if own else repeats.take_over(task, step, idempotent))
        step.first = repeats.first(history, step.key)
    if own:
        return None if idempotent and own["idempotent"] else Unknown(step.key, own["attempt"])
    if repeated and not idempotent:
        return Unknown(repeated, history.started.get(repeated, {}).get("attempt", ""))
    return None


async def settle(
    task: RunningTask, step: OpenStep, unknown: Unknown, reconcile: Callable[[], Awaitable[Any]] | None, retries: int
) -> Answer:
    """Gives the verdict `retry` only once no thread of that attempt runs here. `retries` have come before."""
    history, key, action = task.history, unknown.key, step.action
    if (result := history.steps[unknown.step]).type in RESULTS:
        return _answer(task, unknown, action.digest, result.payload)
    attempt = task.served.environment.abandoned.of(history.task_id).get(unknown.step)
    if key not in history.steps:
        if attempt and attempt.own:
            await task.steps.wait(step, key, attempt.given_up_at + OFFER_GRACE)
        elif unknown.step == step.key and not step.begun:
            since = (event for event in history.events if event.sequence > history.steps[step.key].sequence)
            taken_over = next((event.timestamp for event in since if event.type == "task.resumed"), now())
            await task.steps.wait(step, key, taken_over + OFFER_GRACE)

    async def request() -> tuple[UnknownOutcome, Answer | None]:
        fields = requests.envelope(task, key, action.digest)
        made = UnknownOutcome(action=action, idempotency_key=task.idempotency_key(step.first or step.key), **fields)
        if reconcile is None:
            return made, None
        try:
            while True:
                was_running = attempt is not None and not attempt.end.done()
                with labelled(f"{key} again" if attempt and not was_running else key):  # or it would be out of date
                    found = await reconcile()
                if found is RETRY and retries >= MAX_RETRIES:
                    return made, None
                if found is not RETRY:
                    return made, _answer(task, unknown, made.digest, await _recorded(found, step), "reconcile")
                if not (attempt and was_running):
                    return made, _answer(task, unknown, made.digest, {}, "reconcile")
                if attempt.own:  # nothing has happened yet, and its own result will tell
                    return made, None
                await asyncio.wait([attempt.end])
        except Exception as error:  # it could not tell either
            if not isinstance(error, OutcomeUnknownError):
                log().warning("reconcile failed", task=made.task_id, tool=action.name, cause=type(error).__name__)
            return made, None

    answer = await requests.ask(task, step, key, request)
    if answer.verdict == "retry" and attempt:
        await asyncio.wait([attempt.end])
        if late := await _late_result(attempt, step):
            return _answer(task, unknown, action.digest, late)
    return answer


async def wait_for_threads(task: RunningTask, task_ids: Iterable[str], is_same: Callable[[str, Attempt], bool]) -> None:
    """Before an effect that may be a repeat."""
    attempts = (each for id in task_ids for each in task.served.environment.abandoned.of(id).items())
    if ends := [attempt.end for key, attempt in attempts if is_same(key, attempt) and not attempt.end.done()]:
        await asyncio.wait(ends)


def abandon(task: RunningTask, step: OpenStep, is_effect: bool) -> None:
    """The step's attempt was given up on while a thread ran. An effect's result is passed on when it comes."""
    assert step.threads
    environment, threads, step.threads = task.served.environment, step.threads, None
    attempt = environment.abandoned.add(task.history.task_id, step.key, step.name, threads)
    unknown, digest = Unknown(step.key, step.attempt), step.action.digest

    async def pass_on() -> None:
        await asyncio.wait([attempt.end])
        if (late := await _late_result(attempt, step)) and not task.history.state.ended:
            await _send(task, _answer(task, unknown, digest, late))

    if is_effect and attempt.own:
        environment.background.start(pass_on())


async def _late_result(attempt: Attempt, step: OpenStep) -> dict[str, Any] | None:
    if attempt.own is None:
        return None
    if error := attempt.own.exception():
        is_unknown = isinstance(error, OutcomeUnknownError | CanceledError | asyncio.CancelledError)
        return None if is_unknown else {"failure": Failure.of(error)}
    if inspect.iscoroutine(result := attempt.own.result()):
        result.close()
        return None
    try:
        return await _recorded(result, step)
    except ProtolinkError as error:  # it has run, and says so
        return {"failure": Failure.of(error)}


async def _recorded(result: Any, step: OpenStep) -> dict[str, Any]:
    recorded = record(result, step.returns, step.name)
    return {**as_fields(await step.screen(recorded)), "screened": True} if step.screen else as_fields(recorded)


async def result_of(answer: Answer, step: OpenStep) -> Any:
    """A worker screens a result before it sends it. A person cannot."""
    recorded = from_fields(answer.value, answer.typed)
    return await step.screen(recorded) if step.screen and not answer.screened else recorded


def offer(task: RunningTask, step: OpenStep, result: dict[str, Any] | None) -> None:
    """Pass what we know of an effect to our successor: its result, or None if it never began."""
    attempt = step.attempt if step.is_effect else requests.ANY_ATTEMPT
    answer = _answer(task, Unknown(step.key, attempt), step.action.digest, result or {})
    task.served.environment.background.start(_send(task, answer))


def offered(task: RunningTask, step: OpenStep) -> Answer | None:
    """The result that a replaced worker has got from an idempotent step, unless ours has taken steps of its own."""
    record = task.history.steps.get(Unknown(step.key, requests.ANY_ATTEMPT).key)
    if record is None or step.key in task.execution.recording.scopes:
        return None
    answer = msgspec.convert(record.payload["answer"], Answer)
    return answer if answer.digest == step.action.digest else None


def _answer(task: RunningTask, unknown: Unknown, digest: str, result: dict[str, Any], by: str = "") -> Answer:
    id, by = request_id(task.history.task_id, unknown.key), by or f"replica {task.served.environment.replica}"
    if "result" in result:
        typed, screened = result.get("typed"), "screened" in result
        return Answer(id, digest, "result", result["result"], decided_by=by, typed=typed, screened=screened)
    if "failure" in result:
        failure = msgspec.convert(result["failure"], Failure)
        return Answer(id, digest, "fail", reason=str(failure), failure=failure, decided_by=by)
    return Answer(id, digest, "retry", decided_by=by)


async def _send(task: RunningTask, answer: Answer) -> None:
    await task.mesh.queues.answer(task.history.agent, task.history.task_id, answer)


def possible_effects(task: RunningTask) -> list[PossibleEffect]:
    """Those that have begun, and whose result the code never got."""
    return _cut_short(task.history, task.idempotency_key)


async def possible_effects_of_holders(task: RunningTask) -> list[PossibleEffect]:
    """To its client, an agent that holds the conversation is the one that was addressed."""
    found = []
    for child_id, agent in task.history.holders.items():
        if child := await task.mesh.journals.load(child_id, agent):
            ended = child.state.ended
            found += child.outcome().may_have_happened if ended else _cut_short(child, child.idempotency_key)
    return found


def _cut_short(history: History, idempotency_key: Callable[[str], str]) -> list[PossibleEffect]:
    def is_open(key: str, start: dict[str, Any]) -> bool:
        if start["idempotent"] or "never_began" in history.steps[key].payload:
            return False
        if repeats.has_told(history, key):
            return False
        settled = history.steps.get(Unknown(key, start["attempt"]).key)
        return settled is None or settled.payload.get("answer", {}).get("verdict") != "retry"

    own = [
        PossibleEffect(start["kind"], start["name"], key, idempotency_key(repeats.first(history, key)))
        for key, start in history.started.items()
        if is_open(key, start)
    ]
    return [*history.carried_effects, *own]
