"""A model whose every call is a step."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, nullcontext
from dataclasses import replace
from typing import Any, cast

from agents import Model, ModelBehaviorError, ModelProvider, ModelResponse, Usage
from agents.items import TResponseStreamEvent
from openai.types.responses import (
    Response,
    ResponseCompletedEvent,
    ResponseOutputItemDoneEvent,
    ResponseTextDeltaEvent,
    ResponseUsage,
)

from protolink_bus.adapters import ModelCall, Options
from protolink_bus.adapters.openai_agents import messages
from protolink_bus.adapters.openai_agents.transcript import Transcript
from protolink_bus.llm import Reply
from protolink_bus.run.run import current_run

_POSITIONAL = ("system_instructions", "input", "model_settings", "tools", "output_schema", "handoffs", "tracing")
_ENDINGS = frozenset({"response.completed", "response.incomplete", "response.failed", "response.error", "error"})


class DurableProvider(ModelProvider):
    def __init__(self, provider: ModelProvider, options: Options, transcript: Transcript | None) -> None:
        self._provider, self._options, self._transcript = provider, options, transcript

    def get_model(self, model_name: str | None) -> Model:
        return DurableModel(self._provider.get_model(model_name), self._options, self._transcript)


class DurableModel(Model):
    """With a `transcript` it speaks for the task, and its tokens go to the caller. A guardrail's must not."""

    def __init__(self, model: Model, options: Options, transcript: Transcript | None) -> None:
        self._model: Model = model._model if isinstance(model, DurableModel) else model
        self._price, self._transcript = options.price, transcript
        for name in _OTHER_METHODS:
            setattr(self, name, getattr(self._model, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_model"), name)

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        return messages.as_response(await self._call(args, kwargs))

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[TResponseStreamEvent]:
        """For a run that a tool streams. Its events come from the record, so that a resume gives the same."""
        reply = await self._call(args, kwargs)
        response, usage = messages.as_response(reply), messages.usage_of(reply)
        if reply.message.content:
            yield ResponseTextDeltaEvent.model_construct(type="response.output_text.delta", delta=reply.message.content)
        for index, item in enumerate(response.output):
            yield ResponseOutputItemDoneEvent.model_construct(
                type="response.output_item.done", item=item, output_index=index
            )
        whole = Response.model_construct(
            id=response.response_id, output=response.output, usage=ResponseUsage.model_construct(**usage)
        )
        end = ResponseCompletedEvent.model_construct(type="response.completed", response=whole)
        yield self.with_turn_decision(end, end_turn=response.end_turn, checkpoint_reason=response.checkpoint_reason)

    async def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Reply:
        model, transcript = self._model, self._transcript
        request = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
        instructions, input = request["system_instructions"], request["input"]

        async def respond(call: ModelCall) -> Reply:
            call.meter.is_sent = True
            call.estimate_input = lambda: len(f"{instructions}{input}") // 4
            if transcript:
                try:
                    return messages.as_reply(await _read(_stream(model, request), call))
                except NotImplementedError:  # a model of the user's own need not stream
                    pass
            return messages.as_reply(await model.get_response(*args, **kwargs))

        if transcript:
            transcript.add_input(input)
        name = getattr(model, "model", None)
        reply = await current_run().call_model(
            respond, provider=type(model).__name__, model=name if isinstance(name, str) else "", price=self._price
        )
        if transcript:
            transcript.add_reply(reply.message)
        return reply


_OTHER_METHODS = [
    name for name in vars(Model) if not name.startswith(("__", "_abc")) and name not in vars(DurableModel)
]
"""By these the SDK asks a model for its defaults and its advice, and has it clean up. The model itself answers."""


def _stream(model: Model, request: dict[str, Any]) -> AsyncIterator[TResponseStreamEvent]:
    """The SDK asks only OpenAI's own server for a stream's usage, and budgets need it from all."""
    if (settings := request["model_settings"]).include_usage is None:
        request = request | {"model_settings": replace(settings, include_usage=True)}
    named = {name: value for name, value in request.items() if name not in _POSITIONAL}
    return model.stream_response(*(request[name] for name in _POSITIONAL), **named)


async def _read(stream: AsyncIterator[TResponseStreamEvent], call: ModelCall) -> ModelResponse:
    items: list[Any] = []
    end: Any = None
    async with aclosing(cast(AsyncGenerator[Any, None], stream)) if hasattr(stream, "aclose") else nullcontext():
        async for event in stream:
            if event.type == "response.output_text.delta":
                call.stream(event.delta)
            elif event.type == "response.output_item.done":
                items.append(event.item)
            elif event.type in _ENDINGS:
                end = event
    response = getattr(end, "response", None)
    usage = _usage(getattr(response, "usage", None))
    call.meter.input_tokens, call.meter.output_tokens = usage.input_tokens, usage.output_tokens
    decision = getattr(end, "_agents_control", None)  # of `Model.with_turn_decision`, which has no public reader
    if response is None or end.type != "response.completed" or getattr(decision, "rejected", False):
        why = getattr(response, "error", None) or getattr(response, "incomplete_details", None)
        ending = f"{end.type}: {why or getattr(end, 'message', '')}" if end else "no final response"
        raise ModelBehaviorError(f"The model's stream ended with {ending}")
    made = ModelResponse([], usage, response.id)
    made.output = response.output or items
    made.end_turn = getattr(decision, "end_turn", None)
    made.checkpoint_reason = getattr(decision, "checkpoint_reason", None)
    return made


def _usage(used: ResponseUsage | None) -> Usage:
    if used is None:
        return Usage(requests=1)
    return Usage(
        requests=1,
        input_tokens=used.input_tokens or 0,
        output_tokens=used.output_tokens or 0,
        input_tokens_details=used.input_tokens_details,
        output_tokens_details=used.output_tokens_details,
    )
