"""A side effect's way from request to result: policy, approval, budget, and what to do if it was cut short."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from protolink_bus.approvals import decide
from protolink_bus.backoff import RetryPolicy
from protolink_bus.data.content import Artifact, Part
from protolink_bus.data.context import EFFECTS, Usage
from protolink_bus.data.requests import Answer, ApprovalRequest, RunAction
from protolink_bus.data.results import record
from protolink_bus.engine.branches import HANDLER, OpenStep, labelled
from protolink_bus.engine.script import split
from protolink_bus.errors import DeniedError, OutcomeUnknownError, StepError
from protolink_bus.functions import is_async
from protolink_bus.run import artifacts, outcomes, reattempts, repeats, requests
from protolink_bus.run.budget import charge
from protolink_bus.run.policy import effect_of, strictest
from protolink_bus.run.task import RunningTask
from protolink_bus.tools.tool import ToolTimeoutError

Effect = Callable[[], Awaitable[Any]]


def announce(task: RunningTask, step: OpenStep, action: RunAction, with_payload: bool = True) -> None:
    step.action = action
    if step.key not in task.history.steps:
        payload = {"kind": action.kind, "name": action.name, "payload": action.payload if with_payload else {}}
        if action.capabilities:
            payload["capabilities"] = action.capabilities
        task.steps.emit(step, "action.requested", payload)


def start(
    task: RunningTask,
    step: OpenStep,
    idempotent: bool,
    preview: Effect | None = None,
    resumes: bool = False,
    child_id: str | None = None,
) -> Awaitable[None]:
    """Get leave to run the step's action, pay for it, and store that it starts."""
    is_judged = task.context.limits or task.earlier or task.agent.policy or task.history.unsettled
    if is_judged or step.needs_approval or f"{step.key}/approval" in task.history.steps:
        return _start_with_leave(task, step, idempotent, preview, resumes, child_id)
    return _store_start(task, step, idempotent, resumes, child_id)


async def _start_with_leave(
    task: RunningTask, step: OpenStep, idempotent: bool, preview: Effect | None, resumes: bool, child_id: str | None
) -> None:
    await _authorize(task, step, idempotent, preview)
    if task.earlier and not idempotent:
        await outcomes.wait_for_threads(task, task.earlier.task_ids, lambda _, attempt: attempt.name == step.name)
    if task.context.limits and step.key != HANDLER:
        # An action that has begun in this stay is repeated with no crash between, and so is a new call.
        key = f"{step.key} {step.attempt}" if step.begun else step.key
        await charge(task, key, Usage(steps=1, tool_calls=int(step.action.kind == "tool.call")))
    await _store_start(task, step, idempotent, resumes, child_id)


def _store_start(
    task: RunningTask, step: OpenStep, idempotent: bool, resumes: bool, child_id: str | None
) -> Awaitable[None]:
    step.attempt = f"{task.served.environment.replica[-8:]}{task.history.sequence}"
    payload = {"kind": step.action.kind, "name": step.name, "idempotent": idempotent, "attempt": step.attempt}
    if child_id:
        payload["child_id"] = child_id
        if step.answers:
            payload["answers"] = True
    return task.steps.begin(step, "action.started", payload, not idempotent, resumes)


async def perform(
    task: RunningTask,
    step: OpenStep,
    effect: Effect,
    function: Callable[..., Any],
    idempotent: bool,
    preview: Effect | None = None,
    reconcile: Effect | None = None,
    retry: RetryPolicy | None = None,
) -> Any:
    """Run the step's action. One that was cut short runs again only if that is known to be safe."""
    if len(task.steps.in_flight) > 1:
        await repeats.wait_for_cancels(task, step)
    unknown, abandoned = outcomes.find(task, step, idempotent), task.served.environment.abandoned
    # A thread cannot be stopped, so sync code is never started only to be cancelled.
    resumes = step.resumed and idempotent and unknown is None and is_async(function)
    if step.resumed and unknown is None and (offered := outcomes.offered(task, step)):
        return await outcomes.result_of(offered, step)
    if step.resumed and unknown is None:
        await reattempts.wait(task, step)
    retries = 0
    while True:
        if unknown is not None:
            step.is_unknown = True
            answer = await outcomes.settle(task, step, unknown, reconcile, retries)
            step.is_unknown, retries = False, retries + 1
            if answer.verdict == "result":
                return await outcomes.result_of(answer, step)
            if answer.verdict == "fail" and answer.failure:
                step.begun = True  # so that a refusal from inside it is not taken for the policy's
                raise answer.failure.exception()
            if answer.verdict == "fail":
                raise StepError(answer.reason or f"{step.action.name!r} was settled as failed.")
        if abandoned.running:
            await _make_way(task, step, idempotent)
        await start(task, step, idempotent, preview, resumes)
        try:
            result = await effect()
        except BaseException as error:
            _end_attempt(task, step, idempotent, error)
            if idempotent and task.execution.is_open and not step.cancel and (offered := outcomes.offered(task, step)):
                return await outcomes.result_of(offered, step)
            if isinstance(error, OutcomeUnknownError):
                unknown, step.is_effect = outcomes.Unknown(step.key, step.attempt), False
                continue
            if not (retry and reattempts.plan(task, step, retry, error)):
                raise
        else:
            if task.history.made_in:
                artifacts.keep_only(task, step, step.artifacts or {})
            recorded = record(result, step.returns, step.name)
            return await step.screen(recorded) if step.screen else recorded
        unknown, resumes = None, False
        await reattempts.wait(task, step)


async def _make_way(task: RunningTask, step: OpenStep, idempotent: bool) -> None:
    task.served.environment.abandoned.check_room(step.name)
    if not idempotent:
        base = split(step.key)[0]
        await outcomes.wait_for_threads(task, [task.history.task_id], lambda key, _: split(key)[0] == base)


def _end_attempt(task: RunningTask, step: OpenStep, idempotent: bool, error: BaseException) -> None:
    """After an unknown outcome its artifacts stay, until another attempt takes its place."""
    if step.threads:
        outcomes.abandon(task, step, is_effect=not idempotent)
    made, step.artifacts = step.artifacts or {}, None
    if not task.execution.is_open or task.execution.canceled or isinstance(error, OutcomeUnknownError):
        return
    is_given_up = isinstance(error, ToolTimeoutError) or (step.cancel and isinstance(error, asyncio.CancelledError))
    artifacts.keep_only(task, step, {} if is_given_up else made)


async def _authorize(task: RunningTask, step: OpenStep, idempotent: bool, preview: Effect | None) -> None:
    action, agent, key = step.action, task.agent, f"{step.key}/approval"
    limits = () if step.key == HANDLER else task.context.limits
    effects = [effect_of(limit.permissions, action) for limit in limits if limit.permissions]
    if agent.policy and step.key != HANDLER:
        verdict = agent.policy.evaluate(action, task.context)
        effects.append(await verdict if inspect.isawaitable(verdict) else verdict)
        if effects[-1] not in EFFECTS:
            raise DeniedError(f"The policy gave {effects[-1]!r}, which is none of {', '.join(EFFECTS)}.")
    if step.needs_approval:
        effects.append("require_approval")
    if repeated := _why_a_repeat(task, step, idempotent):
        effects.append("require_approval")
    effect = strictest(effects)
    if effect == "deny":
        requests.withdraw(task, key)
        needs = f" ({', '.join(action.capabilities)})" if action.capabilities else ", which declares no capability"
        raise DeniedError(f"The policy does not allow {action.name!r}{needs}.")
    if effect == "allow" and key not in task.history.steps:  # once asked, a question stands
        return

    async def request() -> tuple[ApprovalRequest, Answer | None]:
        if step.hidden and effects.count("require_approval") > bool(repeated):
            name, kind = next(iter(step.hidden.items()))
            raise DeniedError(
                f"{action.name!r} needs approval, and {name!r} cannot be shown: a {kind} does not show it all."
                " Pass plain values, and bind a client or a connection with functools.partial."
            )
        with labelled("preview"):
            shown = msgspec.structs.replace(action, artifacts=_previews(await preview() if preview else None))
        made = ApprovalRequest(action=shown, **requests.envelope(task, key, action.digest, agent.approval_timeout))
        if repeated:
            made.reason = repeated
        return made, await decide(agent.approval_handler, made, f"the handler of {agent.name}")

    answer = await requests.ask(task, step, key, request)
    if answer.verdict == "expire":
        raise DeniedError(f"Nobody approved {action.name!r} in time.")
    if answer.verdict != "approve" or answer.digest != action.digest:
        by = f" by {answer.decided_by}" if answer.decided_by else ""
        raise DeniedError(f"{action.name!r} was denied{by}{f': {answer.reason}' if answer.reason else '.'}")


def _why_a_repeat(task: RunningTask, step: OpenStep, idempotent: bool) -> str | None:
    action = step.action
    if task.earlier and task.earlier.repeats_effect(step.key, action.kind, action.name, idempotent):
        return "This is a retry, and an earlier attempt has run this, or begun to. It would run again."
    if action.name in task.history.unsettled:
        return "An earlier round gave up on a call of this name, which may have happened. This one may repeat it."
    return None


def _previews(shown: Any) -> list[Artifact]:
    if shown is None:
        return []
    items = shown if isinstance(shown, list) and all(isinstance(each, Artifact) for each in shown) else [shown]
    parts = [each.parts if isinstance(each, Artifact) else [Part.of(each)] for each in items]
    return [Artifact(some, "preview", getattr(each, "name", None)) for each, some in zip(items, parts, strict=True)]
