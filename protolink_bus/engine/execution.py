"""One stay of a task in a worker: from its claim until it ends, parks, or goes to another worker."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Any, Protocol

from protolink_bus.background import log, running
from protolink_bus.data.failure import Failure
from protolink_bus.data.requests import Answer
from protolink_bus.data.task import TaskState
from protolink_bus.data.wire import Cancel, Submission, Wake
from protolink_bus.engine import claims, owned
from protolink_bus.engine.admission import Admission, State
from protolink_bus.engine.branches import BranchTask, OpenStep, follows_a_cancel
from protolink_bus.engine.cancellation import CancellationToken
from protolink_bus.engine.claims import Ending
from protolink_bus.engine.cleanup import Cleanup
from protolink_bus.engine.clock import Clock
from protolink_bus.engine.environment import Environment
from protolink_bus.engine.journal import Journal
from protolink_bus.engine.mismatch import Mismatch
from protolink_bus.engine.parking import Parking
from protolink_bus.engine.place import Place, has_begun, waits_for_turn
from protolink_bus.engine.quarantine import places_for
from protolink_bus.engine.scope import Scope
from protolink_bus.engine.script import Recording
from protolink_bus.engine.steps import Steps
from protolink_bus.errors import BusError, ConflictError, RejectedError
from protolink_bus.mesh.history import History
from protolink_bus.mesh.limits import PLACE
from protolink_bus.mesh.queues import Queued

REPLAYS_FOR_CLEANUP = 3
"""How often a canceled task's replay may get stuck before the task ends with no clean-up."""


class Exit(Enum):
    ENDED = auto()
    PARKED = auto()
    CONTINUED = auto()  # Its round is over, and another execution begins the next.
    HANDED_OVER = auto()
    MISMATCHED = auto()  # The code does not match the journal, or its replay is stuck.
    POSTPONED = auto()  # Something could not be stored, and is tried again.
    BEATEN = auto()  # Another worker's claim was stored first.
    REPLACED = auto()  # A successor has taken over.


class Program(Protocol):
    """What the engine runs."""

    async def perform(self) -> Ending:
        """The task's code, which runs in `Steps.root`."""

    async def before_round_end(self) -> None: ...
    async def before_end(self, ending: Ending) -> None: ...
    async def after_end(self) -> None: ...
    def take_answer(self, answer: Answer, stored_at: float) -> None: ...
    def offer(self, step: OpenStep, result: dict[str, Any] | None) -> None:
        """Pass what we know of an effect to our successor: its result, or None if it never began."""


class Execution:
    program: Program
    exit: Exit
    mismatch: Mismatch | None = None
    vouched: frozenset[str] = frozenset()
    """The packages whose code waits only for itself."""
    _ending: Ending
    _wake_up: Wake
    _is_leaving = _is_held_back = False
    _place: Place | None = None
    _code: BranchTask | None = None
    """The main task, while it runs the task's code."""
    _token: CancellationToken | None = None
    _clock: Clock | None = None
    _parking: Parking | None = None
    cleanup: Cleanup | None = None
    _cleanup_failure: str | None = None
    _unwinding: asyncio.Task[None] | None = None

    def __init__(self, environment: Environment, history: History, message: Queued, attempts: int = 0) -> None:
        self.environment, self.history, self.message = environment, history, message
        self.attempts = attempts
        """How often this worker has given up a replay of the task."""
        if not history.events:
            assert isinstance(message.body, Submission)
            history.submission = message.body
        self.canceled = history.canceling
        self.hears_of_children = history.is_parked and not (isinstance(message.body, Wake) and message.body.due)
        """Each child that has ended has sent word. After a crash, or when a deadline may be due, they are looked at."""
        self.journal = Journal(environment, history, message.seq, self._on_write_failed)
        self.admission = Admission(environment, State.REPLAYING if history.events else State.RUNNING)
        self.recording = Recording(history.events)
        self.steps = Steps(self)
        if environment.line:
            self._place = Place(environment, environment.line, self.admission, self.journal)

    @property
    def clock(self) -> Clock:
        if self._clock is None:
            self._clock = Clock(
                self.environment, self._is_settled, self._take_stored, self._has_unknown, self.admission.on_catching_up
            )
        return self._clock

    def _has_unknown(self) -> bool:
        return any(step.is_unknown for step in self.steps.in_flight.values())

    @property
    def is_open(self) -> bool:
        return self.admission.is_open

    # From the claim to the exit

    def start(self, program: Program, on_exit: Callable[["Execution"], None]) -> None:
        """It holds a slot now, and none by the time of `on_exit`."""
        self.program, self._on_exit, environment = program, on_exit, self.environment
        self.journal.paused = True  # so that the claim and the first step's start are one write
        if self.history.events:
            # Code that may not match tries first without a claim, so that trying leaves no trace.
            self.journal.dry_run |= self.history.blocked is not None
        else:
            claims.submit(self.journal, self.message)
            if self._place is None or waits_for_turn(self.history):
                claims.begin(environment, self.journal)
        self._main = self._code = BranchTask(
            self._run(), id(self), loop=environment.loop, context=environment.context.copy()
        )
        self._main.branch, self._main.on_shutdown = self.steps.root.main, self._on_shutdown

    async def _run(self) -> None:
        task = self._main
        try:
            await self.claim()
        except asyncio.CancelledError:
            self.close(Exit.POSTPONED)
        except Exception as error:
            log().error("a task cannot be taken up for now", task=self.history.task_id, exc_info=error)
            self.close(Exit.POSTPONED)
        running.set((self.history.task_id, self.history.agent))
        try:
            self.steps.check_open()
            self.journal.unpause()
            if self.admission.state is State.REPLAYING and not self.steps.root.replay:
                await self.go_live()
                self.steps.check_open()
            ending = await self.program.perform()
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            state = TaskState.REJECTED if isinstance(error, RejectedError) else TaskState.FAILED
            has_failed = self.is_open and not self.canceled
            ending = {"state": state, "failure": Failure.of(error).for_callers()} if has_failed else {}
            if self.is_open and self.canceled and follows_a_cancel(error):
                self._cleanup_failure = str(Failure.of(error))
        self._code = task.branch = task.on_shutdown = None
        if self.is_open and not (self.steps.in_flight or task._must_cancel):  # the usual end needs no other task
            task.is_finishing = self._is_leaving = True
            self.end(ending)
            await self._leave()
        else:
            self.end(ending)

    def _on_shutdown(self) -> None:
        """The process is going, which is no fault of the task's."""
        self.close(Exit.HANDED_OVER, force=True)

    def _leave_soon(self) -> None:
        if not self._is_leaving:
            self._is_leaving = True
            self.environment.background.start(self._leave())

    async def _leave(self) -> None:
        """Store why the execution has closed."""
        journal = self.journal
        try:
            if self._unwinding and not journal.failed:
                journal.unpause()
                await self._unwinding
            if not journal.failed:
                await (self._end() if self.exit is Exit.ENDED else self.release())
        except asyncio.CancelledError:
            if not journal.failed:  # the worker goes, and leaves the task to its lease
                raise
        except Exception as error:
            log().error("a task cannot go on for now", task=self.history.task_id, exc_info=error)
            self.exit = self.exit if journal.failed else Exit.POSTPONED
        self.admission.give_slot_back()
        if self._place and not (journal.failed or journal.dry_run):
            self._place.leave(self._is_held_back, goes_on=self.exit not in (Exit.PARKED, Exit.MISMATCHED))
        self._on_exit(self)
        if not (self.steps.root.takes_tasks or self.steps.in_flight):
            # With no cycle left, its payloads are freed now, and not by the collector.
            del self.program, self.steps, self.journal

    async def claim(self) -> None:
        history, journal, environment = self.history, self.journal, self.environment
        may_be_canceled = environment.mesh.cancels.possible(history.task_id)
        if not history.events:
            if may_be_canceled:
                await self.look_for_cancel()
            if self._place and self.is_open:
                await self._admit(await self._ask_for_place())
            return
        after_crash, max_crashes = history.holder == self.message.seq, environment.mesh.settings.max_crashes
        # A worker that was replaced may have sent its result, or word that it lives.
        signals = await environment.mesh.queues.signals(history.agent, history.task_id) if after_crash else []
        refusal = await self._ask_for_place() if self._place and not journal.dry_run else None
        if after_crash and not refusal and (places := places_for(len(history.crashed) + 1, max_crashes)):
            await self.admission.begin_quarantine(places)
        claims.resume(environment, journal, after_crash)
        if may_be_canceled:  # in the same write, so that readers who showed it as canceled go on doing so
            await self.look_for_cancel()
        for message in self.message, *signals:
            self.take(message)
        if not journal.dry_run:
            await self._admit(refusal if len(history.crashed) < max_crashes else None)
            if self._is_held_back:
                return
            await journal.stored()
        await self.look_for_cancel()
        if (crashes := len(history.crashed)) >= max_crashes:
            why = f"Its worker died {crashes} times in a row while running it, with no step finished between."
            self.end({"state": TaskState.FAILED, "failure": Failure("crashed", why)})

    async def _ask_for_place(self) -> str | None:
        """Why the task must wait, if it must."""
        if self._place is None or self.canceled or isinstance(self.message.body, Cancel):  # clean-up needs none
            return None
        return None if waits_for_turn(self.history) else await self._place.take(not has_begun(self.history))

    async def take_place(self) -> None:
        """For a task that has waited its turn. If it gets none, it parks here."""
        if self._place and not (self.admission.place or self.canceled or self.journal.dry_run):
            await self._admit(await self._place.take(begins=True))
            self.steps.check_open()

    async def _admit(self, refusal: str | None) -> None:
        if not self.is_open:
            return
        if self.canceled:
            await self.admission.take_slot()
        elif refusal and self._place:
            claims.hold(self.journal, refusal, self._place.begins)
            self._is_held_back, self._wake_up = True, Wake()
            if self.steps.root.main.task is None:  # with no code to stop, the claim and the parking are one write
                self._code = None
            self.close(Exit.PARKED)
        else:
            claims.admit(self.environment, self.journal)

    def on_replayed(self, scope: Scope) -> None:
        if scope is not self.steps.root:
            scope.go_live()
        elif self.journal.dry_run:
            self.environment.background.start(self.go_live())
        else:
            self._leave_replay()

    async def go_live(self) -> None:
        if self.is_open and self.journal.dry_run:
            self.journal.dry_run = False
            await self.journal.stored()
            await self.look_for_cancel()
            await self._admit(await self._ask_for_place())
        self._leave_replay()

    def _leave_replay(self) -> None:
        if self.admission.state is State.REPLAYING:
            self.admission.enter(State.RUNNING)
            if self.canceled:
                self._clean_up()
            if self.is_open and self.steps.root.replay:
                self.steps.root.go_live()

    async def _end(self) -> None:
        journal, cancels, ending = self.journal, self.environment.mesh.cancels, self._ending
        journal.dry_run = False
        if cancels.behind or (journal.confirmed_at and journal.in_doubt):
            await cancels.catch_up()  # if we were frozen, readers may show the task as canceled
        if self.canceled:
            reason = "It was canceled." if self.canceled.reason is None else self.canceled.reason
            ending = {"state": TaskState.CANCELED, "failure": Failure("canceled", reason)}
            in_steps = (each.payload for each in self.history.steps.values() if "in_cleanup" in each.payload)
            if why := self._cleanup_failure or next((each["in_cleanup"] for each in in_steps), None):
                log().warning("a canceled task's clean-up has failed", task=self.history.task_id, cause=why)
                ending["cleanup_failure"] = why
        try:
            await self.program.before_end(ending)
        except Exception as error:
            journal.emit("task.blocked", {"reason": f"It cannot end yet, and will be tried again: {Failure.of(error)}"})
            self.exit = Exit.POSTPONED
            await self.release()
            return
        await claims.end(journal, ending)
        self.admission.give_slot_back()
        try:
            await self.program.after_end()
        except BusError as error:  # the redelivery tries again
            log().error("a task's end cannot be announced", task=self.history.task_id, cause=str(error))
            self.exit = Exit.POSTPONED

    async def release(self) -> None:
        if self.exit is Exit.CONTINUED:
            self.journal.dry_run = False
            await self.program.before_round_end()
            self.journal.emit("task.continued", self._ending)  # the queue message stays, and starts the next round
        try:
            if self.exit is Exit.PARKED:
                await claims.park(self.environment, self.journal, self._wake_up)
                self.journal.is_parked = not (self._is_held_back or self.steps.has_signal(self.history.started))
        except BusError as error:  # keep the queue message, which then serves as the timer
            log().error("a timer cannot be stored", task=self.history.task_id, cause=str(error))
            self.exit = Exit.POSTPONED
        await claims.release(self.journal)

    # Waiting

    def review(self) -> None:
        """Called when the last working step, or an effect, may have stopped."""
        state = self.admission.state
        if state is State.CLOSING and not self.steps.effects:
            self._stop_code()
        elif self.is_open and not self.steps.working and (self.steps.waits or state is State.DRAINING):
            if self._parking is None:
                self._parking = Parking(self.environment, self.admission, self.steps, self.history, self._on_rest)
            self._parking.review()

    def _on_rest(self, wake_up: Wake | None) -> None:
        if wake_up:
            self._wake_up = wake_up
        self.close(Exit.PARKED if wake_up else Exit.HANDED_OVER)

    @property
    def is_at_rest(self) -> bool:
        admission = self.admission
        is_waiting = admission.state is State.WAITING and not (admission.slot or admission.is_catching_up)
        return is_waiting and self._is_settled()

    def _is_settled(self) -> bool:
        """Whether the code has acted on all that it was given."""
        return not self.steps.in_transit and all(scope.is_settled for scope in self.steps.scopes)

    def drain(self) -> None:
        """Begin no further step, and hand the task over as soon as none is at work."""
        if self.admission.state is State.REPLAYING:
            self.close(Exit.HANDED_OVER)
        elif self.is_open:
            self.admission.enter(State.DRAINING)
            if self.steps.waits:
                self.review()

    # Signals

    def take(self, message: Queued) -> None:
        body = message.body
        if isinstance(body, Cancel):
            self.cancel(body)
        elif self.is_open and isinstance(body, Answer):
            self.program.take_answer(body, message.time)
        elif self._place and isinstance(body, Wake) and body.step == PLACE:
            self._place.wake()
        elif self.is_open and isinstance(body, Wake):
            self.steps.wake(body)
            if body.returned in self.history.crashed:
                self.journal.emit("worker.returned", {"replica": body.returned})

    async def receive(self, message: Queued) -> bool:
        """Take in a queue message other than our own. True once it is journaled, and so may be acknowledged."""
        if not self.is_open or self.journal.dry_run:
            return False
        self.take(message)
        self.journal.done.append(message.seq)
        stored = self.journal.stored()
        await asyncio.wait([stored])
        return not stored.cancelled()

    async def _take_stored(self) -> None:
        """Take in the answers and wake-ups that are stored for the task, and have not been delivered yet."""
        if any(alarm is None or alarm.kind == "deadline" for _, alarm in self.steps.waits.values()):
            with suppress(BusError):  # a timer must fire all the same
                for message in await self.environment.mesh.queues.signals(self.history.agent, self.history.task_id):
                    self.take(message)

    # Cancel

    @property
    def token(self) -> CancellationToken:
        self._token = self._token or CancellationToken()
        if not self.is_open or self.cleanup or self.steps.root.is_cleaning_up:
            self.cancel_token()
        return self._token

    def cancel_token(self) -> None:
        if self._token:
            self._token.cancel(self.canceled.reason if self.canceled else None)

    async def look_for_cancel(self) -> None:
        if not self.canceled and (cancel := await self.environment.mesh.cancels.find(self.history.lineage)):
            self.cancel(cancel)

    def cancel(self, cancel: Cancel) -> None:
        if self.canceled or self.history.state.ended:
            return
        self.canceled = cancel
        if not self.is_open:
            if self.exit is Exit.ENDED:
                self._stop_code()
            return
        if self.steps.root.main.task or self.steps.root.replay:
            self.journal.emit("task.canceling", {"reason": cancel.reason} if cancel.reason else {})
        if self.admission.state is not State.REPLAYING:
            self._clean_up()

    def _clean_up(self) -> None:
        if self.steps.root.main.task is None:  # no code has run, or none that left a record
            self.end({})
            return
        if self.admission.state is not State.DRAINING:
            self.admission.enter(State.CLEANING_UP)
        self.cleanup = Cleanup(self.environment, self.admission, self.steps, self._on_cleanup_timeout)
        self.cancel_token()
        self.cleanup.begin()

    def on_thread_end(self) -> None:
        if self.cleanup:
            self.cleanup.restart_limit()

    def _on_cleanup_timeout(self) -> None:
        if self.is_open:
            self._cleanup_failure = "It took longer than cleanup_timeout."
        self.end({})
        self._stop_code()

    # Closing

    def end(self, ending: Ending) -> None:
        if self.is_open:
            self._ending = ending
            self.journal.paused = True  # so that the last result and the end are one write
            self.close(Exit.ENDED)

    def continue_with(self, marker: dict[str, Any]) -> None:
        if self.is_open:
            self._ending = marker
            self.close(Exit.CONTINUED)

    def on_mismatch(self, mismatch: Mismatch) -> None:
        """Leave the task as it is, for a replica whose code matches its journal."""
        if not self.is_open:
            return
        self.mismatch = mismatch
        if self.canceled and (mismatch.is_certain or self.attempts >= REPLAYS_FOR_CLEANUP):
            self._cleanup_failure = mismatch.reason
            self.end({})
            return
        if not self.journal.dry_run:
            log().warning("a task does not match this code", task=self.history.task_id, cause=mismatch.reason)
            self.journal.emit("task.blocked", {"reason": mismatch.status, "version": self.environment.version})
        self.close(Exit.MISMATCHED)

    def offer(self, step: OpenStep, result: dict[str, Any] | None) -> None:
        self.program.offer(step, result)

    def _on_write_failed(self, error: BaseException) -> None:
        self.steps.offer_effects()
        self.close(Exit.POSTPONED)
        if not isinstance(error, ConflictError):
            log().error("a journal cannot be written", task=self.history.task_id, cause=str(error))
            self.exit = Exit.POSTPONED
        elif self.journal.confirmed_at:
            log().warning("another worker has taken a task over", task=self.history.task_id)
            self.exit = Exit.REPLACED
        else:
            self.exit = Exit.BEATEN
        self._leave_soon()  # an effect may go on, but the task is no longer ours

    def close(self, exit: Exit, force: bool = False) -> None:
        """From here on the code can begin nothing. Unless forced, the effects under way finish first."""
        if self.is_open:
            self.exit = exit
            self.journal.emit_notes()
            self.admission.enter(State.CLOSING)
            self.steps.stop_ordering()
            if self._clock:
                self._clock.stop()
        if self.admission.state is State.CLOSING:
            if force or not (self.steps.in_flight and self.steps.effects):
                self._stop_code()
            else:
                self.journal.unpause()

    def _stop_code(self) -> None:
        if self.admission.state is State.CLOSED:
            return
        self.admission.enter(State.CLOSED)
        self.cancel_token()
        for part in self._parking, self.cleanup:
            if part:
                part.stop()
        if self.exit is Exit.ENDED and self.steps.in_flight:
            self.steps.record_cut_short()
        if tasks := self._tasks():
            owned.stop(tasks)
            self._unwinding = self.environment.background.start(self._await_tasks())
        else:
            self.steps.root.close()
        self._leave_soon()

    def _tasks(self) -> list[Any]:
        tasks = self.steps.tasks()
        return [task for task in ([self._code, *tasks] if self._code else tasks) if not task.done()]

    async def _await_tasks(self) -> None:
        try:
            await owned.wait_until_gone(self._tasks, self.history.task_id)
        finally:
            self.steps.root.close()
