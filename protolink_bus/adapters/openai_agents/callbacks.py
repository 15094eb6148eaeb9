"""A user's callbacks as recorded steps."""

import inspect
from collections.abc import Awaitable, Callable
from copy import copy
from dataclasses import replace
from typing import Any, TypeVar

from agents import Agent, ModelSettings, RetryDecision, RetryPolicyContext, RunContextWrapper

from protolink_bus.adapters.openai_agents.errors import fatal, step_body
from protolink_bus.adapters.openai_agents.results import Outcome
from protolink_bus.run.run import current_run

T = TypeVar("T")

ORIGINAL = "protolink_original"
"""The attribute by which a copy of an agent knows the user's own."""


def original(value: T) -> T:
    found: T = getattr(value, ORIGINAL, value) if isinstance(value, Agent) else value
    return found


async def call(function: Callable[..., Any], *args: Any) -> Any:
    """A sync callback runs on the loop, as it does in the SDK."""
    result = function(*map(original, args))
    return await result if inspect.isawaitable(result) else result


async def step(name: str, context: RunContextWrapper[Any] | None, function: Callable[..., Any], *args: Any) -> Any:
    outcome = Outcome(context.context if context else None)

    async def body() -> object:
        outcome.begin()
        with step_body():
            return outcome.pack(await call(function, *args))

    return outcome.unpack(await current_run().record(name, body))


def recorded(name: str, function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """For a callback whose first argument is the context, or holds it."""

    async def callback(first: Any, *rest: Any) -> Any:
        context = first if isinstance(first, RunContextWrapper) else getattr(first, "context", None)
        return await step(name, context, function, first, *rest)

    return callback


def condition(name: str, given: Any) -> Any:
    """For an `is_enabled`, which is a bool or a callback."""

    async def decide(*args: Any) -> bool:
        return bool(await call(given, *args))

    return recorded(f"is_enabled {name}", decide) if callable(given) else given


def guardrails(given: list[Any] | None) -> Any:
    return given and [_guardrail(each) for each in given]


def _guardrail(given: Any) -> Any:
    made = copy(given)
    made.name = given.get_name()
    made.guardrail_function = recorded(f"guardrail {made.name}", given.guardrail_function)
    return made


def with_recorded_retries(settings: ModelSettings) -> ModelSettings:
    """An error that comes from the record has no HTTP response, so the policy might judge it otherwise."""
    if settings.retry is None or (policy := settings.retry.policy) is None:
        return settings

    async def ask(context: RetryPolicyContext) -> dict[str, Any]:
        decision = await call(policy, context)
        return dict(vars(decision)) if isinstance(decision, RetryDecision) else {"retry": bool(decision)}

    async def decide(context: RetryPolicyContext) -> RetryDecision:
        decision = RetryDecision(retry=False)
        if not fatal(context.error):
            vars(decision).update(await step("retry policy", None, ask, context))
        return decision

    return replace(settings, retry=replace(settings.retry, policy=decide))
