"""Calling a user's function, which may be sync or async."""

import asyncio
import inspect
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from types import FunctionType
from typing import Any

from protolink_bus.threads import pool


def is_async(function: Callable[..., Any]) -> bool:
    if type(function) is FunctionType:  # the usual case, for which `inspect` takes ten times as long
        return bool(function.__code__.co_flags & inspect.CO_COROUTINE)
    return inspect.iscoroutinefunction(function)


def can_take(function: Any, count: int) -> bool:
    """Whether it can be called with so many positional arguments."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a built-in may not tell
        return True
    return True


async def call_function(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a sync one off the event loop."""
    if is_async(function):
        return await function(*args, **kwargs)
    result = await asyncio.get_running_loop().run_in_executor(
        pool, copy_context().run, partial(function, *args, **kwargs)
    )
    return await result if inspect.isawaitable(result) else result
