"""One stay of a task in a worker: from its claim until it ends, parks, or goes to another worker."""

import asyncio
from contextlib import suppress
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal, NoReturn, Protocol

import msgspec

from protolink_bus.background import log, running
from protolink_bus.data.events import RunEvent
from protolink_bus.data.failure import Failure
from protolink_bus.data.requests import Answer
from protolink_bus.data.task import TaskState
from protolink_bus.data.wire import Cancel, Submission, Wake
from protolink_bus.engine import parking
from protolink_bus.engine.branches import BranchTask, Interrupt, OpenStep, abort
from protolink_bus.engine.cancellation import CancellationToken
from protolink_bus.engine.clock import Alarm, Clock
from protolink_bus.engine.environment import Environment
from protolink_bus.engine.journal import Journal
from protolink_bus.engine.mismatch import Mismatch
from protolink_bus.engine.scope import Scope
from protolink_bus.engine.script import ENGINE, Recording
from protolink_bus.engine.steps import Steps
from protolink_bus.errors import BusError, ConflictError, RejectedError
from protolink_bus.mesh.history import History
from protolink_bus.mesh.queues import Queued

MAX_WAITING = 500
"""Waiting tasks that a worker keeps in memory for one agent. Any more are parked as soon as they can be."""
UNWINDING = 1.0
"""Seconds for code that was stopped to run its `finally` blocks."""
REPLAYS_FOR_CLEANUP = 3
"""How often a canceled task's replay may get stuck before the task ends with no clean-up."""

Ending = dict[str, Any]
"""The payload of a task's final event, with its new `artifacts`."""


class State(Enum):
    REPLAYING = auto()  # The code is given its recorded results. No step begins.
    RUNNING = auto()  # It has a slot.
    WAITING = auto()  # No step is at work, so it has given its slot back.
    CLEANING_UP = auto()  # The code has had the task's cancel, and may take steps for a limited time.
    DRAINING = auto()  # Its worker stops. Steps at work may finish, and no other begins.
    CLOSED = auto()  # The code can begin nothing more. What is left is to store why.


class Exit(Enum):
    ENDED = auto()
    PARKED = auto()
    HANDED_OVER = auto()
    MISMATCHED = auto()  # The code does not match the journal, or its replay is stuck.
    POSTPONED = auto()  # Something could not be stored, and is tried again.
    BEATEN = auto()  # Another worker's claim was stored first.
    REPLACED = auto()  # A successor has taken over.


class Program(Protocol):
    """What the engine runs."""

    async def perform(self) -> Ending:
        """The task's code, which runs in `Execution.root`."""

    async def before_end(self, ending: Ending) -> None: ...
    async def after_end(self) -> None: ...
    def take_answer(self, answer: Answer, stored_at: float) -> None: ...
    def offer(self, step: OpenStep, result: dict[str, Any] | None) -> None:
        """Pass what we know of an effect to our successor: its result, or None if it never began."""


class Execution:
    program: Program
    exit: Exit
    mismatch: Mismatch | None = None
    closed = is_catching_up = False
    is_stopped = False
    """The code was cancelled for good. That follows the closing, once no effect is under way."""
    _ending: Ending
    _wake_up = parking.NO_WAKE_UP
    _code: BranchTask | None = None
    _slot: Literal["held", "wanted"] | None = "held"
    _is_quarantined = False
    _changed: asyncio.Event | None = None
    _next_review: asyncio.Handle | None = None
    _cleanup_limit: asyncio.Handle | None = None
    _stopping: asyncio.Task[None] | None = None

    def __init__(self, environment: Environment, history: History, message: Queued, attempts: int = 0) -> None:
        self.environment, self.history, self.message = environment, history, message
        self.attempts = attempts
        """How often this worker has given up a replay of the task."""
        if not history.events:
            assert isinstance(message.body, Submission)
            history.submission = message.body
        self.canceled = history.canceling
        self.journal = Journal(environment, history, message.seq, self._lose)
        self.recording = Recording(history.events)
        self.root = Scope(self, "", self.recording.script(""))
        self.root.is_used = True
        self.steps = Steps(self)
        self.state = State.REPLAYING if history.events else State.RUNNING
        self._stopped = environment.loop.create_future()
        self._strays: set[asyncio.Task[Any]] = set()
        self._unstored: list[tuple[OpenStep, RunEvent]] = []
        """The newest results of effects, which an append may yet fail to store."""

    @cached_property
    def clock(self) -> Clock:
        return Clock(self.environment, self._is_settled, self._look, self._on_catching_up)

    @cached_property
    def token(self) -> CancellationToken:
        token = CancellationToken()
        if self.closed or self.root.is_cleaning_up or self.state is State.CLEANING_UP:
            token.cancel(self.canceled.reason if self.canceled else None)
        return token

    @cached_property
    def cleanup_token(self) -> CancellationToken:
        """For the steps of a clean-up, which the cancel is not meant to stop."""
        return CancellationToken()

    @property
    def scopes(self) -> list[Scope]:
        return [self.root, *self.steps.bodies.values()]

    def _enter(self, state: State) -> None:
        if self.state is State.WAITING:
            self.environment.waiting -= 1
        if state is State.WAITING:
            self.environment.waiting += 1
        self.state, self.closed = state, state is State.CLOSED
        self._notify()

    # From the claim to the exit

    async def main(self, program: Program) -> Exit:
        """It holds a slot at the start, and none at the end."""
        self.program = program
        try:
            await (self._resume() if self.history.events else self._start())
            if not self.closed:
                self.start_code()
            await self._stopped
            if not self.journal.failed:
                if self._stopping:
                    self.journal.unpause()
                    await self._stopping
                await (self._end() if self.exit is Exit.ENDED else self.release())
        except asyncio.CancelledError:
            if not self.journal.failed:  # the worker goes, and leaves the task to its lease
                self.close(Exit.REPLACED, force=True)
                raise
        except Exception as error:
            log().error("a task cannot go on for now", task=self.history.task_id, exc_info=error)
            self.close(Exit.POSTPONED, force=True)
            self.exit = self.exit if self.journal.failed else Exit.POSTPONED
        finally:
            self._give_slot_back()
            if self.is_stopped and not self.steps.in_flight and not self.root.takes_tasks:
                # With no cycle left, its payloads are freed now, and not by the collector.
                del self.program, self.steps, self.journal
        return self.exit

    async def _start(self) -> None:
        journal, message, cancels = self.journal, self.message, self.environment.mesh.cancels
        journal.paused = True  # so that the claim and the first step's start are one write
        submitted = {"state": TaskState.SUBMITTED, "message": message.seq, "submission": msgspec.Raw(message.data)}
        journal.emit("task.status", submitted)
        journal.emit("task.status", {"state": TaskState.WORKING, **self._claim()})
        if cancels.possible(self.history.task_id):
            await self.look_for_cancel()

    async def _resume(self) -> None:
        history, journal, environment = self.history, self.journal, self.environment
        crashed, max_crashes = history.holder == self.message.seq, environment.mesh.settings.max_crashes
        # Code that may not match tries first without a claim, so that trying leaves no trace.
        journal.dry_run, journal.paused = history.blocked is not None, True
        if crashed and history.crashes >= max(1, max_crashes - 3):
            await environment.quarantine.acquire()
            self._is_quarantined = True
        if environment.mesh.cancels.possible(history.task_id):  # in the claim, so that readers see no gap
            await self.look_for_cancel()
        journal.emit("task.resumed", {"reason": "crash" if crashed else "wake", **self._claim()})
        self.take(self.message)
        if not journal.dry_run:
            await journal.stored()
        await self.look_for_cancel()
        if history.crashes >= max_crashes:
            why = f"Its worker died {history.crashes} times in a row while running it, with no step finished between."
            self.end({"state": TaskState.FAILED, "failure": Failure("crashed", why)})

    def _claim(self) -> dict[str, Any]:
        return {"replica": self.environment.replica, "version": self.environment.version, "engine": ENGINE}

    async def look_for_cancel(self) -> None:
        if not self.canceled and (cancel := await self.environment.mesh.cancels.find(self.history.lineage)):
            self.cancel(cancel)

    def start_code(self) -> None:
        environment = self.environment
        self._code = BranchTask(self._run_code(), id(self), loop=environment.loop, context=environment.context.copy())
        self._code.branch = self.root.main

    async def _run_code(self) -> None:
        running.set((self.history.task_id, self.history.agent))
        self.journal.unpause()
        try:
            if self.state is State.REPLAYING and not self.root.replay:
                await self.go_live()
            self.steps.check_open()
            ending = await self.program.perform()
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            state = TaskState.REJECTED if isinstance(error, RejectedError) else TaskState.FAILED
            ending = {} if self.closed else {"state": state, "failure": Failure.of(error)}
        self._code = None
        self.end(ending)

    def on_replayed(self, scope: Scope) -> None:
        if scope is not self.root:
            scope.go_live()
        elif self.journal.dry_run:
            self.environment.background.start(self.go_live())
        else:
            self._leave_replay()

    async def go_live(self) -> None:
        if self.journal.dry_run and not self.closed:
            self.journal.dry_run = False
            await self.journal.stored()
            await self.look_for_cancel()
        self._leave_replay()

    def _leave_replay(self) -> None:
        if self.state is State.REPLAYING:
            self._enter(State.RUNNING)
            if self.canceled and self.root.main.task is None:
                self.end({})
            elif self.canceled:
                self._clean_up()
            if self.root.replay and not self.closed:
                self.root.go_live()

    async def _end(self) -> None:
        journal, cancels, ending = self.journal, self.environment.mesh.cancels, self._ending
        journal.dry_run = False
        if cancels.behind or (journal.confirmed_at and journal.in_doubt):
            await cancels.catch_up()  # if we were frozen, readers may show the task as canceled
        if self.canceled:
            reason = self.canceled.reason
            failure = Failure("canceled", "It was canceled." if reason is None else reason)
            ending = {"state": TaskState.CANCELED, "failure": failure}
        try:
            await self.program.before_end(ending)
        except Exception as error:
            journal.emit("task.blocked", {"reason": f"It cannot end yet, and will be tried again: {Failure.of(error)}"})
            self.exit = Exit.POSTPONED
            return await self.release()
        for artifact in ending.pop("artifacts", ()):
            journal.emit("task.artifact", {"artifact": artifact})
        journal.emit("task.status", ending, final=True)
        await journal.stored()
        self._give_slot_back()
        try:
            await self.program.after_end()
        except BusError as error:  # the redelivery tries again
            log().error("a task's end cannot be announced", task=self.history.task_id, cause=str(error))
            self.exit = Exit.POSTPONED
        return None

    async def release(self) -> None:
        """Store that nobody holds the task."""
        journal, history = self.journal, self.history
        try:
            if self._wake_up.due:
                await self.environment.mesh.queues.wake(history.agent, history.task_id, self._wake_up)
        except BusError as error:  # keep the queue message, which then serves as the timer
            log().error("a timer cannot be stored", task=history.task_id, cause=str(error))
            self.exit = Exit.POSTPONED
        if not journal.dry_run:
            journal.holder = 0
            if self.exit is Exit.PARKED:
                journal.done.append(self.message.seq)
            await journal.stored()

    # Admission

    def admits(self, step: OpenStep) -> bool:
        """Whether a step may begin, or go on after a wait. If not, it asks again once something has `changed`."""
        if step.is_late:
            return False
        if self.state is State.WAITING and self._slot is None:
            self._slot = "wanted"
            self.environment.slots.take(self._on_slot)
        if self.state is State.CLEANING_UP:
            return not (step.is_cleanup and self._threads())
        if self.state is State.DRAINING:
            self.review()
            return step.admitted or any(each.is_effect for each in step.enclosing())
        return self.state is State.RUNNING

    def changed(self) -> Any:
        self._changed = self._changed or asyncio.Event()
        return self._changed.wait()

    def _notify(self) -> None:
        if changed := self._changed:
            self._changed = None
            changed.set()

    def _on_slot(self) -> None:
        self._slot = "held"
        if self.state is State.WAITING:
            self._enter(State.RUNNING)
            self.review()
        else:
            self._give_slot_back()

    def _give_slot_back(self) -> None:
        self._end_quarantine()
        if self._slot == "held":
            self._slot = None
            self.environment.slots.give_back()

    def _end_quarantine(self) -> None:
        if self._is_quarantined:
            self._is_quarantined = False
            self.environment.quarantine.release()

    def record(self, step: OpenStep, type: str, payload: dict[str, Any]) -> RunEvent:
        """Emit a step's result. If it is an effect's and cannot be stored, it is offered to whoever goes on."""
        is_known = step.is_effect and (type != "action.canceled" or not step.begun)
        if is_known and self.journal.failed:
            self.program.offer(step, payload)
        event = self.steps.emit(step, type, payload)
        if is_known:
            if self._unstored and self._unstored[-1][1].sequence <= self.journal.stored_sequence:
                self._unstored.clear()
            self._unstored.append((step, event))
        if step.key in self.recording:
            self.recording.forget(step.key)
        if self._is_quarantined:
            self._end_quarantine()
        return event

    # Waiting

    def review(self) -> None:
        """Called when the last working step, or an effect, may have stopped."""
        if self._next_review:
            self._next_review.cancel()
            self._next_review = None
        if self.closed:
            if not (self.is_stopped or self.steps.effects):
                self._stop_code()
        elif not self.steps.working and (self.steps.waits or self.state is State.DRAINING):
            self._next_review = self.environment.loop.call_soon(self._rest, context=self.environment.context)

    def _rest(self) -> None:
        environment = self.environment
        if self.steps.working or self._slot == "wanted":
            return
        if self.state is State.DRAINING:
            self._try_to_leave(0)
        elif self.steps.waits and self.state in (State.RUNNING, State.WAITING):
            self._enter(State.WAITING)
            linger = environment.mesh.settings.linger if environment.waiting <= MAX_WAITING else 0
            self._next_review = environment.loop.call_later(linger, self._try_to_leave, 0)
            self._give_slot_back()

    def _try_to_leave(self, pause: float) -> None:
        steps = self.steps
        if steps.working or steps.effects or self._slot == "wanted":
            return None
        if self.state is State.DRAINING:
            if not any(scope.ready or scope.due for scope in self.scopes):
                return self.close(Exit.HANDED_OVER)
        elif self.state is not State.WAITING or not steps.waits:
            return None
        elif not self.is_catching_up and (wake_up := parking.wake_up(self.scopes, steps, self.history)):
            self._wake_up = wake_up
            return self.close(Exit.PARKED)
        pause = min(2 * pause + 0.001, 1)
        self._next_review = self.environment.loop.call_later(pause, self._try_to_leave, pause)
        return None

    @property
    def is_at_rest(self) -> bool:
        return self.state is State.WAITING and self._slot is None and not self.is_catching_up and self._is_settled()

    def _is_settled(self) -> bool:
        return not self.steps.in_transit and all(scope.is_settled for scope in self.scopes)

    def _on_catching_up(self, is_catching_up: bool) -> None:
        self.is_catching_up = is_catching_up
        self._notify()

    def alarms(self) -> list[Alarm]:
        timers = (timer.alarm for scope in self.scopes for timer in scope.timers.live.values())
        return [alarm for alarm in (*timers, *(alarm for _, alarm in self.steps.waits.values())) if alarm]

    # Signals

    def take(self, message: Queued) -> None:
        body = message.body
        if self.closed and not isinstance(body, Cancel):
            return
        if isinstance(body, Answer):
            self.program.take_answer(body, message.time)
        elif isinstance(body, Cancel):
            self.cancel(body)
        elif isinstance(body, Wake) and body.due is None:
            self.steps.signal(body.step)
        elif isinstance(body, Wake) and body.due:  # by another replica's clock, which may be ahead of ours
            for alarm in self.alarms():
                if alarm.due <= body.due:
                    alarm.ring()

    async def receive(self, message: Queued) -> bool:
        """Take in a queue message other than our own. True once it is journaled, and so may be acknowledged."""
        if self.closed or self.journal.dry_run:
            return False
        self.take(message)
        self.journal.done.append(message.seq)
        stored = self.journal.stored()
        await asyncio.wait([stored])
        return not stored.cancelled()

    async def _look(self) -> None:
        """Take in the answers and wake-ups that are stored for the task, and have not been delivered yet."""
        if any(alarm is None or alarm.kind == "deadline" for _, alarm in self.steps.waits.values()):
            with suppress(BusError):  # a timer must fire all the same
                for message in await self.environment.mesh.queues.signals(self.history.agent, self.history.task_id):
                    self.take(message)

    def drain(self) -> None:
        """Begin no further step, and hand the task over as soon as none is at work."""
        if self.state is State.REPLAYING:
            self.close(Exit.HANDED_OVER)
        elif not self.closed:
            self._enter(State.DRAINING)
            if self.steps.waits:
                self.review()

    # Cancel

    def cancel(self, cancel: Cancel) -> None:
        if self.canceled or self.history.state.ended:
            return
        self.canceled = cancel
        if self.closed:
            if self.exit is Exit.ENDED:
                self._stop_code()
        elif self.root.main.task is None and not self.root.replay:  # no code has run, or none that left a record
            self.end({})
        else:
            if self.history.canceling is None:
                self.journal.emit("task.canceling", {"reason": cancel.reason} if cancel.reason else {})
            if self.state is not State.REPLAYING:
                self._clean_up()

    def _clean_up(self) -> None:
        if self.state is not State.DRAINING:
            self._enter(State.CLEANING_UP)
        self.on_cancel_delivered()
        self.on_thread_end()
        self.root.interrupt(Interrupt(of_task=True))
        for step in list(self.steps.in_flight.values()):
            if step.branch is None and not (step.parent and step.parent.key in self.steps.in_flight):
                abort(step.task)

    def on_cancel_delivered(self) -> None:
        if "token" in self.__dict__:
            self.token.cancel(self.canceled.reason if self.canceled else None)

    def _threads(self) -> list[Scope]:
        """The sync code that the cancel has found at work."""
        return [scope for scope in self.scopes if scope.is_in_thread and scope.wanted]

    def on_thread_end(self) -> None:
        """The time for clean-up begins once there is no sync code to wait for."""
        if self.canceled and not self.closed:
            if self._cleanup_limit:
                self._cleanup_limit.cancel()
            environment = self.environment
            limit = environment.mesh.settings.cleanup_timeout
            self._cleanup_limit = environment.loop.call_later(limit, self._on_time_up, context=environment.context)
            self._notify()

    def _on_time_up(self) -> None:
        if threads := self._threads():
            for scope in threads:
                abort(scope.main.task)
        else:
            log().warning("a canceled task's clean-up is out of time", task=self.history.task_id)
            self.end({}, force=True)

    # Closing

    def end(self, ending: Ending, force: bool = False) -> None:
        if not self.closed:
            self._ending = ending
            self.journal.paused = True  # so that the last result and the end are one write
            self.close(Exit.ENDED, force)

    def on_mismatch(self, mismatch: Mismatch) -> None:
        """Leave the task as it is, for a replica whose code matches its journal."""
        if self.closed:
            return None
        self.mismatch = mismatch
        if self.canceled and (mismatch.is_certain or self.attempts >= REPLAYS_FOR_CLEANUP):
            log().warning("a task ends with no clean-up", task=self.history.task_id, cause=mismatch.reason)
            return self.end({})
        if not self.journal.dry_run:
            log().warning("a task does not match this code", task=self.history.task_id, cause=mismatch.reason)
            lead = (
                "waits for a worker whose code matches its journal" if mismatch.is_certain else "is tried again later"
            )
            blocked = {"reason": f"It {lead}. {mismatch.reason}", "version": self.environment.version}
            self.journal.emit("task.blocked", blocked)
        return self.close(Exit.MISMATCHED)

    def _lose(self, error: BaseException) -> None:
        """An append has failed. What we know of effects goes to the successor."""
        for step, event in self._unstored:
            if event.sequence > self.journal.stored_sequence:
                self.program.offer(step, event.payload)
        for step in self.steps.effects:
            if not step.begun:
                self.program.offer(step, None)
        self.close(Exit.POSTPONED)
        if not isinstance(error, ConflictError):
            log().error("a journal cannot be written", task=self.history.task_id, cause=str(error))
            self.exit = Exit.POSTPONED
        elif self.journal.confirmed_at:
            log().warning("another worker has taken a task over", task=self.history.task_id)
            self.exit = Exit.REPLACED
        else:
            self.exit = Exit.BEATEN
        if not self._stopped.done():
            self._stopped.set_result(None)

    def close(self, exit: Exit, force: bool = False) -> None:
        """From here on the code can begin nothing. Unless forced, the effects under way finish first."""
        if not self.closed:
            self.exit = exit
            self.journal.emit_notes()
            self._enter(State.CLOSED)
            for key, body in self.steps.bodies.items():
                for step in self.steps.in_flight[key].enclosing() if body.replay else ():
                    step.is_effect = False  # it will come no further
            for scope in self.scopes:
                scope.stop()
            if "clock" in self.__dict__:
                self.clock.stop()
        if force or not (self.steps.in_flight and self.steps.effects):
            self._stop_code()
        else:
            self.journal.unpause()

    async def refuse(self) -> NoReturn:
        """What a step gets once the execution is closed. While an effect finishes, it must not upset that."""
        await (asyncio.sleep(0) if self.is_stopped else self.environment.loop.create_future())
        raise asyncio.CancelledError

    def own(self, task: asyncio.Task[Any]) -> None:
        """A task from a step's body that must not outlive the execution."""
        self._strays.add(task)
        task.add_done_callback(self._strays.discard, context=self.environment.context)

    def _stop_code(self) -> None:
        if self.is_stopped:
            return
        self.is_stopped = True
        for timer in self._next_review, self._cleanup_limit:
            if timer:
                timer.cancel()
        for name in "token", "cleanup_token":
            if name in self.__dict__:
                self.__dict__[name].cancel(self.canceled.reason if self.canceled else None)
        if self.exit is Exit.ENDED:
            for step in self.steps.in_flight.values():
                if step.admitted or step.resumed:
                    self.steps.emit(step, "action.canceled", {})
                if step.partial:
                    self.steps.keep_partial(step)
        if tasks := self._tasks():
            for task in tasks:
                task.is_swept = True
            for task in tasks:
                abort(task)
            self._stopping = self.environment.background.start(self._await_tasks())
        else:
            self.root.close()
        if not self._stopped.done():
            self._stopped.set_result(None)

    def _tasks(self) -> list[Any]:
        """The asyncio tasks that it owns, and those of others that are inside its steps."""
        owned = (task for scope in self.scopes for task, branch in scope.branches.items() if branch.is_owned)
        tasks = dict.fromkeys(
            [self._code, *owned, *self._strays, *(step.task for step in self.steps.in_flight.values())]
        )
        return [task for task in tasks if task and not task.done()]

    async def _await_tasks(self) -> None:
        """Code may ignore a cancel, or start new tasks as it unwinds."""
        try:
            for _ in range(3):
                if tasks := self._tasks():
                    await asyncio.wait(tasks, timeout=UNWINDING)
                    for task in self._tasks():
                        abort(task)
            if self._tasks():
                log().warning("a task's code ignores its cancel, and runs on", task=self.history.task_id)
        finally:
            self.root.close()
