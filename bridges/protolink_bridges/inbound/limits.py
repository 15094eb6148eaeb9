"""What one caller may take of a bridge."""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from protolink_bridges.a2a.errors import A2AError, Reason

_BURST_SECONDS = 2


class Limits:
    def __init__(self, rate: float, max_streams: int) -> None:
        self._rate, self.max_streams = rate, max_streams
        self._burst = max(1, rate * _BURST_SECONDS)
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()
        self.streams: Counter[str] = Counter()
        self._streaming: set[asyncio.Task[Any] | None] = set()

    def count_request(self, who: str) -> None:
        if not self._rate:
            return
        now, buckets = time.monotonic(), self._buckets
        while buckets and (now - next(iter(buckets.values()))[1]) * self._rate > self._burst:  # full again
            buckets.popitem(last=False)
        left, since = buckets.pop(who, (self._burst, now))
        left = min(self._burst, left + (now - since) * self._rate)
        buckets[who] = (left - (left >= 1), now)
        if left < 1:
            raise A2AError(Reason.LIMIT_EXCEEDED, f"The limit is {self._rate:g} requests a second.")

    @contextmanager
    def stream(self, who: str, drain: bool = False) -> Iterator[None]:
        """With `drain`, a stopping bridge waits for it: its caller could not take it up again elsewhere."""
        if self.streams[who] >= self.max_streams:
            raise A2AError(Reason.LIMIT_EXCEEDED, f"The limit is {self.max_streams} open streams for each caller.")
        self.streams[who] += 1
        self._streaming.add(task := None if drain else asyncio.current_task())
        try:
            yield
        finally:
            self._streaming.discard(task)
            self.streams[who] -= 1
            if not self.streams[who]:
                del self.streams[who]

    def cut_streams(self) -> None:
        for task in filter(None, self._streaming):
            task.cancel()
