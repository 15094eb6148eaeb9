"""A graph that a step's body runs is made durable too. LangGraph has no hook for that, so its methods are wrapped."""

import asyncio
import queue
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

from langgraph.errors import GraphInterrupt
from langgraph.pregel import Pregel

from protolink_bus.adapters.langgraph.callbacks import current_calls, refuse_on_loop
from protolink_bus.adapters.langgraph.graphs import durable_copy, is_durable, may_be_inner
from protolink_bus.adapters.langgraph.inner_calls import InnerCalls, result_in_thread
from protolink_bus.adapters.langgraph.progress import CALL
from protolink_bus.errors import UsageError

_astream, _stream = Pregel.astream, Pregel.stream
_copies: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_END = object()


def install() -> None:
    """Outside a wrapped graph's steps the methods do as before."""
    Pregel.astream, Pregel.stream = astream, stream  # type: ignore[method-assign,assignment]


@wraps(_astream)
def astream(graph: Any, input: Any, config: Any = None, **kwargs: Any) -> Any:
    if (calls := current_calls()) is None or is_durable(graph):
        return _astream(graph, input, config, **kwargs)
    return _open(calls, graph, input, config, kwargs)


@wraps(_stream)
def stream(graph: Any, input: Any, config: Any = None, **kwargs: Any) -> Any:
    if (calls := current_calls()) is None:
        return _stream(graph, input, config, **kwargs)
    refuse_on_loop()
    if not may_be_inner(graph):
        return _without_questions(_stream(graph, input, config, **kwargs))
    return _in_thread(calls.loop, _open(calls, graph, input, config, kwargs))


def _open(calls: InnerCalls, graph: Any, input: Any, config: Any, kwargs: Any) -> AsyncGenerator[Any, None]:
    if not may_be_inner(graph):
        return _awithout_questions(_astream(graph, input, config, **kwargs))
    if graph not in _copies:
        _copies[graph] = durable_copy(graph, is_root=False)
    config = dict(config or {})
    config["metadata"] = {**(config.get("metadata") or {}), CALL: calls.label("graph", input)}
    return _astream(_copies[graph], input, config, **kwargs)  # type: ignore[return-value]


def _cannot_ask() -> UsageError:
    return UsageError(
        "An @entrypoint, or a graph with a checkpointer of its own, calls interrupt() inside a node or a tool. It would"
        " start again after the reply, and repeat its effects. Use a StateGraph that is compiled with no checkpointer."
    )


def _without_questions(chunks: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from chunks
    except GraphInterrupt:
        raise _cannot_ask() from None


async def _awithout_questions(chunks: Any) -> AsyncGenerator[Any, None]:
    try:
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk
    except GraphInterrupt:
        raise _cannot_ask() from None


def _in_thread(loop: asyncio.AbstractEventLoop, chunks: AsyncGenerator[Any, None]) -> Iterator[Any]:
    """The graph goes no further than its reader, who may stop early."""
    given: queue.SimpleQueue[Any] = queue.SimpleQueue()
    wanted = asyncio.Semaphore(0)

    async def pass_on() -> None:
        async with aclosing(chunks):
            async for chunk in chunks:
                given.put(chunk)
                await wanted.acquire()

    passing = asyncio.run_coroutine_threadsafe(pass_on(), loop)
    passing.add_done_callback(lambda _: given.put(_END))
    try:
        while (chunk := given.get()) is not _END:
            yield chunk
            loop.call_soon_threadsafe(wanted.release)
        result_in_thread(passing)
    finally:
        passing.cancel()
