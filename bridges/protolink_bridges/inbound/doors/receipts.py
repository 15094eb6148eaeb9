"""Which chat requests are still owed their answer, so that one that comes again does not start its work again.

A chat request has no id. So a digest of it leads to a receipt on the bus, which every replica reads.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

import msgspec

from protolink_bus import AgentClient
from protolink_bus.errors import ConflictError, DeletedError, NotFoundError

WINDOW = 3600
"""For how many seconds after its task's end a request can come again."""
_KEPT = 7 * 86400


class Receipt(msgspec.Struct, omit_defaults=True):
    owed: list[str] = []
    """The tasks whose end no caller has been given."""
    given: str | None = None
    """The last one whose end was."""
    given_at: float = 0

    @property
    def is_just_given(self) -> bool:
        return time.time() - self.given_at < WINDOW


class Receipts:
    def __init__(self, client: AgentClient) -> None:
        self._client, self._storage = client, client.storage("openai-receipts")
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._served: Counter[str] = Counter()

    @contextmanager
    def serving(self, task_id: str) -> Iterator[None]:
        self._served[task_id] += 1
        try:
            yield
        finally:
            self._served[task_id] -= 1
            if not self._served[task_id]:
                del self._served[task_id]

    async def read(self, key: str) -> Receipt:
        return (await self._load(key))[0]

    async def owed(self, receipt: Receipt, served_too: bool) -> str | None:
        """A task that a request may be a repeat of. Those come first that no connection to this replica waits for."""
        for id in sorted(receipt.owed, key=lambda id: id in self._served):
            if (served_too or id not in self._served) and not await self._is_stale(id):
                return id
        return None

    async def claim(self, key: str, new_id: str, is_retry: bool) -> str | None:
        """The task for a request: an earlier one's, or `new_id`. None if it is a retry, and that cannot be told."""
        async with self._lock(key):
            while True:
                receipt, revision = await self._load(key)
                served = [id for id in receipt.owed if id in self._served]
                if earlier := await self.owed(receipt, served_too=is_retry):
                    return earlier
                if is_retry and receipt.is_just_given:
                    return None
                receipt.owed = [*served, new_id]  # the others are stale
                if await self._save(key, receipt, revision):
                    return new_id

    async def add(self, key: str, task_id: str) -> None:
        def change(receipt: Receipt) -> None:
            receipt.owed = list(dict.fromkeys([*receipt.owed, task_id]))

        await self._update(key, change)

    async def settle(self, key: str, task_id: str) -> None:
        def change(receipt: Receipt) -> None:
            receipt.owed = [id for id in receipt.owed if id != task_id]
            receipt.given, receipt.given_at = task_id, time.time()

        await self._update(key, change)

    async def _is_stale(self, task_id: str) -> bool:
        try:
            task = await self._client.get_task(task_id)
        except DeletedError:
            return True
        except NotFoundError:  # a bridge is about to submit it, or died before it could
            return False
        return task.state.ended and time.time() - (task.updated_at or task.created_at).timestamp() > WINDOW

    def _lock(self, key: str) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    async def _update(self, key: str, change: Callable[[Receipt], None]) -> None:
        async with self._lock(key):
            while True:
                receipt, revision = await self._load(key)
                change(receipt)
                if await self._save(key, receipt, revision):
                    return

    async def _load(self, key: str) -> tuple[Receipt, int]:
        entry = await self._storage.get(key)
        return (msgspec.json.decode(entry.value, type=Receipt), entry.revision) if entry else (Receipt(), 0)

    async def _save(self, key: str, receipt: Receipt, revision: int) -> bool:
        with suppress(ConflictError):
            ttl = _KEPT if receipt.owed else WINDOW
            await self._storage.put(key, msgspec.json.encode(receipt), expected=revision, ttl=ttl)
            return True
        return False
