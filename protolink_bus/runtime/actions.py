"""A side effect's way from request to result: policy, approval, budget, and what to do if it was cut short."""

import inspect
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import msgspec

from protolink_bus.background import log
from protolink_bus.data.content import Artifact, Part
from protolink_bus.data.context import EFFECTS, Usage
from protolink_bus.data.ids import now
from protolink_bus.data.requests import Answer, ApprovalDecision, ApprovalRequest, RunAction, UnknownOutcome
from protolink_bus.data.values import to_json
from protolink_bus.errors import DeniedError, OutcomeUnknownError, StepError, UsageError
from protolink_bus.runtime import requests
from protolink_bus.runtime.budget import charge
from protolink_bus.runtime.policy import effect_of, strictest
from protolink_bus.runtime.steps import Step
from protolink_bus.tools.tool import RETRY, call_function

if TYPE_CHECKING:
    from protolink_bus.runtime.execution import Execution

Effect = Callable[[], Awaitable[Any]]

OFFER_GRACE = timedelta(seconds=1)
"""A replaced worker may still hold the result of an interrupted action. It has this long before a person is asked."""


def announce(execution: "Execution", step: Step, action: RunAction, with_payload: bool = True) -> None:
    step.action = action
    if step.key not in execution.history.steps:
        payload = {"kind": action.kind, "name": action.name, "payload": action.payload if with_payload else {}}
        if action.capabilities:
            payload["capabilities"] = action.capabilities
        execution.emit("action.requested", payload, step.key)


async def start(
    execution: "Execution", step: Step, idempotent: bool, preview: Effect | None = None, **more: Any
) -> None:
    """Get leave to run the step's action, pay for it, and store that it starts."""
    action, limits = step.action, execution.context.limits
    if limits or execution.reuse or execution.host.agent.policy or f"{step.key}/approval" in execution.history.steps:
        await _authorize(execution, step, preview)
    if limits:
        # An action that has begun in this stay is repeated with no crash between, and so is a new call.
        key = f"{step.key} {step.attempt}" if step.begun else step.key
        await charge(execution, key, Usage(steps=1, tool_calls=int(action.kind == "tool.call")))
    step.attempt = f"{execution.host.replica[-8:]}{execution.history.sequence}"
    step.pinned, step.begun = not idempotent, False
    payload = {"kind": action.kind, "name": action.name, "idempotent": idempotent, "attempt": step.attempt, **more}
    await execution.steps.begin(step, "action.started", payload)


async def perform(
    execution: "Execution",
    step: Step,
    effect: Effect,
    idempotent: bool,
    preview: Effect | None = None,
    reconcile: Effect | None = None,
) -> Any:
    """Run the step's action. One that was cut short runs again only if that is known to be safe."""
    earlier = execution.history.started.get(step.key)
    unknown = earlier["attempt"] if earlier and not (idempotent and earlier["idempotent"]) else None
    while True:
        if unknown is not None:
            answer = await _settle(execution, step, unknown, reconcile, interrupted=not step.begun)
            if answer.verdict == "result":
                return answer.value
            if answer.verdict == "fail":
                raise StepError(answer.reason or f"{step.action.name!r} was settled as failed.")
        await start(execution, step, idempotent, preview)
        try:
            result = await effect()
        except OutcomeUnknownError:
            unknown, step.pinned = step.attempt, False
        else:
            return to_json(result, f"{step.action.name!r} ran, but its result")


async def _authorize(execution: "Execution", step: Step, preview: Effect | None) -> None:
    action, agent, key = step.action, execution.host.agent, f"{step.key}/approval"
    effects = [effect_of(limit.permissions, action) for limit in execution.context.limits if limit.permissions]
    if agent.policy:
        verdict = agent.policy.evaluate(action, execution.context)
        effects.append(await verdict if inspect.isawaitable(verdict) else verdict)
        if effects[-1] not in EFFECTS:
            raise DeniedError(f"The policy gave {effects[-1]!r}, which is none of {', '.join(EFFECTS)}.")
    if repeated := execution.reuse and execution.reuse.repeats_effect(step.key, action.kind, action.name):
        effects.append("require_approval")
    effect = strictest(effects)
    if effect == "deny":
        requests.withdraw(execution, key)
        needs = f" ({', '.join(action.capabilities)})" if action.capabilities else ", which declares no capability"
        raise DeniedError(f"The policy does not allow {action.name!r}{needs}.")
    if effect == "allow" and key not in execution.history.steps:  # once asked, a question stands
        return

    async def request() -> tuple[ApprovalRequest, Answer | None]:
        shown = msgspec.structs.replace(action, artifacts=_previews(await preview() if preview else None))
        made = ApprovalRequest(action=shown, **requests.envelope(execution, key, action.digest, agent.approval_timeout))
        if repeated:
            made.reason = "This is a retry, and the earlier task has run this already. It would run again."
        return made, await decide(agent.approval_handler, made, f"the handler of {agent.name}")

    answer = await requests.ask(execution, key, request)
    if answer.verdict == "expire":
        raise DeniedError(f"Nobody approved {action.name!r} in time.")
    if answer.verdict != "approve" or answer.digest != action.digest:
        by = f" by {answer.decided_by}" if answer.decided_by else ""
        raise DeniedError(f"{action.name!r} was denied{by}{f': {answer.reason}' if answer.reason else '.'}")


async def decide(handler: Callable[..., Any] | None, request: ApprovalRequest, who: str) -> Answer | None:
    """An approval handler's answer. None leaves the request to a person."""
    # It gets a copy: what it might change is not what would run.
    copy = handler and msgspec.convert(to_json(request, "The request"), ApprovalRequest)
    decision = handler and await call_function(handler, copy)
    if decision is None:
        return None
    if isinstance(decision, bool):
        decision = ApprovalDecision(decision)
    if not isinstance(decision, ApprovalDecision):
        raise UsageError(f"An approval handler returns a bool, an ApprovalDecision or None, not {decision!r}.")
    verdict: Any = "approve" if decision.approved is True else "deny"
    return Answer(request.id, request.digest, verdict, reason=decision.reason, decided_by=decision.decided_by or who)


def _previews(shown: Any) -> list[Artifact]:
    if shown is None:
        return []
    items = shown if isinstance(shown, list) and all(isinstance(each, Artifact) for each in shown) else [shown]
    parts = [each.parts if isinstance(each, Artifact) else [Part.of(each)] for each in items]
    return [Artifact(some, "preview", getattr(each, "name", None)) for each, some in zip(items, parts, strict=True)]


async def _settle(
    execution: "Execution", step: Step, attempt: str, reconcile: Effect | None, interrupted: bool
) -> Answer:
    key, action = requests.outcome_key(step.key, attempt), step.action
    if interrupted and key not in execution.history.steps:
        await execution.steps.wait(key, now() + OFFER_GRACE)

    async def request() -> tuple[UnknownOutcome, Answer | None]:
        fields = requests.envelope(execution, key, action.digest)
        made = UnknownOutcome(action=action, idempotency_key=execution.idempotency_key(step), **fields)
        if reconcile is None:
            return made, None
        try:
            found = await reconcile()
            if found is RETRY:
                return made, Answer(made.id, made.digest, "retry", decided_by="reconcile")
            return made, Answer(made.id, made.digest, "result", to_json(found, "The result"), decided_by="reconcile")
        except Exception as error:  # it could not tell either
            if not isinstance(error, OutcomeUnknownError):
                log().warning("reconcile failed", task=made.task_id, tool=action.name, cause=type(error).__name__)
            return made, None

    return await requests.ask(execution, key, request)
