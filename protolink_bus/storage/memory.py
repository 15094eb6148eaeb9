"""Storage in this process's memory."""

import threading
import time
from bisect import bisect_left, insort
from collections.abc import Iterator
from contextlib import contextmanager

from protolink_bus.storage.base import Entry, Storage


class MemoryStorage(Storage):
    """Keeps data for as long as this object lives. Two objects share nothing."""

    def __init__(self, *, namespace: str = "default", ttl: float | None = None) -> None:
        super().__init__(namespace=namespace, ttl=ttl)
        self._entries: dict[str, tuple[Entry, float | None]] = {}
        self._sorted_keys: list[str] = []
        self._deadlines: list[tuple[float, str]] = []
        self._revision = 0
        self._lock = threading.Lock()

    async def _get(self, key: str) -> Entry | None:
        with self._up_to_date():
            return self._entries[key][0] if key in self._entries else None

    async def _put(self, key: str, value: bytes, expected: int | None, ttl: float | None) -> int | None:
        with self._up_to_date():
            current = self._entries[key][0].revision if key in self._entries else 0
            if expected not in (None, current):
                return None
            self._remove(key)
            self._revision += 1
            deadline = None if ttl is None else time.time() + ttl
            self._entries[key] = Entry(value, self._revision), deadline
            insort(self._sorted_keys, key)
            if deadline is not None:
                insort(self._deadlines, (deadline, key))
            return self._revision

    async def _delete(self, key: str) -> None:
        with self._up_to_date():
            self._remove(key)

    async def _keys(self, prefix: str) -> list[str]:
        with self._up_to_date():
            start = bisect_left(self._sorted_keys, prefix)
            end = bisect_left(self._sorted_keys, True, start, key=lambda key: not key.startswith(prefix))
            return self._sorted_keys[start:end]

    @contextmanager
    def _up_to_date(self) -> Iterator[None]:
        with self._lock:
            while self._deadlines and self._deadlines[0][0] <= time.time():
                self._remove(self._deadlines[0][1])
            yield

    def _remove(self, key: str) -> None:
        if key in self._entries:
            _, deadline = self._entries.pop(key)
            del self._sorted_keys[bisect_left(self._sorted_keys, key)]
            if deadline is not None:
                del self._deadlines[bisect_left(self._deadlines, (deadline, key))]
