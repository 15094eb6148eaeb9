"""A function made callable by models and other agents."""

import asyncio
import inspect
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from functools import partial
from typing import Any, Protocol, TypedDict, runtime_checkable

from protolink_bus.backoff import RetryPolicy, check_retry
from protolink_bus.errors import OutcomeUnknownError, ToolError, UsageError
from protolink_bus.functions import call_function
from protolink_bus.options import check_seconds
from protolink_bus.tools.signature import Signature

RETRY = object()
"""Return this from a `reconcile` function if the side effect did not happen. The tool is then run again."""


Caller = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Awaitable[Any]]


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Awaitable[Any]:
    return call_function(function, *args, **kwargs)


class ToolOptions(TypedDict, total=False):
    """`Tool`'s keywords, for `Agent.tool`."""

    name: str | None
    description: str | None
    input_schema: Mapping[str, Any] | None
    output_schema: dict[str, Any] | None
    tags: Sequence[str]
    examples: Sequence[Any]
    capabilities: Sequence[str]
    idempotent: bool
    timeout: float | timedelta | None
    preview: Callable[..., Any] | None
    reconcile: Callable[..., Any] | None
    retry: RetryPolicy | None


class Tool:
    """A sync or async function, with its schema taken from its signature and docstring.

    A parameter annotated `Run` is filled in by the runtime. `input_schema` is JSON Schema, or a map of names to types.
    Only an `idempotent` tool is run again after a crash. For any other, `reconcile` may find out what happened: it
    returns the result or `RETRY`, or raises `OutcomeUnknownError`. `preview` shows an approver what the call would do.
    Both take the tool's arguments. With `retry`, an idempotent tool that raises is called again.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        input_schema: Mapping[str, Any] | None = None,
        output_schema: dict[str, Any] | None = None,
        tags: Sequence[str] = (),
        examples: Sequence[Any] = (),
        capabilities: Sequence[str] = (),
        idempotent: bool = False,
        retry: RetryPolicy | None = None,
        timeout: float | timedelta | None = None,
        preview: Callable[..., Any] | None = None,
        reconcile: Callable[..., Any] | None = None,
    ) -> None:
        if not callable(function):
            raise UsageError(
                f"A tool is a function, not {repr(function)[:80]}. Give a name as name=, and agents as delegates=."
            )
        inner = function.func if isinstance(function, partial) else function
        self.name: str = name or str(getattr(inner, "__name__", ""))
        if not re.fullmatch(r"[^\x00-\x1f]{1,128}", self.name) or self.name == "<lambda>":
            raise UsageError(f"A tool needs a name of 1 to 128 printable characters, not {self.name!r}: pass name=.")
        if isinstance(capabilities, str) or isinstance(tags, str):
            raise UsageError(f"The capabilities and tags of tool {self.name!r} are lists, not one string.")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(f"Tool {self.name!r} must return its result, not yield it. For live text, use run.stream.")
        if retry is not None:
            check_retry(f"the tool {self.name!r}", retry, idempotent)
        self.function = function
        self.signature = Signature(function, self.name, input_schema)
        self.description = self.signature.summary if description is None else description
        self.input_schema = self.signature.input_schema
        self.output_schema = output_schema or self.signature.output_schema
        self.tags = tuple(tags)
        self.examples = tuple(examples)
        self.capabilities = tuple(capabilities)
        self.idempotent = idempotent
        self.retry = retry
        self.timeout = None if timeout is None else check_seconds(f"The timeout of {self.name!r}", timeout)
        self.preview = preview
        self.reconcile = reconcile

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    def validate(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """The function's keyword arguments for these JSON ones. Raises `InvalidArgumentsError`."""
        return self.signature.validate(args)

    def call(self, kwargs: dict[str, Any], run: object = None, through: Caller | None = None) -> Awaitable[Any]:
        """Run the function on validated arguments."""
        if self.signature.run_parameter:
            kwargs = {**kwargs, self.signature.run_parameter: run}
        call = through or _call
        return call(self.function, (), kwargs) if self.timeout is None else self._in_time(call, kwargs)

    async def _in_time(self, call: Caller, kwargs: dict[str, Any]) -> Any:
        try:
            async with asyncio.timeout(self.timeout) as limit:
                return await call(self.function, (), kwargs)
        except Exception:  # the function may turn its cancel into another error
            if not limit.expired():
                raise
            kind = ToolTimeoutError if self.idempotent else OutcomeUnknownError
            raise kind(f"Tool {self.name!r} did not finish within {self.timeout:g} s.") from None


class ToolTimeoutError(ToolError):
    """An idempotent tool did not finish within its `timeout`."""

    code = "tool_timeout"


@runtime_checkable
class ToolSource(Protocol):
    """Tools that exist only while something is open, such as those of an MCP server."""

    def open(self) -> AbstractAsyncContextManager[Sequence[Tool]]:
        """Return a context manager that yields the tools. A worker keeps it open while it serves the agent."""
        ...
