"""Calling a user's function, which may be sync or async."""

import asyncio
import inspect
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from functools import partial
from types import FunctionType
from typing import Any

# The worker's slots bound the threads. A smaller pool would queue a call behind slow ones.
_threads = ThreadPoolExecutor(sys.maxsize, thread_name_prefix="protolink-tool")


def is_async(function: Callable[..., Any]) -> bool:
    if type(function) is FunctionType:  # the usual case, for which `inspect` takes ten times as long
        return bool(function.__code__.co_flags & inspect.CO_COROUTINE)
    return inspect.iscoroutinefunction(function)


async def call_function(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a sync one off the event loop."""
    if is_async(function):
        return await function(*args, **kwargs)
    result = await in_thread(partial(function, *args, **kwargs), copy_context())
    return await result if inspect.isawaitable(result) else result


def in_thread(function: Callable[[], Any], context: Context) -> asyncio.Future[Any]:
    return asyncio.get_running_loop().run_in_executor(_threads, context.run, on_thread, function)


def on_thread(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except StopIteration as error:  # no future can carry it, so its caller would wait for ever
        raise RuntimeError("The function raised StopIteration.") from error
