"""A request to a model as a step, whose tokens are sent live."""

import copy
from collections.abc import AsyncIterable, Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from pydantic_ai import RunContext, exceptions
from pydantic_ai.durable_exec import DurableOperation
from pydantic_ai.messages import ModelMessage, ModelResponse, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from protolink_bus.adapters.pydantic_ai.messages import NATIVE, from_response, to_response
from protolink_bus.adapters.pydantic_ai.state import run_of, state
from protolink_bus.llm import Reply
from protolink_bus.run.run import ModelCall, current_run

_call: ContextVar[ModelCall] = ContextVar("the model call under way")
_AROUND = f"{NATIVE}.result"
"""In `native`: the rest of an operation's result, if that is more than the response."""


async def call_model(
    operation: DurableOperation[Any, Any, Any], params: Any, body: Callable[[], Awaitable[Any]]
) -> Any:
    ctx, codec = params.run_context, operation.result_codec

    async def respond(call: ModelCall) -> Reply:
        call.meter.is_sent = True
        call.estimate_input = lambda: len(str(getattr(params, "messages", ""))) // 4
        token = _call.set(call)
        try:
            result = await body()
        finally:
            _call.reset(token)
        if isinstance(result, ModelResponse):
            return _reply(result)
        reply, around = _reply(result.response), codec.dump(result)
        assert isinstance(around, dict) and reply.message.native
        reply.message.native[_AROUND] = around | {"response": {"parts": []}}
        return reply

    name = getattr(operation.operation_id, "model_name", "")
    provider = ctx.model.system if ctx.model.model_name == name else ""
    run = run_of(ctx)
    run.check_budget()
    try:
        step = current_run().call_model(respond, provider=provider, model=name, price=state.get().options.price)
        message = (await run.charged(step)).message
    except exceptions.ModelAPIError as error:
        raise _with_its_status(error) from error.__cause__
    if (around := (message.native or {}).get(_AROUND)) is None:
        return to_response(message)
    result = codec.load(around)
    result.response = to_response(message)
    return result


def _reply(response: ModelResponse) -> Reply:
    """A `FallbackModel` has also paid for the responses that it rejected."""
    used = [response.usage, *(each.usage for each in response.failed_attempts or () if each.usage)]
    return Reply(
        from_response(response),
        input_tokens=sum(each.input_tokens for each in used),
        output_tokens=sum(each.output_tokens for each in used),
        cached_tokens=sum(each.cache_read_tokens for each in used),
        cache_write_tokens=sum(each.cache_write_tokens for each in used),
    )


def _with_its_status(error: exceptions.ModelAPIError) -> exceptions.ModelAPIError:
    """The class of an HTTP error goes by the name of its category, so its record comes back as that category."""
    if isinstance(error, exceptions.ModelHTTPError) or not hasattr(error, "status_code"):
        return error
    category: Any = type(error)
    try:
        made = exceptions.ModelHTTPError.for_category(category, status_code=error.status_code, model_name="")
    except TypeError:
        return error
    made.args, made.__dict__ = error.args, vars(error)
    return made


async def send_tokens(ctx: RunContext[Any] | None, events: AsyncIterable[Any]) -> None:
    call = _call.get(None)
    async for event in events:
        if call is None:
            continue
        if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
            call.stream(event.delta.content_delta)
        elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart) and event.part.content:
            call.stream(event.part.content)


class _Streaming(WrapperModel):
    """Streams a request that the run has made in one piece. That spares the run its own work on each token."""

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        async with self.wrapped.request_stream(messages, model_settings, model_request_parameters) as stream:
            await send_tokens(None, stream)
        return stream.get()


def streaming(model: Model) -> Model | None:
    """The model to send a request with, if that is another. Outside the step no request is sent."""
    if _call.get(None) is None or not state.get().streams:
        return None
    if isinstance(model, FallbackModel):  # which could not leave a stream of its own for the next model
        model = copy.copy(model)
        model.models = [streaming(each) or each for each in model.models]
        return model
    return _Streaming(model) if _can_stream(model) else None


def _can_stream(model: Model) -> bool:
    """Not a class that has a `request` of its own and no stream to go with it."""
    kind = next(each for each in type(model).__mro__ if {"request", "request_stream"} & vars(each).keys())
    if "request_stream" not in vars(kind) or isinstance(model, FallbackModel):
        return False
    if isinstance(model, WrapperModel):
        return _can_stream(model.wrapped)
    return not isinstance(model, FunctionModel) or model.stream_function is not None
