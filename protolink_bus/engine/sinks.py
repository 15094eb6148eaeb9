"""Hands a worker's events to its sinks, without ever making a task wait for one."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

import msgspec

from protolink_bus.background import log
from protolink_bus.data.events import RunEvent

MAX_BACKLOG_BYTES = 256 * 2**20


class EventSink(Protocol):
    """Gets each event of a worker's tasks once it is stored. To miss none in a crash, use a named consumer."""

    async def emit(self, event: RunEvent) -> None:
        """Handle one event."""
        ...


class InMemoryEventSink:
    """A sink that collects events in the list `events`, for tests."""

    def __init__(self) -> None:
        self.events: list[RunEvent] = []

    async def emit(self, event: RunEvent) -> None:
        """Append the event to `events`."""
        self.events.append(event)


class Sinks:
    def __init__(self, sinks: Sequence[EventSink]) -> None:
        self._sinks = tuple(sinks)
        self._queue: asyncio.Queue[bytes] = asyncio.Queue()
        self._bytes = self._dropped = 0

    def put(self, data: bytes) -> None:
        if self._bytes > MAX_BACKLOG_BYTES:
            self._dropped += 1
        else:
            self._bytes += len(data)
            self._queue.put_nowait(data)

    async def deliver(self) -> None:
        while True:
            data = await self._queue.get()
            self._bytes -= len(data)
            event = msgspec.json.decode(data, type=RunEvent)
            for sink in self._sinks:
                try:
                    await sink.emit(event)
                except Exception as error:
                    log().warning("a sink failed", sink=type(sink).__name__, cause=repr(error))
            if self._dropped and self._queue.empty():
                log().warning("the sinks fell behind, and missed events", missed=self._dropped)
                self._dropped = 0
            self._queue.task_done()

    async def drained(self) -> None:
        await self._queue.join()
