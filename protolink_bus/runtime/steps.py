"""The journaled step, the one primitive: on a resume, a step that has finished gives its recorded result."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import TYPE_CHECKING, Any

import msgspec

from protolink_bus.data.events import RunEvent
from protolink_bus.data.failure import Failure
from protolink_bus.data.ids import now, short_hash
from protolink_bus.data.values import canonical
from protolink_bus.errors import DeniedError
from protolink_bus.mesh.history import RESULTS, SUCCESSES
from protolink_bus.runtime.rounds import Rounds

if TYPE_CHECKING:
    from protolink_bus.data.requests import RunAction
    from protolink_bus.runtime.execution import Execution


class Step:
    """A step in flight."""

    __slots__ = ("action", "attempt", "begun", "key", "parent", "partial", "pinned", "streamed", "task", "waits")

    def __init__(self, key: str, parent: "Step | None", task: "asyncio.Task[Any] | None") -> None:
        self.key = key
        self.parent = parent
        self.task = task
        self.waits = 0
        """How many waits inside it are pending. With none, it is at work."""
        self.pinned = False
        """Its effect is under way and cannot be repeated, so its task must stay in memory."""
        self.begun = False
        self.partial: list[str] | None = None
        self.streamed = 0
        """How many characters of `partial` `run.stream` has sent."""
        self.action: RunAction
        self.attempt: str

    def enclosing(self) -> Iterator["Step"]:
        step: Step | None = self
        while step:
            yield step
            step = step.parent


scope: ContextVar[tuple[Step | None, str]] = ContextVar("scope", default=(None, ""))
"""The step that the running code is inside, and the label that keeps its steps apart from equal ones elsewhere."""


@contextmanager
def labelled(label: str) -> Iterator[None]:
    step, outer = scope.get()
    token = scope.set((step, short_hash(f"{outer} {label}".encode(errors="replace"))))
    try:
        yield
    finally:
        scope.reset(token)


class Steps:
    def __init__(self, execution: "Execution") -> None:
        self._execution = execution
        self._records = execution.history.steps
        self._occurrences: dict[str, int] = {}
        self.in_flight: dict[str, Step] = {}
        self.waits: dict[str, tuple[asyncio.Future[None], datetime | None]] = {}
        self._signals: dict[str, Any] = {}
        self._rounds = Rounds(execution.host.loop)
        self.working = 0
        """The steps in flight that do not wait, and those whose result has yet to go out."""

    def key(self, *identity: Any) -> str:
        """A key from what a step is and its occurrence among equals, whatever other steps ran before it."""
        step, label = scope.get()
        key = short_hash(canonical((label, identity)))
        if step is not None:
            key = f"{step.key}/{key}"
        self._occurrences[key] = occurrence = self._occurrences.get(key, 0) + 1
        return key if occurrence == 1 else f"{key}-{occurrence}"

    async def run(
        self,
        key: str,
        name: str,
        work: Callable[[Step], Awaitable[Any]],
        completed: str = "action.completed",
        failed: str = "action.failed",
    ) -> Any:
        """Give the step's recorded result or raise its recorded error, after doing its work if it has neither.

        `work` returns plain JSON, so that a first run and a resume see the same.
        """
        execution, cause = self._execution, None
        record = self._records.get(key)
        finished = record is not None and record.type in RESULTS
        if execution.replay is not None and "/" not in key:
            await execution.replay.reach(key, finished)
        if record is None or not finished:
            if not execution.gate.open:
                await execution.gate.admit()
            parent, label = scope.get()
            step = self.in_flight[key] = Step(key, parent, asyncio.current_task(execution.host.loop))
            token = scope.set((step, label))
            self.working += 1
            try:
                if execution.reuse and (reused := execution.reuse.result(key)):
                    record = self._record(step, *reused)
                else:
                    record = self._record(step, completed, {"name": name, "result": await work(step)})
            except asyncio.CancelledError:
                if not execution.closed:
                    execution.writer.emit("action.canceled", {"name": name}, key)
                raise
            except (KeyboardInterrupt, GeneratorExit):
                raise
            except BaseException as error:
                kind = "action.denied" if isinstance(error, DeniedError) and not step.begun else failed
                record, cause = self._record(step, kind, {"name": name, "failure": Failure.of(error)}), error
            finally:
                scope.reset(token)
                del self.in_flight[key]
                self.working -= not step.waits
                if step.pinned or not self.working:
                    self._on_quiet()
            if parent is None and self._rounds.pausing:
                await self._next_round()
            elif parent is None and self.in_flight:
                self._rounds.pause()
        if record.type in SUCCESSES:
            return record.payload["result"]
        raise msgspec.convert(record.payload["failure"], Failure).exception() from cause

    def _record(self, step: Step, type: str, payload: dict[str, Any]) -> RunEvent:
        if self._rounds.waiters and step.parent is None:
            payload["same_round"] = True
        return self._execution.record(step, type, payload)

    async def _next_round(self) -> None:
        self.working += 1
        try:
            await self._rounds.join()
        finally:
            self.working -= 1
            if not self.working:
                self._on_quiet()

    def _on_quiet(self) -> None:
        execution = self._execution
        if not execution.stopped and (self.waits or not execution.gate.open):
            execution.gate.on_quiet()

    def instant(self, type: str, identity: Any, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """A step that takes no time: an event that is emitted once, however often the code is resumed."""
        key = self.key(type, identity)
        if self._execution.replay is not None:
            self._execution.replay.note(key)
        if (record := self._records.get(key)) is None:
            reused = self._execution.reuse and self._execution.reuse.result(key)
            record = self._execution.emit(type, reused[1] if reused else {**make(), "instant": True}, key)
        return record.payload

    async def begin(self, step: Step, type: str, payload: dict[str, Any]) -> None:
        """Store the start of an effect. That proves, too, that no successor has taken the task over."""
        execution = self._execution
        execution.emit(type, payload, step.key)
        while True:
            await execution.writer.stored()
            if execution.host.mesh.cancels.behind:
                await execution.host.mesh.cancels.catch_up()
            if not execution.in_doubt:  # or else we were frozen or cut off meanwhile
                break
        if execution.closed:
            raise asyncio.CancelledError
        step.begun = True

    async def wait(self, key: str, due: datetime | None = None) -> Any:
        """Wait, at no cost, for `signal(key)` or until `due`. Gives the signal's value, or None.

        The task may be parked meanwhile; then this never returns, and the step is run again on the resume.
        """
        if key not in self._signals and (due is None or due > now()):
            execution, inside = self._execution, scope.get()[0]
            execution.check_open()
            signalled = execution.host.loop.create_future()
            self.waits[key] = (signalled, due)
            timer = due and execution.host.loop.call_later((due - now()).total_seconds(), self.signal, key)
            steps = [step for step in inside.enclosing() if step.key in self.in_flight] if inside else []
            for step in steps:
                self.working -= not step.waits
                step.waits += 1
            if not self.working:
                execution.gate.on_quiet()
            try:
                await signalled
            finally:
                self.waits.pop(key, None)
                if timer:
                    timer.cancel()
                for step in steps:
                    step.waits -= 1
                    self.working += not step.waits and step.key in self.in_flight
            if not execution.gate.open:
                await execution.gate.admit(resuming=True)
        return self._signals.pop(key, None)

    def signal(self, key: str, value: Any = None) -> None:
        if value is not None or key not in self._signals:
            self._signals[key] = value
        if (wait := self.waits.pop(key, None)) and not wait[0].done():
            wait[0].set_result(None)
            self._execution.gate.on_activity()

    @property
    def pinned(self) -> bool:
        return any(step.pinned for step in self.in_flight.values())
