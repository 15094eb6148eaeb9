"""Many round trips, a bounded number at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
K = TypeVar("K")
AT_ONCE = 64


async def for_each(work: Callable[[K], Awaitable[T]], keys: Sequence[K]) -> list[T]:
    done: list[T] = []
    for start in range(0, len(keys), AT_ONCE):
        done += await asyncio.gather(*map(work, keys[start : start + AT_ONCE]))
    return done
