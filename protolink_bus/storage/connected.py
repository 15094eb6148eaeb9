"""What all stores outside the process share: opening on first use, sweeping, closing, and plain errors."""

import asyncio
import re
from abc import abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Generic, TypeVar

from protolink_bus.background import log
from protolink_bus.errors import ProtolinkError, UsageError
from protolink_bus.storage.base import Storage, StorageError

CONNECT_SECONDS = 10
COMMAND_SECONDS = 30
SWEEP_SECONDS = 60.0
SWEEP_BATCH = 500

Handle = TypeVar("Handle")


class _Session(Generic[Handle]):
    """A store as opened on one event loop."""

    keeper: asyncio.Task[None]

    def __init__(self) -> None:
        self.opened: asyncio.Future[Handle | Exception] = asyncio.get_running_loop().create_future()
        self.closing = asyncio.Event()
        self.calls: set[asyncio.Event] = set()


class ConnectedStorage(Storage, Generic[Handle]):
    """One task on each event loop owns the handle, so a loop that ends without `aclose` still closes it."""

    def __init__(self, place: str, *, namespace: str, ttl: float | None) -> None:
        super().__init__(namespace=namespace, ttl=ttl)
        self._place = place
        self._sessions: dict[asyncio.AbstractEventLoop, _Session[Handle]] = {}

    def __repr__(self) -> str:
        return f"<{self._place}, namespace {self.namespace!r}>"

    async def aclose(self) -> None:
        if session := self._sessions.pop(asyncio.get_running_loop(), None):
            session.closing.set()
            await asyncio.shield(session.keeper)

    @abstractmethod
    def _open(self) -> AbstractAsyncContextManager[Handle]:
        """Connect, set the store up if it is new, and check its format."""

    @abstractmethod
    async def _sweep(self, handle: Handle) -> int:
        """Remove up to `SWEEP_BATCH` expired entries, and say how many."""

    def _explain(self, error: Exception) -> str:
        return str(error) or ("it did not answer in time" if isinstance(error, TimeoutError) else type(error).__name__)

    @asynccontextmanager
    async def _use(self) -> AsyncIterator[Handle]:
        loop = asyncio.get_running_loop()
        if (session := self._sessions.get(loop)) is None:
            session = self._sessions[loop] = _Session()
            session.keeper = loop.create_task(self._keep(session), name=f"keep {self._place}")
        session.calls.add(finished := asyncio.Event())
        try:
            handle = await asyncio.shield(session.opened)
            if isinstance(handle, Exception):
                raise handle
            yield handle
        except ProtolinkError:
            raise
        except Exception as error:
            # Not chained: a driver's own error may quote a password.
            raise StorageError(f"Cannot use {self._place}: {self._explain(error)}") from None
        finally:
            session.calls.remove(finished)
            finished.set()

    async def _keep(self, session: _Session[Handle]) -> None:
        loop = asyncio.get_running_loop()
        try:
            async with self._open() as handle:
                session.opened.set_result(handle)
                await self._sweep_until(session.closing, handle)
                for finished in list(session.calls):
                    await finished.wait()
        except Exception as error:
            if session.opened.done():
                log().warning("storage.close_failed", store=self._place, error=self._explain(error))
            else:
                session.opened.set_result(error)
        finally:
            session.opened.cancel()
            if self._sessions.get(loop) is session:
                del self._sessions[loop]

    async def _sweep_until(self, closing: asyncio.Event, handle: Handle) -> None:
        while not closing.is_set():
            try:
                if await self._sweep(handle) == SWEEP_BATCH:
                    continue
            except Exception as error:
                log().warning("storage.sweep_failed", store=self._place, error=self._explain(error))
            with suppress(TimeoutError):
                async with asyncio.timeout(SWEEP_SECONDS):
                    await closing.wait()


def check_table_name(name: str) -> str:
    # Postgres cuts names at 63 bytes, and ours get suffixes.
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,47}", name):
        raise UsageError(f"table_name must be 1 to 48 letters, digits or underscores, with no digit first: {name!r}.")
    return name


def prefix_range(prefix: str) -> tuple[bytes, bytes]:
    """The half-open range of UTF-8 keys that start with `prefix`. No UTF-8 text has the byte 0xFF."""
    return prefix.encode(), prefix.encode() + b"\xff"
