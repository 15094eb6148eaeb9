"""A piece of code that is replayed as a whole: a handler, or the body of a step."""

import asyncio
import inspect
import time
import zlib
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context, copy_context
from functools import partial
from typing import Any, Protocol

from protolink_bus.background import log
from protolink_bus.data.failure import Failure
from protolink_bus.engine.abandoned import Threads
from protolink_bus.engine.blockers import Blocker, survey
from protolink_bus.engine.branches import Branch, BranchTask, Interrupt, OpenStep, abort, here
from protolink_bus.engine.clock import Clock
from protolink_bus.engine.environment import Environment
from protolink_bus.engine.journal import Journal
from protolink_bus.engine.keys import Keys
from protolink_bus.engine.mismatch import Mismatch, Watchdog, ambiguous
from protolink_bus.engine.replay import Replay
from protolink_bus.engine.scheduler import CALLBACKS, CALLBACKS_PER_BRANCH, Scheduler
from protolink_bus.engine.script import CANCEL, CANCEL_OF_REST, CANCEL_OF_TASK, Recording, Script
from protolink_bus.engine.steering import Steering
from protolink_bus.engine.timers import Timer, Timers
from protolink_bus.errors import UsageError
from protolink_bus.functions import is_async
from protolink_bus.mesh.history import NOTES
from protolink_bus.threads import pool

_NO_KEYS = Keys()


class Owner(Protocol):
    """The execution, as its scopes see it."""

    environment: Environment
    journal: Journal
    recording: Recording
    attempts: int
    vouched: frozenset[str]

    @property
    def clock(self) -> Clock: ...
    def on_replayed(self, scope: "Scope") -> None: ...
    def on_mismatch(self, mismatch: Mismatch) -> None: ...
    def cancel_token(self) -> None: ...
    def on_thread_end(self) -> None: ...


class Scope(Scheduler, kw_only=True):
    owner: Owner
    key: str
    """That of its step, or "" for the handler's."""
    keys: Keys = _NO_KEYS
    script: Script | None = None
    replay: Replay | None = None
    steering: Steering | None = None
    function: Any = None
    wanted: Interrupt | None = None
    """A cancel that has not reached the code."""
    ending: str | None = None
    """How its main branch has ended."""
    is_used: bool = False
    """It has asked for a step, so its order must be recorded."""
    is_sealed: bool = False
    """Its main branch has ended, and what that had started has asked for its steps."""
    is_cleaning_up: bool = False
    is_in_thread: bool = False
    takes_tasks: bool = True
    unordered: set[Any] | tuple[()] = ()
    """Coroutines that `as_completed` was given as a set, and starts in no fixed order."""
    foreign: list[asyncio.Future[Any]] | tuple[()] = ()
    """Plain futures that `as_completed` or `wait` was given."""
    due: deque[Callable[[], object]] | tuple[()] = ()
    _thread: Future[Any] | None = None
    _other_threads: set[Future[Any]] | None = None
    _timers: Timers | None = None
    _cancels: tuple[str, ...] = ()
    _idle: asyncio.Future[None] | None = None
    _watchdog: Watchdog | None = None
    _next_look: asyncio.Handle | None = None
    _is_replayed: bool = False

    @classmethod
    def open(cls, owner: Owner, key: str) -> "Scope":
        main = Branch(None, "", True)
        self = main.scope = cls(loop=owner.environment.loop, main=main, owner=owner, key=key)
        if key in owner.recording.scopes:
            self.script = script = Script(owner.recording.scopes[key])
            self.use(script)
            self.replay = Replay(self, script, self.keys, self.timers, self._cancel, self.blockers)
            self.steering = Steering(self, owner.attempts) if owner.attempts else None
        return self

    @property
    def timers(self) -> Timers:
        if self._timers is None:
            self._timers = Timers(self, self.owner.clock, self.script, self._on_note)
            self._timers.are_raced = self.is_used
        return self._timers

    def use(self, script: Script | None = None) -> None:
        self.is_used, self.keys = True, Keys(script)
        if self._timers:
            self._timers.start_racing()

    def drop_script(self) -> None:
        """Before the code runs: its steps take their records by key alone."""
        self.script = self.replay = self.steering = self._timers = None
        self.use()

    # Running

    async def run(self, task: asyncio.Task[Any] | None, code: Coroutine[Any, Any, Any]) -> Any:
        """Run the code as the main branch, in the task that calls."""
        self.main.task = task
        here.set(self.main)
        if self.replay:
            self.poke()
        try:
            result = await code
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            here.set(None)
            if self.branches or self.replay:
                await self._wind_down(error)
            raise
        here.set(None)
        if self.branches or self.replay:
            await self._wind_down(None)
        return result

    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Coroutine[Any, Any, Any]:
        """Call a sync or async function as the main branch."""
        self.function = function
        if is_async(function):
            return function(*args, **kwargs)  # type: ignore[no-any-return]
        return self._call_in_thread(partial(function, *args, **kwargs))

    async def _call_in_thread(self, function: Callable[[], Any]) -> Any:
        context, token = copy_context(), here.set(None)
        self.is_in_thread, self._thread = True, pool.submit(context.run, function)
        waiter = asyncio.wrap_future(self._thread, loop=self.loop)
        try:
            result = await waiter
        except Exception:
            self._thread = None
            raise
        finally:
            self.is_in_thread = False
            here.reset(token)
            if self.wanted and self.counting:
                self.owner.on_thread_end()
        self._thread = None
        return await self.go_on(result) if inspect.isawaitable(result) else result

    async def go_on(self, result: Awaitable[Any]) -> Any:
        """Await what a sync function has returned."""
        if self.wanted and not self.replay:
            self.loop.call_soon(self.interrupt, self.wanted, context=self.owner.environment.context)
        elif self.replay:
            self.poke()
        return await result

    def watch_thread(self) -> Future[Any]:
        """For a thread that the code starts, which would go on if the code were cancelled."""
        end: Future[Any] = Future()
        threads = self._other_threads = self._other_threads or set()
        threads.add(end)
        end.add_done_callback(threads.discard)
        return end

    def take_threads(self) -> Threads | None:
        """Those that the code has left running, or whose result it never got. The others will not begin."""
        if not (self._thread or self._other_threads):
            return None
        own, self._thread = self._thread, None
        others = [each for each in list(self._other_threads or ()) if not each.cancel()]
        own = None if own is None or own.cancel() else own
        return Threads(own, others) if own or others else None

    async def _wind_down(self, error: BaseException | None) -> None:
        """See through the steps that other branches have begun. Then cancel those branches, and let them clean up."""
        self.ending = "ends" if error is None else f"raises {type(error).__name__}"
        if error and self.replay and not self.wanted:
            self.ending += f" ({Failure.of(error).message[:200]})"
        self.is_sealed = not self.ready
        self.raise_bound(self.ran + CALLBACKS + CALLBACKS_PER_BRANCH * len(self.branches))
        await self._see_through(error is not None)
        if self.replay:  # it was given up, so this is no result
            raise asyncio.CancelledError
        if self.counting and self.is_used and CANCEL_OF_REST not in self._cancels and (left := self._left()):
            dropped = [each.step.name for each in left if each.step and each.step.finish != "never"]
            if dropped and error is None:
                log().warning("steps are dropped, since the code that started them has returned", steps=dropped[:10])
            self.timers.note(CANCEL_OF_REST, 0, self.hand_over())
            self._cancel(CANCEL_OF_REST)
            await self._see_through(error is not None)

    def _left(self) -> list[Branch]:
        return [each for each in self.branches.values() if each.is_owned and not each.task.cancelling()]

    async def _see_through(self, has_failed: bool) -> None:
        limit, pause = time.monotonic() + self.owner.environment.mesh.settings.cleanup_timeout, 0.0
        while self.counting:
            self._idle = self.loop.create_future()
            look = self.loop.call_later(pause, self.pump)
            try:
                await self._idle
            finally:
                look.cancel()
            in_time, pause = time.monotonic() < limit, 0.05
            if not any(self._holds_up(each, has_failed, in_time) for each in self.branches.values()):
                break

    def _holds_up(self, branch: Branch, has_failed: bool, in_time: bool) -> bool:
        if in_time and self.is_used and branch.task.cancelling():
            return True
        step: OpenStep | None = branch.step
        if step is None or step.is_late or step.finish == "never":
            return False
        if step.is_effect:
            return True
        if step.waits and not step.begun:  # for an approval, or to be settled
            return not has_failed
        return step.finish == "always" or (in_time and not has_failed and not step.waits)

    # Branches

    def start(
        self, parent: Branch, coroutine: Any, context: Context, options: dict[str, Any], is_twin: bool
    ) -> BranchTask:
        branch = parent.child(coroutine, is_twin)
        branch.is_owned = not self.key
        if coroutine in self.unordered:
            branch.refusal = UsageError("A set has no order to replay: give asyncio.as_completed a list.")
        try:
            context.run(here.set, branch)
        except RuntimeError:  # it is the caller's own, and in use
            (context := context.copy()).run(here.set, branch)
        number = zlib.crc32(f"{self.owner.journal.history.task_id} {self.key} {branch.name}".encode())
        branch.task = task = BranchTask(coroutine, number, loop=self.loop, context=context, **options)
        task.branch = self.branches[task] = branch
        task.add_done_callback(self._forget, context=context)
        self.raise_bound(self.bound + CALLBACKS_PER_BRANCH)
        if self.replay:
            self.replay.names.add(branch.name)
            if asyncio.current_task(self.loop) is None:  # as by `run_coroutine_threadsafe`
                self.replay.serves_threads = True
                self.unpause()
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        if branch := self.branches.pop(task, None):
            branch.task.branch = None

    def survey(self) -> tuple[set[Blocker], list[Timer]]:
        """What its own branches wait for beside steps and recorded timers, and those timers."""
        if self.is_in_thread:
            return {Blocker.IO}, []
        package = str(getattr(self.function, "__module__", "")).partition(".")[0]
        expected = self.timers.futures()
        if self.replay and self._idle:  # otherwise, code that has ended keeps its task in memory
            expected.add(self._idle)
        blockers, branches = survey(self, expected, package, self.owner.vouched)
        if self.timers.has_threads or any(not each.done() for each in self.foreign):
            blockers.add(Blocker.IO)
        if self.timers.real():
            blockers.add(Blocker.TIMER)
        return blockers, [each for each in self.timers.live.values() if each.branch in branches and each.alarm]

    def blockers(self) -> set[Blocker]:
        """What may yet let a replay go on."""
        blockers, timers = self.survey()
        if (self.steering and self.steering.held) or self.timers.awaits_recorded_thread:
            blockers.add(Blocker.IO)
        for timer in timers:
            if timer.record is None:
                is_first_sleep = timer.kind == "sleep" and timer.id[1] == 1
                blockers.add(Blocker.SLEEP if is_first_sleep else Blocker.TIMER)
        return blockers

    # Handing over

    def arrive(self, give: Callable[[], object]) -> None:
        if not self.counting:
            give()
            return
        if not self.due:
            self.due, self.waiting_since = deque(), time.monotonic()
        assert isinstance(self.due, deque)
        self.due.append(give)
        if not self.ready:
            self.pump()

    def pump(self) -> None:
        if not (self.due or self.replay or self.ending) or not self.counting:
            return
        if self.ending and self.quiet:
            self.is_sealed = True
        if self.replay:
            self._play(self.replay)
            return
        while self.due and self.overdue:
            self.waiting_since = time.monotonic()
            self.due.popleft()()
        if self._idle and not self._idle.done() and not self.due and self.quiet:
            self._idle.set_result(None)

    def poke(self) -> None:
        self.loop.call_soon(self.pump, context=self.owner.environment.context)

    @property
    def is_settled(self) -> bool:
        """Whether it has acted on all that it was given, or is held up by what another branch may hold."""
        if self.replay:
            return self._watchdog is not None and self._watchdog.blockers == {Blocker.LOCK}
        return self.quiet and not self.due

    def _on_note(self, is_urgent: bool) -> None:
        if self.is_used and self.counting and not self.replay:
            self.owner.journal.before_next_event(self._store_notes, is_urgent)

    def _store_notes(self) -> None:
        if self.counting and (notes := self.timers.take_notes()):
            self.owner.recording.add(self.owner.journal.emit(NOTES, notes, f"{self.key}/notes" if self.key else None))

    # Replaying

    def _play(self, replay: Replay) -> None:
        if self._is_replayed or self.main.task is None:
            return
        if not replay.advance():
            if self.steering and not self.ready:
                self.steering.steer(self.script.branch_of.get(replay.marks[0].key, "") if self.script else "")
            if self.quiet and not self._next_look:
                self._watchdog = self._watchdog or Watchdog(replay, self.owner.attempts)
                context = self.owner.environment.context
                self._next_look = self.loop.call_later(self._watchdog.pause, self._look, replay, context=context)
        elif lost := replay.lost_value():
            self.owner.on_mismatch(Mismatch(ambiguous(f"a value of the kind {lost.event.type!r}")))
        else:
            self._is_replayed = True
            self.owner.on_replayed(self)

    def _look(self, replay: Replay) -> None:
        self.pump()
        self._next_look = None
        if not (self.counting and self._watchdog and self.replay is replay):
            return
        if replay.marks and self.quiet:
            blockers = self.blockers() | ({Blocker.IO} if self.ready else set())
            if mismatch := self._watchdog.look(blockers, self.ending):
                self.owner.on_mismatch(mismatch)
        self.pump()

    def go_live(self) -> None:
        """The replay is over. The steps that have no result go on, with any cancel that came meanwhile."""
        replay, self.replay, self._watchdog, self.script = self.replay, None, None, None
        assert replay
        self._stop_steering()
        for _, record in replay.deferred:
            record()
        if wanted := self.wanted:
            self.wanted = None
            self.interrupt(wanted)
        self.counting = False  # a first run had no such wake-ups
        for step in replay.waiting.values():
            if step.turn and not step.turn.done():
                step.turn.set_result(None)
        self.counting = True
        self.timers.end_replay()
        self.poke()

    def _stop_steering(self) -> None:
        if steering := self.steering:
            self.steering = None
            steering.release()

    # Stopping

    def interrupt(self, interrupt: Interrupt) -> None:
        """Cancel the code, and record the place. A thread is waited for if the whole task is canceled."""
        if not self.counting:
            abort(self.main.task, interrupt.message)
        elif self.replay or (self.is_in_thread and interrupt.of_task):
            if not (self.wanted and self.wanted.of_task):
                self.wanted = interrupt
        elif CANCEL_OF_TASK not in self._cancels or not interrupt.of_task:
            if (kind := CANCEL_OF_TASK if interrupt.of_task else CANCEL) not in self._cancels:
                self.timers.note(kind, 0, self.hand_over())
            self._cancel(kind, interrupt.message)

    def _cancel(self, kind: str, message: Any = None) -> None:
        self._cancels = (*{*self._cancels, kind},)
        interrupt = Interrupt(message, of_task=kind == CANCEL_OF_TASK)
        if kind != CANCEL_OF_REST and self.wanted and self.wanted.of_task == interrupt.of_task:
            interrupt, self.wanted = self.wanted, None
        if kind == CANCEL and not self.ending:
            self.main.interrupt(interrupt)
            return
        others = self._left() if kind == CANCEL_OF_REST else [each for each in self.branches.values() if each.is_owned]
        for branch in others:
            branch.task.cancels += 1
        if interrupt.of_task:
            self.is_cleaning_up = True
            self.owner.cancel_token()
            for branch in self.main, *self.branches.values():
                if branch.is_owned:
                    branch.task.is_swept = True
                else:
                    branch.refusal = asyncio.CancelledError()
        token = here.set(self.main)
        if kind == CANCEL_OF_REST:
            for branch in others:
                branch.task.is_swept = True
        elif self.ending:
            self.wanted = interrupt
        else:
            if not self.key:
                self.main.task.cancels += 1
            self.main.interrupt(interrupt)
        for branch in others:
            branch.interrupt(interrupt)
        here.reset(token)

    def stop(self) -> None:
        """Order nothing more. Results that are due are recorded, and timers become plain ones."""
        if self.counting:
            self.counting = False
            if self.replay:
                self._stop_steering()
                self.unpause()
            while self.due:
                self.due.popleft()()
            if self._timers:
                self._timers.stop()
            if self._idle and not self._idle.done():
                self._idle.set_result(None)

    def close(self) -> list[asyncio.Task[Any]]:
        """Cancel its own branches, and give them. Others, such as a pool's reader, must not keep it in memory."""
        own = []
        if self.branches or self._timers:
            self.stop()
            for task, branch in list(self.branches.items()):
                if branch.is_owned:
                    own.append(task)
                    branch.has_ended = True
                    branch.interrupt(Interrupt())
            self.script = self.replay = self._watchdog = self._timers = None
        self.counting = self.takes_tasks = False
        del self.owner, self.main
        return own
