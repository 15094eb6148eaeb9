"""One reply of the library's own models, with its hooks, its retries and its fallback."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial

from msgspec.structs import replace

from protolink_bus.data.ids import now
from protolink_bus.errors import ModelError
from protolink_bus.inference.lineup import Candidate, Lineup
from protolink_bus.inference.offers import permitted, refuse_withdrawn
from protolink_bus.llm import LLM, Reply, Request
from protolink_bus.llm.base import estimate_tokens
from protolink_bus.llm.errors import HeldBackError
from protolink_bus.llm.fallback import models_of
from protolink_bus.llm.output import Output
from protolink_bus.run.run import ModelCall, Run

Asked = Request | Callable[[], Awaitable[Request]]
"""A request, or a function that makes it if the call really goes out."""
_FALLBACK = "protolink-fallback"
"""Guards the steps that follow a failure, for the tasks that met one before their agent had a backup."""


async def get_reply(
    run: Run,
    llm: LLM,
    asked: Asked,
    output: Output | None = None,
    on_stream: Callable[[list[str]], None] | None = None,
    retries: bool = True,
) -> Reply:
    """With `on_stream`, tokens are sent live, and it is given the list in which each attempt's pieces gather."""

    async def respond(candidate: Candidate, call: ModelCall) -> Reply:
        request = whole = permitted(run, asked if isinstance(asked, Request) else await asked())
        if call._hooks:
            request = await call._before(request)
        if on_stream:
            on_stream(call.text)
        reply = await _send(candidate, request, call, streams=on_stream is not None)
        if call._hooks:
            reply = refuse_withdrawn(await call._after(reply, streams=on_stream is not None), whole, request)
        if output and not reply.problem and not reply.message.tool_calls:
            # Within the step, since a user's validator may judge otherwise on a resume.
            call.meter.input_tokens, call.meter.output_tokens = reply.input_tokens, reply.output_tokens
            reply.problem = await asyncio.to_thread(output.problem, reply.message.content)
        return reply

    lineup = Lineup(models := models_of(llm), retries)
    while True:
        model = lineup.current.llm
        try:
            return await run.call_model(
                partial(respond, lineup.current),
                provider=model.provider,
                model=model.model,
                price=model._price(),
                metrics=model.metrics_enabled,
                not_before=partial(_held_until, model, lineup),
                backup=lineup.current.is_backup,
            )
        except ModelError as error:
            if len(models) > 1 and not run.patched(_FALLBACK):
                lineup.drop_backups()
            wait = lineup.after(error)
        if wait is not None:
            await run.sleep(wait)


async def _send(candidate: Candidate, request: Request, call: ModelCall, streams: bool) -> Reply:
    llm, request = candidate.llm, replace(request, meter=call.meter)
    if candidate.is_twin:
        request.messages = [each.without(["reasoning"]) for each in request.messages]
    call.estimate_input = partial(estimate_tokens, request.messages)
    try:
        reply = await (llm.respond(request, call.stream) if streams else llm.respond(request))
    except ModelError as error:
        _hold_back_others(llm, error, candidate.failures + 1)
        raise
    return replace(reply, message=reply.message.without(["reasoning"])) if candidate.is_twin else reply


def _held_until(llm: LLM, lineup: Lineup) -> datetime | None:
    """Only this process knows of a hold. So to go on to another model, the step fails, which a resume sees too."""
    due = llm._pause.held_until(llm.retry.max_delay)
    if due and lineup.has_choice:
        left = max((due - now()).total_seconds(), 0)
        raise HeldBackError(
            f"{llm.provider}:{llm.model} is held back by a rate limit.", retryable=True, retry_after=left
        )
    return due


def _hold_back_others(llm: LLM, error: ModelError, attempt: int) -> None:
    # After a wait that is too long to sit out, they had better fail at once too.
    is_limited = error.retryable and (error.status == 429 or error.retry_after)
    if is_limited and (wait := llm.retry.wait(error, attempt)) <= llm.retry.deadline:
        llm._pause.begin(wait)
