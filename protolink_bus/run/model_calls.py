"""One call of a model, as a journaled step, with its retries."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from typing import Any

import msgspec

from protolink_bus.data.context import Usage
from protolink_bus.data.values import to_json
from protolink_bus.engine.branches import OpenStep
from protolink_bus.errors import ModelError
from protolink_bus.llm import LLM, Reply, Request
from protolink_bus.llm.output import Output
from protolink_bus.run.budget import charge
from protolink_bus.run.task import RunningTask, refuse_in_cleanup

_ONE_CALL = Usage(steps=1, llm_calls=1)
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
) -> Reply:
    """The step's key leaves the request out, so that a recorded reply still counts after the prompt was edited.

    With a list for them in `streamed`, tokens are sent live.
    """
    steps, waited = task.steps, 0.0
    work = partial(_attempt, task, llm, asked, output, streamed)
    for attempt in count(1):
        try:
            reply = await steps.run(steps.ask("model", "model"), work, "llm.call.completed", "llm.call.failed")
            return msgspec.convert(reply, Reply)
        except ModelError as error:
            if (delay := llm.retry.delay(error, attempt, waited)) is None:
                raise
        waited += delay
        await sleep(delay)
    raise AssertionError


async def _attempt(
    task: RunningTask, llm: LLM, asked: Asked, output: Output | None, streamed: list[str] | None, step: OpenStep
) -> Any:
    refuse_in_cleanup(step, "call a model")
    task.steps.at_work(step)
    request = asked if isinstance(asked, Request) else await asked()
    if task.context.limits:
        await charge(task, step.key, _ONE_CALL)
    started: dict[str, Any] = {"provider": llm.provider, "model": llm.model}
    if not llm.metrics_enabled:
        started["metrics"] = False
    elif llm.input_cost_per_million or llm.output_cost_per_million:
        prices = {"input": llm.input_cost_per_million, "output": llm.output_cost_per_million}
        started["price"] = prices | {"currency": llm.currency}
    await task.steps.begin(step, "llm.call.started", started)
    attempt = task.history.steps[step.key].sequence
    if streamed is None:
        reply = await llm.respond(request)
    else:
        stream = _Stream(task, step, attempt, streamed)
        try:
            reply = await llm.respond(request, stream.add)
        finally:
            stream.send()
    if task.context.limits:
        spent = Usage(input_tokens=reply.input_tokens, output_tokens=reply.output_tokens)
        await charge(task, f"{step.key} tokens {attempt}", spent)
    if output and not reply.problem and not reply.message.tool_calls:
        # Within the step, since a user's validator may judge otherwise on a resume.
        reply.problem = await asyncio.to_thread(output.problem, reply.message.content)
    return to_json(reply, "The model's reply")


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
