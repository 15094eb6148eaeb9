"""Following stored messages. A live message only says when to look; what is read always comes from the store."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from protolink_bus.background import Background
from protolink_bus.bus.base import Bus, Listener, Stored

POLL = 5.0
"""A notification can be lost, so readers also look this often."""


class Notifier:
    def __init__(self) -> None:
        self._notified = asyncio.Event()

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
        bus.on_reconnect.add(self.notify)
        try:
            yield
        finally:
            bus.on_reconnect.discard(self.notify)
            for stop in stops:
                stop()


class Mirror:
    """Feeds each message of a subject to `apply`, from the first one on, for as long as its owner lives."""

    def __init__(self, bus: Bus, stream: str, subject: str, apply: Callable[[Stored], None]) -> None:
        self._bus, self._stream, self._subject, self._apply = bus, stream, subject, apply
        self._seq = self._begun = self._finished = 0
        self._reading = asyncio.Lock()
        self._notifier = Notifier()
        self.behind = True
        """Something was announced that is not read yet."""

    async def follow(self, subject: str, owner: Background) -> None:
        await self._bus.subscribe(subject, self._notify)
        self._bus.on_reconnect.add(self._notify)
        await self.catch_up()
        owner.keep(self._keep_up())

    def _notify(self, *_: object) -> None:
        self.behind = self._again = True
        self._notifier.notify()

    async def catch_up(self) -> None:
        """Read to the end. Callers that arrive during one read share the next."""
        begun = self._begun
        async with self._reading:
            if self._finished > begun:
                return
            self._begun, self._again = self._begun + 1, False
            async for message in self._bus.scan(self._stream, self._subject, self._seq):
                self._seq = message.seq
                self._apply(message)
            self.behind, self._finished = self._again, self._begun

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
