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
from protolink_bus.engine.environment import Environment
from protolink_bus.mesh.history import History


class Journal:
    failed = False
    dry_run = False
    """Events are gathered, and nothing is written."""
    paused = False
    """More events are about to come, so nothing is written unless somebody waits for it."""
    confirmed_at = 0.0
    """When the last stored append was sent. Until a lease after that, nobody else can own the task."""
    _writing = _is_urgent = False

    def __init__(
        self, environment: Environment, history: History, holder: int, on_failure: Callable[[BaseException], None]
    ) -> None:
        self._environment, self._mesh, self.history = environment, environment.mesh, history
        self._on_failure = on_failure
        self._subject = self._mesh.subjects.journal(history.task_id, history.agent)
        self._live = self._mesh.subjects.events(history.agent, history.task_id)
        self._events: list[tuple[str, bytes]] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._notes: dict[Callable[[], None], None] = {}
        self.holder = holder
        self.done: list[int] = []
        self.stored_sequence = history.sequence

    @property
    def in_doubt(self) -> bool:
        """Whether our last append is too old to prove that no successor has taken the task over."""
        return time.monotonic() - self.confirmed_at > self._mesh.settings.lease / 2

    def emit(
        self,
        type: str,
        payload: dict[str, Any],
        step: str | None = None,
        branch: str | None = None,
        final: bool = False,
    ) -> RunEvent:
        """Add an event. It is written in the next turn of the loop, with whatever has joined it by then."""
        if self._notes:
            self.emit_notes()
        history = self.history
        event = RunEvent(type, history.task_id, history.agent, history.sequence + 1, now(), payload, step, final)
        event.branch = branch
        data = encode(event)
        history.apply(event)
        self._events.append((type, data))
        if not (self._writing or self.paused):
            self._schedule()
        return event

    def before_next_event(self, emit: Callable[[], None], is_urgent: bool) -> None:
        """For what is worth no write of its own, unless it is urgent."""
        self._notes[emit] = None
        self._is_urgent |= is_urgent
        if is_urgent and not self._writing:
            self._schedule()

    def emit_notes(self) -> None:
        notes, self._notes, self._is_urgent = self._notes, {}, False
        for emit in notes:
            emit()

    def stream(self, payload: dict[str, Any], step: str) -> None:
        """Send tokens to whoever is listening. They are not stored."""
        history = self.history
        self._announce(
            "llm.stream", encode(RunEvent("llm.stream", history.task_id, history.agent, 0, now(), payload, step))
        )

    def stored(self) -> asyncio.Future[None]:
        """Done once all that was emitted is stored, which proves that we still own the task. Cancelled if we do not."""
        waiter = self._environment.loop.create_future()
        self._waiters.append(waiter)
        if self.failed:
            waiter.cancel()
        elif not self._writing:
            self._schedule()
        return waiter

    def unpause(self) -> None:
        self.paused = False
        if self._events and not self._writing:
            self._schedule()

    def _schedule(self) -> None:
        if not self.dry_run:
            self._writing = True
            self._environment.loop.call_soon(self._write, context=self._environment.context)

    def _write(self) -> None:
        if self._notes:
            self.emit_notes()
        history, events, waiters = self.history, self._events, self._waiters
        if not waiters and (self.paused or not events):
            self._writing = False
            return
        self._events, self._waiters = [], []
        raw: list[Any] = [msgspec.Raw(data) for _, data in events]
        data = encode(JournalEntry(history.state, raw, self._environment.replica, self.holder, self.done))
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
        self.history.seq, self.stored_sequence, self.confirmed_at = append.result(), sequence, sent_at
        for type, data in events:
            self._announce(type, data)
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
        self._writing = False
        if self._events or self._waiters or self._is_urgent:
            self._schedule()

    def _announce(self, type: str, data: bytes) -> None:
        bus = self._mesh.bus
        if self._environment.sinks:
            self._environment.sinks.put(data)
        if len(data) > bus.max_payload:
            event = msgspec.json.decode(data, type=RunEvent)
            event.payload = {"truncated": True} | {k: event.payload[k] for k in ("state", "name") if k in event.payload}
            data = encode(event)
        bus.publish(self._live + type, data)
