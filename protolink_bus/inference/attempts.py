"""One reply of one of the library's own models, with its retries."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count

from msgspec.structs import replace

from protolink_bus.errors import ModelError
from protolink_bus.llm import LLM, Reply, Request
from protolink_bus.llm.base import estimate_tokens
from protolink_bus.llm.output import Output
from protolink_bus.run.run import ModelCall, Run

Asked = Request | Callable[[], Awaitable[Request]]
"""A request, or a function that makes it if the call really goes out."""


async def get_reply(
    run: Run,
    llm: LLM,
    asked: Asked,
    output: Output | None = None,
    on_stream: Callable[[list[str]], None] | None = None,
    retries: bool = True,
) -> Reply:
    """With `on_stream`, tokens are sent live, and it is given the list in which each attempt's pieces gather."""

    async def respond(attempt: int, call: ModelCall) -> Reply:
        request = replace(asked if isinstance(asked, Request) else await asked(), meter=call.meter)
        call.estimate_input = partial(estimate_tokens, request.messages)
        if on_stream:
            on_stream(call.text)
        try:
            reply = await (llm.respond(request, call.stream) if on_stream else llm.respond(request))
        except ModelError as error:
            _hold_back_others(llm, error, attempt)
            raise
        if output and not reply.problem and not reply.message.tool_calls:
            # Within the step, since a user's validator may judge otherwise on a resume.
            call.meter.input_tokens, call.meter.output_tokens = reply.input_tokens, reply.output_tokens
            reply.problem = await asyncio.to_thread(output.problem, reply.message.content)
        return reply

    waited, not_before = 0.0, partial(llm._pause.held_until, llm.retry.max_delay)
    for attempt in count(1):
        try:
            return await run.call_model(
                partial(respond, attempt),
                provider=llm.provider,
                model=llm.model,
                price=llm._price(),
                metrics=llm.metrics_enabled,
                not_before=not_before,
            )
        except ModelError as error:
            if not retries or (delay := llm.retry.delay(error, attempt, waited)) is None:
                raise
        waited += delay
        await run.sleep(delay)
    raise AssertionError


def _hold_back_others(llm: LLM, error: ModelError, attempt: int) -> None:
    # After a wait that is too long to sit out, they had better fail at once too.
    is_limited = error.retryable and (error.status == 429 or error.retry_after)
    if is_limited and (wait := llm.retry.wait(error, attempt)) <= llm.retry.deadline:
        llm._pause.begin(wait)
