"""What every model has in common."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, Unpack

from protolink_bus.errors import UsageError, suggest
from protolink_bus.llm.chat import Reply, Request
from protolink_bus.llm.per_loop import PerLoop
from protolink_bus.llm.retry import RetryPolicy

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


class LLM(ABC):
    """A language model. To add your own, subclass this and write `generate`."""

    provider: str = "custom"
    model: str = ""
    model_params: Mapping[str, Any] = {}
    """Sent with every request, under the provider's own names."""
    supports_tool_calling: bool | None = None
    """False gives the model JSON actions in place of native tools. None finds out."""
    max_parse_failures: int = 3
    context_window: int | None = None
    """In tokens, if known."""
    max_concurrency: int | None = None
    retry: RetryPolicy = RetryPolicy()
    metrics_enabled: bool = True

    _slots: PerLoop[asyncio.Semaphore] | None = None

    def __init__(self, model: str | None = None, **options: Unpack[Options]) -> None:
        self.model = model or self.model
        for name, value in options.items():
            if name not in Options.__annotations__:
                raise UsageError(f"{self.provider} has no option {name!r}.{suggest(name, Options.__annotations__)}")
            if name in ("context_window", "max_concurrency") and not (value is None or _is_count(value)):
                raise UsageError(f"{name} must be a whole number from 1 up, not {value!r}.")
            setattr(self, name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({f'{self.provider}:{self.model}'!r})"

    @abstractmethod
    async def generate(self, request: Request, on_token: OnToken | None) -> Reply:
        """Call the model once, passing its text to `on_token` as it comes. Raises `ModelError`."""

    async def respond(self, request: Request, on_token: OnToken | None = None) -> Reply:
        """One attempt at a reply, with any calls in `tool_calls`, whether or not the model has native tools."""
        if (limit := self.max_concurrency) is None:
            return await self._attempt(request, on_token)
        if self._slots is None:
            self._slots = PerLoop(lambda: asyncio.Semaphore(limit))
        async with self._slots.get():
            return await self._attempt(request, on_token)

    async def aclose(self) -> None:  # noqa: B027
        """Close this event loop's connections. The model can still be used afterwards."""

    async def _attempt(self, request: Request, on_token: OnToken | None) -> Reply:
        return await self.generate(request, on_token)


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0
