"""The owner's side of a journal: events are gathered, then stored by one fenced append at a time."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import msgspec

from protolink_bus.background import log
from protolink_bus.data.events import RunEvent
from protolink_bus.data.ids import now
from protolink_bus.data.values import encode
from protolink_bus.data.wire import JournalEntry
from protolink_bus.engine.environment import Environment
from protolink_bus.mesh.history import ARTIFACTS, History

SUMMARY_FROM, SUMMARY_FROM_BYTES = 100, 2**20
"""Up to so many events and bytes, a journal is as quickly read whole."""
LONG, LONG_BYTES = 30_000, 64 * 2**20


class Journal:
    def __init__(
        self, environment: Environment, history: History, holder: int, on_failure: Callable[[BaseException], None]
    ) -> None:
        self._environment, self._mesh, self.history = environment, environment.mesh, history
        self._on_failure = on_failure
        self._subject = self._mesh.subjects.journal(history.task_id, history.agent)
        self._live = self._mesh.subjects.events(history.agent, history.task_id)
        self._types: list[str] = []
        self._events: list[bytes] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._notes: dict[Callable[[], None], None] = {}
        self._writing = self._is_urgent = self.failed = False
        self.dry_run = False
        """Events are gathered, and nothing is written."""
        self.paused = False
        """More events are about to come, so nothing is written unless somebody waits for it."""
        self.confirmed_at = 0.0
        """When the last stored append was sent. Until a lease after that, nobody else can own the task."""
        self.holder, self.is_parked = holder, False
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
        sequence = history.sequence + 1
        event = RunEvent(type, history.task_id, history.agent, sequence, now(), payload, step, final, None, branch)
        data = encode(event)
        history.apply(event)
        self._types.append(type)
        self._events.append(data)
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
        data = encode(RunEvent("llm.stream", history.task_id, history.agent, 0, now(), payload, step))
        self._announce(["llm.stream"], [data], len(data))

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
            self._environment.write_soon(self._write)

    def _write(self) -> None:
        if self._notes:
            self.emit_notes()
        history, events, waiters = self.history, self._events, self._waiters
        if not waiters and (self.paused or not events):
            self._writing = False
            return
        summary = None
        if history.sequence > SUMMARY_FROM or history.round or history.size > SUMMARY_FROM_BYTES:
            self._warn_if_long()
            summary = history.summary()
        raw: Any = msgspec.Raw(b"[%b]" % b",".join(events))
        replica = self._environment.replica
        data = encode(JournalEntry(history.state, raw, replica, self.holder, self.done, self.is_parked, summary))
        history.size += len(data)
        self._sent = (self._types, events, len(data), waiters, history.sequence, time.monotonic())
        self._types, self._events, self._waiters, self.done = [], [], [], []
        mesh = self._mesh
        try:
            stream = mesh.subjects.journal_stream
            mesh.objects.append(stream, self._subject, data, history.seq, history.task_id, self._on_done)
        except Exception as error:  # other journals wait to be written in this callback
            self._fail(error)

    def _warn_if_long(self) -> None:
        history = self.history
        size = {"events": history.sequence - history.round_began, "bytes": history.size}
        if (size["events"] > LONG or size["bytes"] > LONG_BYTES) and not (history.is_long or history.state.ended):
            log().warning("a long journal is slow to replay: use run.continue_as_new", task=history.task_id, **size)
            self.emit("journal.long", size)

    def _fail(self, error: BaseException) -> None:
        self.failed = True
        self._on_failure(error)
        for waiter in self._sent[3] + self._waiters:
            waiter.cancel()

    def _on_done(self, append: asyncio.Future[int]) -> None:
        try:
            self.history.seq = append.result()
        except (Exception, asyncio.CancelledError) as error:
            self._fail(error)
            return
        types, events, size, waiters, self.stored_sequence, self.confirmed_at = self._sent
        if not ARTIFACTS.isdisjoint(types):
            self.history.artifacts_at = self.history.seq
        self._announce(types, events, size)
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
        self._writing = False
        if self._events or self._waiters or self._is_urgent:
            self._schedule()

    def _announce(self, types: list[str], events: list[bytes], size: int) -> None:
        bus = self._mesh.bus
        if sinks := self._environment.sinks:
            for data in events:
                sinks.put(data)
        if size > bus.max_payload:
            events = [data if len(data) <= bus.max_payload else _truncated(data) for data in events]
        bus.publish_all(self._live, zip(types, events))  # noqa: B905 (a keyword costs as much as the rest)


def _truncated(data: bytes) -> bytes:
    event = msgspec.json.decode(data, type=RunEvent)
    event.payload = {"truncated": True} | {key: event.payload[key] for key in ("state", "name") if key in event.payload}
    return encode(event)
