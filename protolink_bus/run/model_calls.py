"""One call of a model, as a journaled step, with its retries."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import msgspec
from msgspec.structs import replace

from protolink_bus.data.context import Usage
from protolink_bus.data.values import to_json
from protolink_bus.engine.branches import OpenStep
from protolink_bus.errors import BusError, ModelError
from protolink_bus.llm import LLM, Reply, Request
from protolink_bus.llm.base import estimate_tokens
from protolink_bus.llm.chat import Meter
from protolink_bus.llm.output import Output
from protolink_bus.run.budget import charge
from protolink_bus.run.task import RunningTask, refuse_in_cleanup

_ONE_CALL = Usage(steps=1, llm_calls=1)
_TOKENS = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens")
_STREAM_INTERVAL = 0.01

Asked = Request | Callable[[], Awaitable[Request]]
"""A request, or a function that makes it if the call really goes out."""


async def call_model(
    task: RunningTask,
    sleep: Callable[[float], Awaitable[None]],
    llm: LLM,
    asked: Asked,
    output: Output | None,
    streamed: list[str] | None,
    retries: bool = True,
) -> Reply:
    """The step's key leaves the request out, so that a recorded reply still counts after the prompt was edited.

    With a list for them in `streamed`, tokens are sent live.
    """
    steps, waited = task.steps, 0.0
    for attempt in count(1):
        work = partial(_attempt, task, llm, asked, output, streamed, attempt)
        try:
            reply = await steps.run(steps.ask("model", "model"), work, "llm.call.completed", "llm.call.failed")
            return msgspec.convert(reply, Reply)
        except ModelError as error:
            if not retries or (delay := llm.retry.delay(error, attempt, waited)) is None:
                raise
        waited += delay
        await sleep(delay)
    raise AssertionError


async def _attempt(
    task: RunningTask,
    llm: LLM,
    asked: Asked,
    output: Output | None,
    streamed: list[str] | None,
    number: int,
    step: OpenStep,
) -> Any:
    refuse_in_cleanup(step, "call a model")
    while due := llm._pause.held_until(llm.retry.max_delay):
        await task.steps.wait(step, f"{step.key}/held", due, "sleep")
    task.steps.at_work(step)
    request = asked if isinstance(asked, Request) else await asked()
    if task.context.limits:
        await charge(task, step.key, _ONE_CALL)
    started: dict[str, Any] = {"provider": llm.provider, "model": llm.model}
    if not llm.metrics_enabled:
        started["metrics"] = False
    elif price := llm._price():
        started["price"] = price
    await task.steps.begin(step, "llm.call.started", started)
    attempt = task.history.steps[step.key].sequence
    request = replace(request, meter=(meter := Meter()))
    step.usage = partial(_used_so_far, request, meter, streamed)
    stream = None if streamed is None else _Stream(task, step, attempt, streamed)
    try:
        try:
            reply = await (llm.respond(request, stream.add) if stream else llm.respond(request))
        finally:
            if stream:
                stream.send()
    except (Exception, asyncio.CancelledError) as error:
        if isinstance(error, ModelError):
            _hold_back_others(llm, error, number)
        if isinstance(error, Exception) and not (meter.input_tokens or meter.characters or streamed):
            step.usage = None  # it never began to answer
        elif task.execution.is_open and (used := step.usage()):
            with suppress(BusError):  # the first error is the one to tell
                await _charge_tokens(task, step, attempt, used["input_tokens"], used["output_tokens"])
        raise
    step.usage = lambda: {name: tokens for name in _TOKENS if (tokens := getattr(reply, name))}
    if task.context.limits:
        await _charge_tokens(task, step, attempt, reply.input_tokens, reply.output_tokens)
    if output and not reply.problem and not reply.message.tool_calls:
        # Within the step, since a user's validator may judge otherwise on a resume.
        reply.problem = await asyncio.to_thread(output.problem, reply.message.content)
    return to_json(reply, "The model's reply")


def _hold_back_others(llm: LLM, error: ModelError, attempt: int) -> None:
    # After a wait that is too long to sit out, they had better fail at once too.
    is_limited = error.retryable and (error.status == 429 or error.retry_after)
    if is_limited and (wait := llm.retry.wait(error, attempt)) <= llm.retry.deadline:
        llm._pause.begin(wait)


def _used_so_far(request: Request, meter: Meter, streamed: list[str] | None) -> dict[str, int]:
    """What the server has reported of a call that was stopped, and an estimate of the rest."""
    if not meter.is_sent:
        return {}
    characters = max(meter.characters, sum(map(len, streamed or ())))
    return {name: tokens for name in _TOKENS if (tokens := getattr(meter, name))} | {
        "input_tokens": meter.input_tokens or estimate_tokens(request.messages),
        "output_tokens": max(meter.output_tokens, math.ceil(characters / 4)),
    }


async def _charge_tokens(task: RunningTask, step: OpenStep, attempt: int, read: int, written: int) -> None:
    await charge(task, f"{step.key} tokens {attempt}", Usage(input_tokens=read, output_tokens=written))


class _Stream:
    """Sends tokens live: the first at once, and those of a fast model in a hundred events a second."""

    def __init__(self, task: RunningTask, step: OpenStep, attempt: int, tokens: list[str]) -> None:
        self._task, self._key, self._attempt = task, step.key, attempt
        self._tokens = step.partial = tokens
        self._sent = self._offset = 0
        self._due: asyncio.Handle | None = None
        tokens.clear()

    def add(self, text: str) -> None:
        if len(self._tokens) == self._sent:
            loop = self._task.served.environment.loop
            self._due = loop.call_later(_STREAM_INTERVAL, self.send) if self._sent else loop.call_soon(self.send)
        self._tokens.append(text)

    def send(self) -> None:
        if self._due:
            self._due.cancel()
        text, self._sent = "".join(self._tokens[self._sent :]), len(self._tokens)
        if text and self._task.execution.is_open:
            self._task.journal.stream({"text": text, "offset": self._offset, "attempt": self._attempt}, self._key)
            self._offset += len(text)
