"""Where an agent's memory is kept, and how its tasks share that place."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import msgspec

from protolink_bus.data.ids import tenant_mark
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.subjects import token
from protolink_bus.storage import Entry, Storage, StorageError
from protolink_bus.storage.base import FormatError, check_format
from protolink_bus.storage.jetstream import JetStreamStorage

T = TypeVar("T")
FORMAT = 1


class Stamped(msgspec.Struct, kw_only=True):
    """What we keep in a store says its own format, since the store may be of the user's making."""

    format: int = FORMAT


class Folder(Storage):
    """The keys of another store that begin with a prefix."""

    def __init__(self, storage: Storage, prefix: str) -> None:
        super().__init__(ttl=storage.ttl)
        self._storage, self._prefix = storage, prefix

    async def _get(self, key: str) -> Entry | None:
        return await self._storage.get(self._prefix + key)

    async def _put(self, key: str, value: bytes, expected: int | None, ttl: float | None) -> int | None:
        return await self._storage.put(self._prefix + key, value, expected=expected, ttl=ttl or math.inf)

    async def _delete(self, key: str) -> None:
        await self._storage.delete(self._prefix + key)

    async def _keys(self, prefix: str) -> list[str]:
        return [key.removeprefix(self._prefix) for key in await self._storage.keys(self._prefix + prefix)]


async def load(storage: Storage, key: str, kind: type[T]) -> tuple[T | None, int]:
    """A key's value and revision, or None and 0."""
    if (entry := await storage.get(key)) is None:
        return None, 0
    try:
        check_format(msgspec.json.decode(entry.value, type=Stamped).format, f"the key {key!r}", FORMAT)
        return msgspec.json.decode(entry.value, type=kind), entry.revision
    except msgspec.DecodeError as error:
        raise FormatError(f"The stored value of {key!r} is damaged: {error}.") from None


def storage_of(mesh: Mesh, agent: str, storage: Storage | None) -> Storage:
    """An agent's keys: on the bus, or in its own storage, which other agents may use too."""
    return JetStreamStorage.of_agent(mesh, agent) if storage is None else Folder(storage, f"{token(agent)}/")


def tenant_prefix(tenant: str | None) -> str:
    return "" if tenant is None else f"tenants/{tenant_mark(tenant)}/"


def of_tenant(storage: Storage, tenant: str | None) -> Storage:
    return storage if tenant is None else Folder(storage, tenant_prefix(tenant))


class Home:
    """An agent's keys, as its tasks in one worker share them."""

    def __init__(self, mesh: Mesh, agent: str, storage: Storage | None) -> None:
        self.mesh, self.agent, self.has_own_storage = mesh, agent, storage is not None
        self.storage = storage_of(mesh, agent, storage)
        self._patience = mesh.settings.outage_timeout
        self._locks: WeakValueDictionary[Any, asyncio.Lock] = WeakValueDictionary()

    def lock(self, *name: Any) -> asyncio.Lock:
        """Writers in one worker queue up, so that only workers race each other."""
        return self._locks.setdefault(name, asyncio.Lock())

    async def with_retry(self, work: Callable[[], Awaitable[T]]) -> T:
        """Ride out an outage of the store. `work` must be safe to repeat."""
        deadline, pause = time.monotonic() + self._patience, 0.05
        while True:
            try:
                return await work()
            except StorageError as error:
                if isinstance(error, FormatError) or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, 2)
