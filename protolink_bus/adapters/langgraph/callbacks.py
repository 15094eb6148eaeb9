"""LangChain's callbacks tell of each model and tool that the user's code calls, and can hold the call back.

Its async managers do not wait for a sync handler, and its sync ones lose the errors of an async one. So there are two.
"""

import asyncio
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar
from inspect import CO_COROUTINE
from typing import Any, TypeVar
from uuid import UUID

from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook

from protolink_bus.adapters.langgraph import replies
from protolink_bus.adapters.langgraph.inner_calls import InnerCalls, wait_from_thread
from protolink_bus.adapters.langgraph.progress import setting
from protolink_bus.errors import UsageError

T = TypeVar("T")

_calls: ContextVar[InnerCalls | None] = ContextVar("the calls of the step's body", default=None)


def current_calls() -> InnerCalls | None:
    return _calls.get()


def _on_loop() -> InnerCalls | None:
    calls = _calls.get()
    try:
        return calls if calls and asyncio.get_running_loop() is calls.loop else None
    except RuntimeError:
        return None


class _OnLoop(AsyncCallbackHandler):
    raise_error = run_inline = ignore_chain = ignore_retriever = ignore_retry = ignore_custom_event = True

    @property
    def ignore_llm(self) -> bool:
        return _on_loop() is None

    ignore_chat_model = ignore_agent = ignore_llm

    async def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if calls := _on_loop():
            replies.offer(run_id, await calls.start_model(run_id, messages[0], kwargs.get("metadata") or {}))

    async def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **kwargs: Any) -> None:
        if (calls := _on_loop()) and not calls.is_own(run_id, serialized["name"]):
            await calls.start_tool(run_id, serialized["name"], input_str, kwargs)

    async def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        await self.on_tool_end(response, run_id=run_id)

    async def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        await self.on_tool_error(error, run_id=run_id)

    async def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if calls := _on_loop():
            await calls.end(run_id, output, None)

    async def on_tool_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if calls := _on_loop():
            await calls.end(run_id, None, error)


class _InThread(BaseCallbackHandler):
    """On the loop it has only to pass tokens on, and to refuse a sync call, which the other cannot hold back."""

    raise_error = run_inline = ignore_chain = ignore_retriever = ignore_retry = ignore_custom_event = True

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if calls := _missed(run_id):
            start = calls.start_model(run_id, messages[0], kwargs.get("metadata") or {}, calls.is_side_thread())
            replies.offer(run_id, wait_from_thread(calls.loop, start))

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **kwargs: Any) -> None:
        if (calls := _missed(run_id)) and not calls.is_own(run_id, serialized["name"]):
            wait_from_thread(calls.loop, calls.start_tool(run_id, serialized["name"], input_str, kwargs))

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, run_id: UUID, **kwargs: Any) -> None:
        if (calls := _calls.get()) and (text := token if isinstance(token, str) else chunk and chunk.text):
            if _on_loop():
                calls.stream(run_id, text)
            else:
                calls.loop.call_soon_threadsafe(calls.stream, run_id, text)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        _end(run_id, response, None)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        _end(run_id, None, error)

    def on_tool_end(self, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        _end(run_id, output, None)

    on_tool_error = on_llm_error

    # A model streams its reply when a handler has these two.

    def tap_output_iter(self, run_id: UUID, output: Iterator[T]) -> Iterator[T]:
        return output

    def tap_output_aiter(self, run_id: UUID, output: AsyncIterator[T]) -> AsyncIterator[T]:
        return output


def _missed(run_id: UUID) -> InnerCalls | None:
    calls = _calls.get()
    # The handlers are told in any order. If our caller's caller is a coroutine, it is an async manager.
    if calls is None or run_id in calls.seen or (_on_loop() and sys._getframe(2).f_code.co_flags & CO_COROUTINE):
        return None
    refuse_on_loop()
    return calls


def refuse_on_loop() -> None:
    if _on_loop():
        raise UsageError(
            "Async code calls a model, a tool or a graph with invoke() or stream(), which would stop every task of the"
            " worker. Await ainvoke() instead, or make the function sync."
        )


def _end(run_id: UUID, output: Any, error: BaseException | None) -> None:
    if (calls := _calls.get()) and not _on_loop() and run_id != calls.own_run:
        # With no context it is no branch of the task. A recorded call has no end, and would renumber those after it.
        Context().run(wait_from_thread, calls.loop, calls.end(run_id, output, error))


# Unlike callbacks in a config, these reach a call that is given a config of its own. They are unset outside steps.
_first: ContextVar[BaseCallbackHandler | None] = ContextVar("the handler on the loop", default=None)
_second: ContextVar[BaseCallbackHandler | None] = ContextVar("the handler in threads", default=None)
register_configure_hook(_first, inheritable=True)
register_configure_hook(_second, inheritable=True)
_ON_LOOP, _IN_THREAD = _OnLoop(), _InThread()


@contextmanager
def watching(calls: InnerCalls) -> Iterator[None]:
    with setting(_calls, calls), setting(_first, _ON_LOOP), setting(_second, _IN_THREAD), calls.attempt():
        yield
