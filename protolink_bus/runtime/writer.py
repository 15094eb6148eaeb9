"""The owner's side of a journal: events are gathered, then stored by one fenced append at a time."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import msgspec

from protolink_bus.data.events import RunEvent
from protolink_bus.data.ids import now
from protolink_bus.data.values import encode
from protolink_bus.data.wire import JournalEntry
from protolink_bus.mesh.history import History
from protolink_bus.runtime.host import Host


class Writer:
    def __init__(self, host: Host, history: History, holder: int, on_failure: Callable[[BaseException], None]) -> None:
        self._host, self._mesh, self._history = host, host.mesh, history
        self._on_failure = on_failure
        self._subject = host.mesh.subjects.journal(history.task_id, history.agent)
        self._live = host.mesh.subjects.events(history.agent, history.task_id)
        self._events: list[tuple[str, bytes]] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._writing = False
        self.failed = False
        self.holder = holder
        self.done: list[int] = []
        self.held = False
        """While set, events are gathered and nothing is written."""
        self.stored_sequence = history.sequence
        self.confirmed_at = 0.0
        """When the last stored append was sent. Until a lease after that, nobody else can own the task."""

    def emit(self, type: str, payload: dict[str, Any], step: str | None = None, final: bool = False) -> RunEvent:
        """Add an event. It is written in the next turn of the loop, with whatever has joined it by then."""
        history = self._history
        event = RunEvent(type, history.task_id, history.agent, history.sequence + 1, now(), payload, step, final)
        data = encode(event)
        history.apply(event)
        self._events.append((type, data))
        if not self._writing:
            self._schedule()
        return event

    def stream(self, payload: dict[str, Any], step: str) -> None:
        """Send tokens to whoever is listening. They are not stored."""
        history = self._history
        self._announce(
            "llm.stream", encode(RunEvent("llm.stream", history.task_id, history.agent, 0, now(), payload, step))
        )

    def stored(self) -> asyncio.Future[None]:
        """Done once all that was emitted is stored, which proves that we still own the task. Cancelled if we do not."""
        waiter = self._host.loop.create_future()
        self._waiters.append(waiter)
        if self.failed:
            waiter.cancel()
        elif not self._writing:
            self._schedule()
        return waiter

    def _schedule(self) -> None:
        if not self.held:
            self._writing = True
            self._host.loop.call_soon(self._write)

    def _write(self) -> None:
        history, events, waiters = self._history, self._events, self._waiters
        self._events, self._waiters = [], []
        raw: list[Any] = [msgspec.Raw(data) for _, data in events]
        data = encode(JournalEntry(history.state, raw, self._host.replica, self.holder, self.done))
        self.done = []
        self._sent = (events, waiters, history.sequence, time.monotonic())
        stream = self._mesh.subjects.journal_stream
        self._mesh.objects.append(stream, self._subject, data, history.seq, history.task_id).add_done_callback(
            self._written
        )

    def _written(self, append: asyncio.Future[int]) -> None:
        events, waiters, sequence, sent_at = self._sent
        if error := (asyncio.CancelledError() if append.cancelled() else append.exception()):
            self.failed = True
            self._on_failure(error)
            for waiter in waiters + self._waiters:
                waiter.cancel()
            return
        self._history.seq, self.stored_sequence, self.confirmed_at = append.result(), sequence, sent_at
        for type, data in events:
            self._announce(type, data)
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
        self._writing = False
        if self._events or self._waiters:
            self._schedule()

    def _announce(self, type: str, data: bytes) -> None:
        bus = self._mesh.bus
        if self._host.sinks:
            self._host.sinks.put(data)
        if len(data) > bus.max_payload:
            event = msgspec.json.decode(data, type=RunEvent)
            event.payload = {"truncated": True} | {k: event.payload[k] for k in ("state", "name") if k in event.payload}
            data = encode(event)
        bus.publish(self._live + type, data)
