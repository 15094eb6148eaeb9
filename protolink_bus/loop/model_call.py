"""One call of a model, as a journaled step, with its retries."""

from functools import partial
from itertools import count
from typing import Any

import msgspec

from protolink_bus.data.context import Usage
from protolink_bus.data.values import plain
from protolink_bus.errors import ModelError
from protolink_bus.llm import LLM, Reply, Request
from protolink_bus.runtime.budget import charge
from protolink_bus.runtime.execution import Execution
from protolink_bus.runtime.steps import Step

_ONE_CALL = Usage(steps=1, llm_calls=1)


async def call_model(execution: Execution, llm: LLM, request: Request) -> Reply:
    """The step's key leaves the request out, so that a recorded reply still counts after the prompt was edited."""
    steps, waited = execution.steps, 0.0
    work = partial(_attempt, execution, llm, request)
    for attempt in count(1):
        try:
            reply = await steps.run(steps.key("model"), "model", work, "llm.call.completed", "llm.call.failed")
            return msgspec.convert(reply, Reply)
        except ModelError as error:
            if (delay := llm.retry.delay(error, attempt, waited)) is None:
                raise
        waited += delay
        await execution.run.sleep(delay)
    raise AssertionError


async def _attempt(execution: Execution, llm: LLM, request: Request, step: Step) -> Any:
    if execution.context.limits:
        await charge(execution, step.key, _ONE_CALL)
    attempt = execution.history.sequence + 1
    await execution.steps.begin(step, "llm.call.started", {"provider": llm.provider, "model": llm.model})
    stream = _Stream(execution, step, attempt)
    try:
        reply = await llm.respond(request, stream.add)
    finally:
        stream.send()
    if execution.context.limits:
        spent = Usage(input_tokens=reply.input_tokens, output_tokens=reply.output_tokens)
        await charge(execution, f"{step.key} tokens {attempt}", spent)
    return plain(reply, "The model's reply")


class _Stream:
    """Sends tokens live. Those that come in one turn of the loop go as one event."""

    def __init__(self, execution: Execution, step: Step, attempt: int) -> None:
        self._execution, self._key, self._attempt = execution, step.key, attempt
        self._tokens = step.partial = []
        self._sent = self._offset = 0

    def add(self, text: str) -> None:
        if len(self._tokens) == self._sent:
            self._execution.host.loop.call_soon(self.send)
        self._tokens.append(text)

    def send(self) -> None:
        text, self._sent = "".join(self._tokens[self._sent :]), len(self._tokens)
        if text and not self._execution.closed:
            self._execution.writer.stream({"text": text, "offset": self._offset, "attempt": self._attempt}, self._key)
            self._offset += len(text)
