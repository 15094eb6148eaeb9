"""One stay of a task in a worker: from its claim to its end, its parking or its hand-over."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import cached_property
from itertools import count
from typing import Any, Literal

import msgspec

from protolink_bus.background import log
from protolink_bus.data.content import Artifact, Part
from protolink_bus.data.context import RunContext
from protolink_bus.data.events import RunEvent
from protolink_bus.data.failure import Failure
from protolink_bus.data.ids import root_of, short_hash
from protolink_bus.data.requests import Answer
from protolink_bus.data.task import Task, TaskState
from protolink_bus.data.wire import Cancel, Submission, Wake
from protolink_bus.errors import ConflictError, RejectedError
from protolink_bus.mesh.history import History
from protolink_bus.mesh.queues import Queued
from protolink_bus.mesh.turns import TURN
from protolink_bus.runtime import endings, requests
from protolink_bus.runtime.cancellation import CancellationToken
from protolink_bus.runtime.host import MAX_LINGERING, Host
from protolink_bus.runtime.replay import Replay, ticks
from protolink_bus.runtime.run import Run
from protolink_bus.runtime.steps import Step, Steps, scope
from protolink_bus.runtime.writer import Writer

Exit = Literal["done", "handed over", "blocked", "mismatched", "beaten", "replaced"]
"""Done: parked or ended. Beaten: another worker's claim was stored first. Replaced: a successor has taken over."""


class _Gone:
    """What code finds that has outlived its execution."""

    def __getattr__(self, name: str) -> Any:
        raise asyncio.CancelledError


_GONE: Any = _Gone()


class Execution:
    """It begins with a slot, which it gives back while it waits and when it leaves."""

    replay: Replay | None = None
    may_start = True
    """Whether a new step can begin at once. If not, `admit` knows why."""
    closed = in_inbox = False
    _draining = _ending = _quarantined = _stopped = _left = False
    _has_slot = True
    _slot_wanted = False
    _changed: asyncio.Event | None = None
    _idle: asyncio.Task[None] | None = None
    _player: asyncio.Task[None] | None = None
    _cancel: Cancel | None = None

    def __init__(
        self, host: Host, history: History, message: Queued, leave: Callable[["Execution", Exit], None]
    ) -> None:
        self.host, self.history, self.message, self._leave = host, history, message, leave
        self.writer = Writer(host, history, message.seq, self._on_write_failure)
        self.steps = Steps(self)
        self.run = Run(self)
        self.proof_lasts = host.mesh.settings.lease / 2
        self.before_end: list[Callable[[], Awaitable[None]]] = []
        """Awaited before the task's end is stored, whatever that end is. A crash may repeat them."""
        self._unstored: list[tuple[Step, RunEvent]] = []
        self._main = asyncio.current_task(host.loop)
        self.model_calls = count()
        self.context: RunContext

    @cached_property
    def token(self) -> CancellationToken:
        token = CancellationToken()
        if self._stopped:
            token.cancel(self._cancel.reason if self._cancel else None)
        return token

    def idempotency_key(self, step: Step | None) -> str:
        history = self.history
        return short_hash(f"{history.task_id} {history.started_at} {step.key if step else ''}".encode())

    # Running

    async def main(self) -> None:
        scope.set((None, ""))
        try:
            task = await (self._resume() if self.history.events else self._start())
            if self.history.submission.parent is None and self.context.session_id is not None:
                await self.steps.run(TURN, TURN, self._wait_for_turn, "step.completed")
            ending = await self.host.agent._perform(task, self)
        except (Exception, SystemExit) as error:
            state = TaskState.REJECTED if isinstance(error, RejectedError) else TaskState.FAILED
            ending = {"state": state, "failure": Failure.of(error)}
        except asyncio.CancelledError as error:
            if self.closed or (self._main and self._main.cancelling()):
                return
            ending = {"state": TaskState.FAILED, "failure": Failure.of(error)}  # it awaited something cancelled
        if self.closed:
            return
        self._ending, self.may_start = True, False
        if self.replay:
            self.replay.stall(main=True)
        # An effect that a branch has begun is seen through, so that its result is on record.
        while not self.closed and (self.replay or (self.steps.in_flight and self.steps.pinned)):
            await self._change()
        if self._conclude():
            await self._end(ending)

    async def _start(self) -> Task:
        history, message, host = self.history, self.message, self.host
        assert isinstance(message.body, Submission)
        history.submission = message.body
        submitted = {"state": TaskState.SUBMITTED, "message": message.seq, "submission": msgspec.Raw(message.data)}
        self.writer.emit("task.status", submitted)
        self.writer.emit(
            "task.status", {"state": TaskState.WORKING, "replica": host.replica, "version": host.card.version}
        )
        task = self._task()
        if host.mesh.cancels.possible(history.task_id) and (cancel := await host.mesh.cancels.find(history.lineage)):
            self.cancel(cancel)
        self.check_open()
        return task

    async def _resume(self) -> Task:
        history, host = self.history, self.host
        task, crashed = self._task(), history.holder == self.message.seq
        self.may_start = False
        self.replay = replay = Replay(history)
        if crashed and history.crashes >= max(1, host.mesh.settings.max_crashes - 3):
            await host.quarantine.acquire()
            self._quarantined = True
        # Code that may not match tries first without a claim, so that trying leaves no trace.
        self.writer.held = history.blocked is not None
        reason = "crash" if crashed else "wake"
        self.emit("task.resumed", {"reason": reason, "replica": host.replica, "version": host.card.version})
        self._take(self.message)
        if not self.writer.held:
            await self.writer.stored()
        if cancel := await host.mesh.cancels.find(history.lineage):
            self.cancel(cancel)
        if history.crashes >= host.mesh.settings.max_crashes and self._conclude():
            why = f"Its worker died {history.crashes} times in a row while running it, with no step finished between."
            host.background.start(self._end({"state": TaskState.FAILED, "failure": Failure("crashed", why)}))
        self.check_open()
        self._player = host.background.start(self._play(replay))
        return task

    def _task(self) -> Task:
        """The task as its code sees it, with the context that it runs in."""
        history, agent = self.history, self.host.agent
        task, since = history.submission.task, history.started_at
        context = task.context or RunContext()
        if history.submission.parent is None:
            trace_id = context.trace_id or root_of(task.id)
            context = msgspec.structs.replace(context, run_id=task.id, agent_chain=(agent.name,), trace_id=trace_id)
            context = context.narrowed(since, context.budget, context.permissions)
        self.context = context.narrowed(since, agent.budget, {})
        return msgspec.structs.replace(task, context=self.context, agent=agent.name, state=TaskState.WORKING)

    async def _play(self, replay: Replay) -> None:
        missing = await replay.play()
        if self.writer.held and not missing:
            self.writer.held = False
            await self.writer.stored()
            self._cancel = await self.host.mesh.cancels.find(self.history.lineage)
        if self._cancel:
            self._end_canceled()
        elif missing:
            self.block(f"It recorded the step {missing!r}, which this code does not take.")
        else:
            self.replay = None
            self._update()
            self.on_quiet()

    async def _wait_for_turn(self, step: Step) -> None:
        history, turns, session = self.history, self.host.mesh.turns, self.context.session_id or ""
        await self.writer.stored()  # the claim first: a duplicate submit must not sign in
        await turns.sign_in(history.agent, session, history.queued_seq, history.task_id)
        while not await turns.is_next(history.agent, session, history.queued_seq):
            await self.steps.wait(TURN)

    # Recording

    def check_open(self) -> None:
        if self.closed:
            raise asyncio.CancelledError

    def emit(self, type: str, payload: dict[str, Any], step: str | None = None) -> RunEvent:
        if self.closed:
            raise asyncio.CancelledError
        return self.writer.emit(type, payload, step)

    def record(self, step: Step, type: str, payload: dict[str, Any]) -> RunEvent:
        """Emit a step's result. If it is an effect's and cannot be stored, it is offered to whoever goes on."""
        if step.pinned and self.writer.failed:
            self.host.background.start(endings.offer(self, step, payload))
        event = self.emit(type, payload, step.key)
        if step.pinned:
            stored = self.writer.stored_sequence
            self._unstored = [*(each for each in self._unstored if each[1].sequence > stored), (step, event)]
        if self._quarantined:
            self._end_quarantine()
        return event

    def tell_caller(self) -> None:
        endings.tell_caller(self.host, self.history, None)

    # Signals

    def _take(self, message: Queued) -> None:
        if isinstance(message.body, Answer):
            requests.accept(self, message.body, message.time)
        elif isinstance(message.body, Wake):
            self.steps.signal(message.body.step)
        elif isinstance(message.body, Cancel):
            self.cancel(message.body)

    async def receive(self, message: Queued) -> bool:
        """Take in a queue message other than our own. True once it is journaled, and so may be acknowledged."""
        if self.closed or self.writer.held:
            return False
        self._take(message)
        self.writer.done.append(message.seq)
        stored = self.writer.stored()
        await asyncio.wait([stored])
        return not stored.cancelled()

    # Slots, and waiting

    async def admit(self, resuming: bool = False) -> None:
        """Hold a step back until it may begin, or go on after a wait. For some that is never."""
        inside = scope.get()[0]
        finishing = resuming or (inside is not None and any(step.pinned for step in inside.enclosing()))
        self.on_activity()
        while not self.closed:
            if self.replay:
                self.replay.stall(main=asyncio.current_task() is self._main)
            elif (self._draining or self._ending) and not finishing:
                self.on_quiet()
            elif self._has_slot:
                return
            elif not self._slot_wanted:
                self._slot_wanted = True
                self.host.slots.take(self._on_slot)
                continue
            await self._change()
        raise asyncio.CancelledError

    def _on_slot(self) -> None:
        self._slot_wanted, self._has_slot = False, True
        self.on_activity()
        self._update()
        if self._left:
            self._give_slot_back()
        else:
            self.on_quiet()

    def _give_slot_back(self) -> None:
        if self._has_slot:
            self._has_slot = self.may_start = False
            self.host.slots.give_back()

    async def _change(self) -> None:
        self._changed = self._changed or asyncio.Event()
        await self._changed.wait()

    def _update(self) -> None:
        self.may_start = self._has_slot and not (self.closed or self.replay or self._draining or self._ending)
        if changed := self._changed:
            self._changed = None
            changed.set()

    def on_activity(self) -> None:
        if idle := self._idle:
            self._idle = None
            idle.cancel()

    def on_quiet(self) -> None:
        """Called when the last working step may have stopped."""
        if self._stopped:
            return
        if self.writer.failed and not self.steps.pinned:
            self._stop_code()
        elif self._ending:
            self._update()
        self.on_activity()
        if not self.closed and not self.replay and not self.steps.working and (self.steps.waits or self._draining):
            self._idle = self.host.background.start(self._rest())

    async def _rest(self) -> None:
        """Give the slot back, and after a while the memory too."""
        host, steps = self.host, self.steps
        if steps.working or self._slot_wanted:
            return
        if steps.waits and not self._draining:
            self._give_slot_back()
            self._end_quarantine()
            host.lingering += 1
            try:
                await asyncio.sleep(host.mesh.settings.linger if host.lingering <= MAX_LINGERING else 0)
            finally:
                host.lingering -= 1
        await ticks(20)  # a branch may be on its way to its next step
        if not (steps.working or steps.pinned or self._ending):
            self._idle = None
            if self._draining:
                self.hand_over()
            elif steps.waits:
                self._park()

    def _end_quarantine(self) -> None:
        if self._quarantined:
            self._quarantined = False
            self.host.quarantine.release()

    # Leaving

    def _close(self) -> bool:
        """From here on the task's code can start and record nothing. True for the first caller."""
        if self.closed:
            return False
        self.closed, self.may_start = True, False
        self.on_activity()
        return True

    def _stop_code(self) -> None:
        self._stopped = True
        if "token" in self.__dict__:
            self.token.cancel(self._cancel.reason if self._cancel else None)
        if self.replay:
            self.replay.abandon()
        for signalled, _ in self.steps.waits.values():
            signalled.cancel()
        current = asyncio.current_task(self.host.loop)
        for task in (self._main, self._player, *(step.task for step in self.steps.in_flight.values())):
            if task and task is not current:
                task.cancel()
        self._update()

    def cancel(self, cancel: Cancel) -> None:
        self._cancel = self._cancel or cancel
        if not (self.replay and self.context.session_id):  # a replay first recalls what the conversation must keep
            self._end_canceled()

    def _end_canceled(self) -> None:
        failure = Failure("canceled", (self._cancel and self._cancel.reason) or "It was canceled.")
        if self._conclude():
            self.host.background.start(self._end({"state": TaskState.CANCELED, "failure": failure}))

    def _conclude(self) -> bool:
        """Stop the code for good, and keep the text that it had streamed. True for the first caller."""
        if not self._close():
            return False
        for step in self.steps.in_flight.values():
            self.writer.emit("action.canceled", {}, step.key)
            if step.partial:
                self.writer.emit("task.artifact", {"artifact": Artifact([Part.text("".join(step.partial))], "partial")})
        self._stop_code()
        return True

    async def _end(self, ending: dict[str, Any]) -> None:
        writer = self.writer
        writer.held = False
        try:
            for hook in self.before_end:
                await hook()
        except Exception as error:
            writer.emit("task.blocked", {"reason": f"It cannot end yet, and will be tried again: {Failure.of(error)}"})
            return await self._release("blocked")
        for artifact in ending.pop("artifacts", ()):
            writer.emit("task.artifact", {"artifact": artifact})
        writer.emit("task.status", ending, final=True)
        await writer.stored()
        self._give_slot_back()
        await endings.announce(self.host, self.history, self._cancel)
        return self._exit("done")

    def drain(self) -> None:
        """Begin no further step, and hand the task over as soon as none is at work."""
        self._draining, self.may_start = True, False
        if self.steps.waits:
            self.on_quiet()

    def hand_over(self) -> None:
        self._depart("handed over")

    def block(self, reason: str) -> None:
        """Leave the task as it is, for a replica whose code matches its journal."""
        if self._cancel:
            self._end_canceled()
        elif not self.closed and not self.writer.held:
            log().warning("a task does not match this code", task=self.history.task_id, cause=reason)
            message = f"It waits for a worker whose code matches its journal. {reason}"
            self.emit("task.blocked", {"reason": message, "version": self.host.card.version})
        self._depart("mismatched")

    def _park(self) -> None:
        timers = [(due, key) for key, (_, due) in self.steps.waits.items() if due]
        self._depart("done", Wake(min(timers)[1], min(timers)[0]) if timers else None)

    def _depart(self, how: Exit, timer: Wake | None = None) -> None:
        if self._close():
            self._stop_code()
            self.host.background.start(self._release(how, timer))

    async def _release(self, how: Exit, timer: Wake | None = None) -> None:
        if timer:
            await self.host.mesh.queues.wake(self.history.agent, self.history.task_id, timer)
        if not self.writer.held:
            self.writer.holder = 0
            self.writer.done += [self.message.seq] if how == "done" else []
            await self.writer.stored()
        self._exit(how)

    def _on_write_failure(self, error: BaseException) -> None:
        """We own the task no more. An effect under way may finish, and what we know of it goes to the successor."""
        self._close()
        for step, event in self._unstored:
            if event.sequence > self.writer.stored_sequence:
                self.host.background.start(endings.offer(self, step, event.payload))
        for step in self.steps.in_flight.values():
            if step.pinned and not step.begun:
                self.host.background.start(endings.offer(self, step, None))
        if self.steps.pinned:
            self._update()
        else:
            self._stop_code()
        if not isinstance(error, ConflictError):
            log().error("a journal cannot be written", task=self.history.task_id, cause=str(error))
            self._exit("blocked")
        elif self.writer.confirmed_at:
            log().warning("another worker has taken a task over", task=self.history.task_id)
            self._exit("replaced")
        else:
            self._exit("beaten")

    def _exit(self, how: Exit) -> None:
        if not self._left:
            self._left = True
            self._end_quarantine()
            self._give_slot_back()
            self._leave(self, how)
            if not self.steps.in_flight:  # with no cycle left, its payloads are freed now, not by the collector
                self.run = self.steps = self.writer = _GONE
