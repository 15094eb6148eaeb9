"""Following stored messages. A live message only says when to look; what is read always comes from the store."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from protolink_bus.background import Background
from protolink_bus.bus.base import Bus, Listener, Stored

POLL = 5.0
"""A notification can be lost, so readers also look this often."""


class Notifier:
    def __init__(self) -> None:
        self._notified = asyncio.Event()
        self.reconnects = 0

    def _on_reconnect(self) -> None:
        self.reconnects += 1
        self.notify()

    def notify(self, *_: object) -> None:
        self._notified.set()

    async def wait(self, timeout: float = POLL) -> bool:
        """Whether it was notified since the last wait."""
        if not self._notified.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._notified.wait()
        notified = self._notified.is_set()
        self._notified.clear()
        return notified

    @asynccontextmanager
    async def on(self, bus: Bus, *subjects: str, listener: Listener | None = None) -> AsyncIterator[None]:
        """Notify after a reconnect, and for each live message unless a `listener` takes them."""
        stops = [await bus.subscribe(subject, listener or self.notify) for subject in subjects]
        bus.on_reconnect.add(self._on_reconnect)
        try:
            yield
        finally:
            bus.on_reconnect.discard(self._on_reconnect)
            for stop in stops:
                stop()


class Mirror:
    """Feeds each message of a subject to `apply`, from the first one on, for as long as its owner lives.

    If the server may have lost what we have read, it calls `reset` and starts again.
    """

    def __init__(
        self, bus: Bus, stream: str, subject: str, apply: Callable[[Stored], None], reset: Callable[[], None]
    ) -> None:
        self._bus, self._stream, self._subject, self._apply, self._reset = bus, stream, subject, apply, reset
        self._newest: Stored | None = None
        self._begun = self._finished = 0
        self._reading = asyncio.Lock()
        self._notifier = Notifier()
        self._is_in_doubt, self._checked_at = False, time.monotonic()
        self.behind = True
        """Something was announced that is not read yet."""
        bus.on_reconnect.add(self.doubt)

    async def follow(self, subject: str, owner: Background) -> None:
        await self._bus.subscribe(subject, self._notify)
        await self.catch_up()
        owner.keep(self._keep_up())

    def _notify(self, *_: object) -> None:
        self.behind = self._again = True
        self._notifier.notify()

    def doubt(self) -> None:
        self._is_in_doubt = True
        self._notify()

    async def catch_up(self) -> None:
        """Read to the end. Callers that arrive during one read share the next."""
        begun = self._begun
        async with self._reading:
            if self._finished > begun:
                return
            self._begun, self._again = self._begun + 1, False
            before = self._newest
            await self._read()
            # A stream that another process has made anew shows only in that nothing more comes.
            if before and self._newest is before and time.monotonic() > self._checked_at + 1:
                self._is_in_doubt = True
                await self._read()
            self.behind, self._finished = self._again, self._begun

    async def _read(self) -> None:
        while self._is_in_doubt:
            await self._check()
        async for message in self._bus.scan(self._stream, self._subject, self._newest.seq if self._newest else 0):
            self._newest = message
            self._apply(message)

    async def _check(self) -> None:
        newest, self._is_in_doubt, self._checked_at = self._newest, False, time.monotonic()
        try:
            is_there = newest is None or newest.is_same(await self._bus.get(self._stream, newest.seq))
        except BaseException:
            self._is_in_doubt = True
            raise
        if not is_there:
            self._newest = None
            self._reset()

    async def settled(self) -> None:
        """Return once all that was announced is applied."""
        async with self._reading:
            pass
        if self.behind:
            await self.catch_up()

    async def _keep_up(self) -> None:
        while True:
            await self._notifier.wait()
            await self.catch_up()
