"""One call of a model, as a journaled step: its budget, its usage and its live tokens."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

import msgspec

from protolink_bus.data.context import Usage
from protolink_bus.data.values import to_json
from protolink_bus.engine.branches import OpenStep, working_for
from protolink_bus.errors import BusError, UsageError
from protolink_bus.llm import Reply, Request
from protolink_bus.llm.chat import Meter
from protolink_bus.run import model_hooks
from protolink_bus.run.budget import charge
from protolink_bus.run.hooking import Bind, Passage
from protolink_bus.run.task import RunningTask, refuse_in_cleanup

_ONE_CALL = Usage(steps=1, llm_calls=1)
_TOKENS = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens")
_STREAM_INTERVAL = 0.01


class _Hooks(NamedTuple):
    before: Passage
    after: Passage


class ModelCall:
    """A model call in progress. If it ends with no reply, `meter` and `text` say what it has used."""

    def __init__(self, task: RunningTask, step: OpenStep, hooks: _Hooks | None) -> None:
        self._task, self._step, self._key, self._hooks = task, step, step.key, hooks
        self._is_held = step.screen is not None
        """Until `after_model` has seen the reply, none of its text is sent or kept."""
        self._held = 0
        """How many characters were held back."""
        self._attempt = task.history.steps[step.key].sequence
        self.meter = Meter()
        self.text: list[str] = []
        """The pieces that were streamed."""
        self.estimate_input: Callable[[], int] = int
        """Estimates the input tokens of a call that was stopped before its server had reported any."""
        self._sent = self._offset = 0
        self._due: asyncio.Handle | None = None

    def stream(self, text: str) -> None:
        """Stream the next piece of the reply. The first is sent at once, and the rest in up to 100 events a second."""
        if self._is_held:
            self._held += len(text)
            return
        if len(self.text) == self._sent:
            loop = self._task.served.environment.loop
            self._due = loop.call_later(_STREAM_INTERVAL, self._send) if self._sent else loop.call_soon(self._send)
        self.text.append(text)

    def made_here(self) -> None:
        """Call this where a framework makes its HTTP request, if that is outside `respond`.

        Otherwise the HTTP client's timers and asyncio tasks are recorded as if they were the handler's.
        """
        working_for.set(self._step)

    async def _before(self, request: Request) -> Request:
        return await model_hooks.before_model(self._hooks.before, request) if self._hooks else request

    async def _after(self, reply: Reply, streams: bool) -> Reply:
        if not (self._hooks and self._is_held):
            return reply
        for name in _TOKENS:  # they are spent, whatever the hook does
            setattr(self.meter, name, getattr(reply, name))
        reply = await model_hooks.after_model(self._hooks.after, reply)
        self._is_held = False
        if streams and not reply.problem:
            self.stream(reply.message.content)
        return reply

    def _send(self) -> None:
        if self._due:
            self._due.cancel()
        text, self._sent = "".join(self.text[self._sent :]), len(self.text)
        if text and self._task.execution.is_open:
            self._task.journal.stream({"text": text, "offset": self._offset, "attempt": self._attempt}, self._key)
            self._offset += len(text)

    @property
    def _has_begun_to_answer(self) -> bool:
        return bool(self.meter.input_tokens or self.meter.characters or self.text or self._held)

    def _used(self) -> dict[str, int]:
        """What the server has reported, and an estimate of the rest."""
        meter = self.meter
        if not (meter.is_sent or self._has_begun_to_answer):
            return {}
        characters = max(meter.characters, self._held, sum(map(len, self.text)))
        return _tokens(meter) | {
            "input_tokens": meter.input_tokens or self.estimate_input(),
            "output_tokens": max(meter.output_tokens, math.ceil(characters / 4)),
        }


Respond = Callable[[ModelCall], Awaitable[Reply]]


async def call_model(
    task: RunningTask,
    bind: Bind,
    respond: Respond,
    started: Mapping[str, Any],
    not_before: Callable[[], datetime | None] | None,
) -> Reply:
    """The step's key leaves the request out, so that a recorded reply still counts after the prompt was edited."""
    steps, hooks = task.steps, None
    step = steps.ask("model", "model")
    if task.agent._hooks:
        hooks = _Hooks(Passage(task, step, bind, "before_model"), Passage(task, step, bind, "after_model"))
        step.screen = partial(_screen, hooks.after) if hooks.after.hooks else None

    async def work(step: OpenStep) -> Any:
        refuse_in_cleanup(step, "call a model")
        while not_before and (due := not_before()):
            await steps.wait(step, f"{step.key}/held", due, "sleep")
        steps.at_work(step)
        if task.context.limits:
            await charge(task, step.key, _ONE_CALL)
        await steps.begin(step, "llm.call.started", dict(started))
        return to_json(await _attempt(task, step, respond, hooks), "The model's reply")

    reply = await steps.run(step, work, "llm.call.completed", "llm.call.failed")
    return msgspec.convert(reply, Reply)


async def _screen(after: Passage, recorded: Any) -> Any:
    return to_json(await model_hooks.after_model(after, msgspec.convert(recorded, Reply)), "The model's reply")


async def _attempt(task: RunningTask, step: OpenStep, respond: Respond, hooks: _Hooks | None) -> Reply:
    call = ModelCall(task, step, hooks)
    step.usage, step.partial = call._used, call.text
    try:
        try:
            reply = await respond(call)
            if hooks and isinstance(reply, Reply):  # a loop of the user's own knows nothing of hooks
                reply = await call._after(reply, streams=bool(call._held))
        finally:
            call._send()
    except (Exception, asyncio.CancelledError) as error:
        if isinstance(error, Exception) and not call._has_begun_to_answer:
            step.usage = None
        elif task.execution.is_open and (used := call._used()):
            with suppress(BusError):  # the first error is the one to tell
                await _charge_tokens(task, call, used["input_tokens"], used["output_tokens"])
        raise
    if not isinstance(reply, Reply):
        raise UsageError(f"The function of run.call_model must return a Reply, not a {type(reply).__name__}.")
    step.usage = lambda: _tokens(reply)
    if task.context.limits:
        await _charge_tokens(task, call, reply.input_tokens, reply.output_tokens)
    return reply


def _tokens(source: Meter | Reply) -> dict[str, int]:
    return {name: tokens for name in _TOKENS if (tokens := getattr(source, name))}


async def _charge_tokens(task: RunningTask, call: ModelCall, read: int, written: int) -> None:
    await charge(task, f"{call._key} tokens {call._attempt}", Usage(input_tokens=read, output_tokens=written))
