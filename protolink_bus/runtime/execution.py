"""One stay of a task in a worker: from its claim to its end, its parking or its hand-over."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from itertools import count
from typing import Any

import msgspec

from protolink_bus.background import running
from protolink_bus.data.context import RunContext
from protolink_bus.data.events import RunEvent
from protolink_bus.data.failure import Failure
from protolink_bus.data.ids import root_of, short_hash
from protolink_bus.data.requests import Answer
from protolink_bus.data.task import Task, TaskState
from protolink_bus.data.wire import Cancel, Submission, Wake
from protolink_bus.errors import RejectedError
from protolink_bus.mesh.history import History
from protolink_bus.mesh.queues import Queued, session_of
from protolink_bus.mesh.turns import TURN, opener_of
from protolink_bus.runtime import departure, endings, requests
from protolink_bus.runtime.cancellation import CancellationToken
from protolink_bus.runtime.departure import Exit
from protolink_bus.runtime.gate import Gate
from protolink_bus.runtime.host import Host
from protolink_bus.runtime.replay import Replay
from protolink_bus.runtime.reuse import Reuse
from protolink_bus.runtime.run import Run
from protolink_bus.runtime.steps import Step, Steps, scope
from protolink_bus.runtime.writer import Writer


class _Gone:
    """What code finds that has outlived its execution."""

    def __getattr__(self, name: str) -> Any:
        raise asyncio.CancelledError


_GONE: Any = _Gone()


class Execution:
    replay: Replay | None = None
    reuse: Reuse | None = None
    mismatch: str | None = None
    canceled: Cancel | None = None
    closed = stopped = in_inbox = _left = False
    player: asyncio.Task[Any] | None = None

    def __init__(
        self, host: Host, history: History, message: Queued, leave: Callable[["Execution", Exit], None]
    ) -> None:
        self.host, self.history, self.message, self._on_leave = host, history, message, leave
        self.writer = Writer(host, history, message.seq, partial(departure.lose, self))
        self.steps = Steps(self)
        self.gate = Gate(self)
        self.run = Run(self)
        self.proof_lasts = host.mesh.settings.lease / 2
        self.before_end: list[Callable[[], Awaitable[None]]] = []
        """Awaited before the task's end is stored, whatever that end is. A crash may repeat them."""
        self.unstored: list[tuple[Step, RunEvent]] = []
        """The newest results of effects, which an append may yet fail to store."""
        self.main_task = asyncio.current_task(host.loop)
        self.model_calls = count()
        self.context: RunContext

    @cached_property
    def token(self) -> CancellationToken:
        token = CancellationToken()
        if self.stopped:
            token.cancel(self.canceled.reason if self.canceled else None)
        return token

    @property
    def in_doubt(self) -> bool:
        """Whether our last append is too old to prove that no successor has taken the task over."""
        return time.monotonic() - self.writer.confirmed_at > self.proof_lasts

    def idempotency_key(self, step: Step | None) -> str:
        history = self.history
        return short_hash(f"{history.task_id} {history.started_at} {step.key if step else ''}".encode())

    # Running

    async def main(self) -> None:
        try:
            ending = await self.perform(await (self._resume() if self.history.events else self._start()))
        except asyncio.CancelledError as error:
            if self.closed or (self.main_task and self.main_task.cancelling()):
                return
            ending = {"state": TaskState.FAILED, "failure": Failure.of(error)}  # it awaited something cancelled
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            state = TaskState.REJECTED if isinstance(error, RejectedError) else TaskState.FAILED
            ending = {"state": state, "failure": Failure.of(error)}
        if self.closed:
            return
        self.gate.ending, self.gate.open = True, False
        if self.replay:
            self.replay.stall(main=True)
        # An effect that a branch has begun is seen through, so that its result is on record.
        while not self.closed and (self.replay or (self.steps.in_flight and self.steps.pinned)):
            await self.gate.changed()
        if not self.closed and (self.host.mesh.cancels.behind or (self.writer.confirmed_at and self.in_doubt)):
            await self.host.mesh.cancels.catch_up()  # if we were frozen, readers may show the task as canceled
        if departure.conclude(self):
            await departure.end(self, ending)

    async def perform(self, task: Task) -> dict[str, Any]:
        """Run the agent's code, and give the payload of the task's completion."""
        scope.set((None, ""))
        running.set((self.history.task_id, self.history.agent))
        submission = self.history.submission
        if submission.retry and self.message.seq:  # a rehearsal has no message, and starts no step
            self.reuse = await Reuse.load(self.host.mesh, self.history)
        if (session := session_of(submission)) is not None and opener_of(session) != task.id:
            await self.steps.run(TURN, TURN, self._wait_for_turn, "step.completed")
        return await self.host.agent._perform(task, self)

    async def _start(self) -> Task:
        history, message, host = self.history, self.message, self.host
        assert isinstance(message.body, Submission)
        history.submission = message.body
        submitted = {"state": TaskState.SUBMITTED, "message": message.seq, "submission": msgspec.Raw(message.data)}
        self.writer.emit("task.status", submitted)
        self.writer.emit(
            "task.status", {"state": TaskState.WORKING, "replica": host.replica, "version": host.card.version}
        )
        task = self.prepare()
        if host.mesh.cancels.possible(history.task_id) and (cancel := await host.mesh.cancels.find(history.lineage)):
            self.cancel(cancel)
        self.check_open()
        return task

    async def _resume(self) -> Task:
        history, host = self.history, self.host
        task, crashed = self.prepare(), history.holder == self.message.seq
        self.gate.open = False
        self.replay = replay = Replay(history)
        if crashed and history.crashes >= max(1, host.mesh.settings.max_crashes - 3):
            await host.quarantine.acquire()
            self.gate.quarantined = True
        # Code that may not match tries first without a claim, so that trying leaves no trace.
        self.writer.held = history.blocked is not None
        reason = "crash" if crashed else "wake"
        self.emit("task.resumed", {"reason": reason, "replica": host.replica, "version": host.card.version})
        self._take(self.message)
        if not self.writer.held:
            await self.writer.stored()
        if cancel := await host.mesh.cancels.find(history.lineage):
            self.cancel(cancel)
        if history.crashes >= host.mesh.settings.max_crashes:
            why = f"Its worker died {history.crashes} times in a row while running it, with no step finished between."
            departure.abort(self, TaskState.FAILED, Failure("crashed", why))
        self.check_open()
        self.player = host.background.start(self._play(replay))
        return task

    def prepare(self) -> Task:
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
            self.canceled = await self.host.mesh.cancels.find(self.history.lineage)
        if self.canceled:
            departure.end_canceled(self)
        elif missing:
            departure.block(self, missing)
        else:
            self.replay = None
            self.gate.update()
            self.gate.on_quiet()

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
            if self.unstored and self.unstored[-1][1].sequence <= self.writer.stored_sequence:
                self.unstored.clear()
            self.unstored.append((step, event))
        if self.gate.quarantined:
            self.gate.end_quarantine()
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

    def cancel(self, cancel: Cancel) -> None:
        self.canceled = self.canceled or cancel
        if not (self.replay and self.context.session_id):  # a replay first recalls what the conversation must keep
            departure.end_canceled(self)

    def drain(self) -> None:
        """Begin no further step, and hand the task over as soon as none is at work."""
        self.gate.draining, self.gate.open = True, False
        if self.steps.waits:
            self.gate.on_quiet()

    # Closing

    def close(self) -> bool:
        """From here on the task's code can start and record nothing. True for the first caller."""
        if self.closed:
            return False
        self.closed, self.gate.open = True, False
        self.gate.on_activity()
        return True

    def stop_code(self) -> None:
        self.stopped = True
        if "token" in self.__dict__:
            self.token.cancel(self.canceled.reason if self.canceled else None)
        if self.replay:
            self.replay.abandon()
        for signalled, _ in self.steps.waits.values():
            signalled.cancel()
        current = asyncio.current_task(self.host.loop)
        for task in (self.main_task, self.player, *(step.task for step in self.steps.in_flight.values())):
            if task and task is not current:
                task.cancel()
        self.gate.update()

    def leave(self, how: Exit) -> None:
        if not self._left:
            self._left = True
            self.gate.give_back()
            self._on_leave(self, how)
            if not self.steps.in_flight:  # with no cycle left, its payloads are freed now, not by the collector
                self.run = self.steps = self.gate = self.writer = _GONE
