"""What every model has in common."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any, TypedDict, Unpack

from msgspec.structs import replace

from protolink_bus.backoff import RetryPolicy
from protolink_bus.data.ids import now
from protolink_bus.data.surrogates import mend
from protolink_bus.errors import UsageError, suggest
from protolink_bus.llm.actions import action_schema, as_text, instruct, schema_instruction
from protolink_bus.llm.chat import ChatMessage, Reply, Request
from protolink_bus.llm.errors import ToolsUnsupportedError
from protolink_bus.llm.lenient_json import dump
from protolink_bus.llm.parser import check_native, parse_reply
from protolink_bus.llm.pause import Pause
from protolink_bus.llm.per_loop import PerLoop
from protolink_bus.llm.tokens import TokenFilter
from protolink_bus.options import check_count

OnToken = Callable[[str], None]


class Options(TypedDict, total=False):
    """What every model takes."""

    model_params: Mapping[str, Any]
    supports_tool_calling: bool | None
    max_parse_failures: int
    context_window: int | None
    max_concurrency: int | None
    retry: RetryPolicy
    metrics_enabled: bool
    input_cost_per_million: float
    output_cost_per_million: float
    cached_cost_per_million: float
    cache_write_cost_per_million: float
    currency: str


class LLM(ABC):
    """A language model. To add your own, subclass this and write `generate`."""

    provider: str = "custom"
    model: str = ""
    model_params: Mapping[str, Any] = {}
    """Sent with every request, under the provider's own names."""
    supports_tool_calling: bool | None = None
    """Whether to use native tool calling. False uses JSON actions in the prompt, and None detects it."""
    max_parse_failures: int = 3
    context_window: int | None = None
    """In tokens, if known."""
    max_concurrency: int | None = None
    retry: RetryPolicy = RetryPolicy()
    metrics_enabled: bool = True
    input_cost_per_million: float = 0
    output_cost_per_million: float = 0
    cached_cost_per_million: float | None = None
    cache_write_cost_per_million: float | None = None
    currency: str = "USD"
    """The currency of the token prices. Each call's events record the prices, and the dashboard adds up the costs."""

    _cache_rates = (1.0, 1.0)
    """What reading and writing the cache cost by default, as multiples of the input's price."""
    _slots: PerLoop[asyncio.Semaphore] | None = None
    _users: PerLoop[set[object]] | None = None

    def __init__(self, model: str | None = None, **options: Unpack[Options]) -> None:
        self.model = model or self.model
        check_names(self.provider, options, Options)
        for name, value in options.items():
            if name in ("context_window", "max_concurrency") and value is not None:
                check_count(name, value)
            if name == "max_parse_failures":
                check_count(name, value, least=0)
            if name == "model_params" and not isinstance(value, Mapping):
                raise UsageError(f"model_params must be a dict, not a {type(value).__name__}.")
            if name.endswith("_per_million") and not (isinstance(value, int | float) and 0 <= value < float("inf")):
                raise UsageError(f"{name} must be a number, 0 or more, not {value!r}.")
            if name == "retry" and not isinstance(value, RetryPolicy):
                raise UsageError(f"retry must be a RetryPolicy, not {value!r}.")
            setattr(self, name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({f'{self.provider}:{self.model}'!r})"

    @abstractmethod
    async def generate(self, request: Request, on_token: OnToken | None) -> Reply:
        """Call the model once, passing its text to `on_token` as it comes. Raises `ModelError`."""

    async def respond(self, request: Request, on_token: OnToken | None = None) -> Reply:
        """Make one attempt at a reply. Any calls are in `tool_calls`, whether or not the model has native tools."""
        if (limit := self.max_concurrency) is None:
            return await self._send(request, on_token)
        if self._slots is None:
            self._slots = PerLoop(lambda: asyncio.Semaphore(limit))
        refusals = self._pause.refusals
        async with self._slots.get():
            # A 429 may have come while this call stood in line.
            while self._pause.refusals != refusals and (due := self._pause.held_until(self.retry.max_delay)):
                await asyncio.sleep((due - now()).total_seconds())
            return await self._send(request, on_token)

    async def aclose(self) -> None:  # noqa: B027
        """Close this event loop's connections. The model can still be used afterwards."""

    @cached_property
    def _pause(self) -> Pause:
        return Pause()

    def _price(self) -> dict[str, Any] | None:
        """For a million tokens. The cache's prices are left out where they are the input's."""
        usual = self.input_cost_per_million
        price: dict[str, Any] = {"input": usual, "output": self.output_cost_per_million}
        given = {"cached": self.cached_cost_per_million, "cache_write": self.cache_write_cost_per_million}
        for (name, cost), rate in zip(given.items(), self._cache_rates, strict=True):
            if (cost := usual * rate if cost is None else cost) != usual:
                price[name] = cost
        return price | {"currency": self.currency} if any(price.values()) else None

    @asynccontextmanager
    async def _in_use(self) -> AsyncIterator[None]:
        """The last to leave closes it, so that a worker that stops cuts off no other's calls."""
        self._users = self._users or PerLoop(set)
        users = self._users.get()
        users.add(user := object())
        try:
            yield
        finally:
            users.remove(user)
            if not users:
                await self.aclose()

    async def _send(self, request: Request, on_token: OnToken | None) -> Reply:
        if request.meter:
            request.meter.is_sent = True
        refusals = self._pause.refusals
        reply = await self._attempt(request, on_token)
        self._pause.lift(refusals)
        return reply

    async def _attempt(self, request: Request, on_token: OnToken | None) -> Reply:
        if self.supports_tool_calling is not False:
            try:
                return await self._ask(request, on_token, json_actions=False)
            except ToolsUnsupportedError:
                if self.supports_tool_calling or not request.tools:
                    raise
                self.supports_tool_calling = False
        return await self._ask(request, on_token, json_actions=True)

    async def _ask(self, request: Request, on_token: OnToken | None, *, json_actions: bool) -> Reply:
        if json_actions:
            schema = action_schema(request) if request.tools else request.output_schema
            sent = Request(as_text(request), (), schema, request.call_number, request.meter)
        else:
            sent = replace(request, messages=list(request.messages))
            # Also where the API takes the schema: most servers enforce it without showing it to the model.
            if request.output_schema is not None:
                instruct(sent.messages, schema_instruction(request.output_schema))

        tokens = on_token and TokenFilter(on_token, json_actions=json_actions, has_tools=bool(request.tools))
        raw = await self.generate(sent, tokens.feed if tokens else None)
        raw = replace(raw, message=replace(raw.message, content=mend(raw.message.content)))
        if raw.problem:
            reply = Reply(ChatMessage("assistant", raw.message.content), problem=raw.problem)
        else:
            reply = parse_reply(raw.message.content, request) if json_actions else check_native(raw.message, request)
        # A server that reports no usage must not make a token budget endless.
        reply.input_tokens = raw.input_tokens or estimate_tokens(sent.messages)
        reply.output_tokens = raw.output_tokens or estimate_tokens([raw.message])
        reply.cached_tokens, reply.cache_write_tokens = raw.cached_tokens, raw.cache_write_tokens
        if tokens:
            tokens.finish(reply)
        return reply


def check_names(provider: str, options: Mapping[str, object], known: type) -> None:
    for name in options.keys() - known.__annotations__.keys():
        hint = suggest(name, known.__annotations__)
        raise UsageError(f"{provider} has no option {name!r}.{hint} Sampling settings go in model_params.")


def estimate_tokens(messages: list[ChatMessage]) -> int:
    return sum([len(m.content) + (len(dump(m.tool_calls)) if m.tool_calls else 0) for m in messages]) // 4 + 1
