"""What keeps a connection from its work, though the server can be reached."""

import asyncio
import time

from protolink_bus.background import log
from protolink_bus.errors import BusError


class Faults:
    """Whoever meets a refusal tries again, and reports each one. One that lasts for `patience` seconds is fatal."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._open: dict[object, tuple[BusError, float]] = {}
        self._fatal: BusError | None = None
        self._has_failed = asyncio.Event()

    @property
    def current(self) -> BusError | None:
        return next((error for error, _ in self._open.values()), None)

    def report(self, source: object, error: BusError) -> None:
        if source not in self._open:
            log().error("the bus refuses work, and is tried again", cause=str(error))
        since = self._open[source][1] if source in self._open else time.monotonic()
        self._open[source] = error, since
        if time.monotonic() - since >= self._patience and self._fatal is None:
            self._fatal = error
            self._has_failed.set()

    def clear(self, source: object) -> None:
        if self._open.pop(source, None):
            log().info("the bus takes work again")

    async def fatal(self) -> BusError:
        await self._has_failed.wait()
        assert self._fatal
        return self._fatal
