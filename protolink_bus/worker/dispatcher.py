"""One agent's place in a worker: takes messages from its queue, and decides what each one means for its task."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from protolink_bus.agent import Agent
from protolink_bus.background import log
from protolink_bus.bus import Consumer, Delivery
from protolink_bus.data.ids import now
from protolink_bus.data.wire import Cancel, JournalEntry, Notice, Submission, Wake
from protolink_bus.engine.execution import Execution, Exit
from protolink_bus.mesh.history import History
from protolink_bus.mesh.queues import Queued
from protolink_bus.run.task import ServedAgent
from protolink_bus.worker import endings
from protolink_bus.worker.program import AgentProgram

MAX_RETRY_DELAY = 5.0
MAX_REPLAY_PAUSE = 600.0
"""A replay that was given up is tried again after a pause that doubles up to this."""
MAX_MISMATCHES = 100_000


class _Mismatched(NamedTuple):
    attempts: int
    next_try: float


class Dispatcher:
    def __init__(self, agent: Agent, served: ServedAgent, running: dict[str, Execution]) -> None:
        self.agent, self.served, self.environment = agent, served, served.environment
        self._mesh = served.environment.mesh
        self._running = running
        """The worker's tasks in memory, by id."""
        self._held: dict[int, Delivery] = {}
        self._reading: dict[str, asyncio.Event] = {}
        self._mismatched: OrderedDict[str, _Mismatched] = OrderedDict()
        self._consumer: Consumer | None = None

    async def open(self) -> None:
        self._consumer = await self._mesh.queues.consume(self.agent.name, self._mesh.settings.lease, self._deliver)

    def pull(self) -> None:
        assert self._consumer is not None
        self.environment.slots.changed = self._consumer.want
        self._consumer.want(self.environment.slots.free)

    def stop_pulling(self) -> Awaitable[None]:
        """No task starts from here on. Once awaited, the messages that were on their way have been sent back."""
        consumer, self._consumer = self._consumer, None
        return consumer.close() if consumer else asyncio.sleep(0)

    @property
    def busy(self) -> bool:
        return bool(self._held)

    @property
    def at_work(self) -> bool:
        """Whether it holds a message other than those of tasks that wait."""
        own = (each for each in self._running.values() if each.environment is self.environment)
        return len(self._held) > sum(each.is_at_rest for each in own)

    def extend_leases(self) -> None:
        for delivery in self._held.values():
            delivery.extend()

    def _deliver(self, delivery: Delivery) -> None:
        if self._consumer is None and delivery.seq not in self._held:
            return delivery.nak()
        again = delivery.seq in self._held  # as after an outage: that only renews the lease
        self._held[delivery.seq] = delivery
        if again:
            return self.environment.slots.changed(self.environment.slots.free)
        return self.environment.slots.take(partial(self._start, delivery, delivery.attempt == 1))

    def _start(self, delivery: Delivery, first: bool) -> None:
        """Holds a slot, which it gives back or passes on to an execution."""
        message = self._mesh.queues.decode(delivery, delivery.data) if first and self._consumer else None
        if message and self._is_new(message):
            self._execute(History(message.task_id, message.agent), message)
        else:
            self.environment.background.start(self._handle(delivery, first))

    def _is_new(self, message: Queued) -> bool:
        """For a first delivery: most likely it has no journal, and the fence will tell if it has."""
        return type(message.body) is Submission and message.task_id not in self._running

    async def _handle(self, delivery: Delivery, first: bool) -> None:
        is_executing = False
        try:
            message = await self._mesh.queues.read(delivery)
            if message is None:
                log().warning("dropped junk from a queue", subject=delivery.subject)
                self._ack(delivery.seq)
            elif first and self._is_new(message):
                is_executing = self._execute(History(message.task_id, message.agent), message)
            else:
                is_executing = await self._route(message)
        except Exception as error:
            log().error("a queue message cannot be handled yet", subject=delivery.subject, exc_info=error)
            self._retry(delivery.seq)
        if not is_executing:
            self.environment.slots.give_back()

    async def _route(self, message: Queued) -> bool:
        """True if it has started an execution."""
        body, task_id, cancels = message.body, message.task_id, self._mesh.cancels
        if isinstance(body, Wake) and body.due and (left := (body.due - now()).total_seconds()) > 0:
            self._held.pop(message.seq).nak(min(left, 86400))
            return False
        if isinstance(body, Cancel) and not await cancels.find([task_id]):
            await cancels.store(body)
        while reading := self._reading.get(task_id):  # a burst of wake-ups reads the journal once
            await reading.wait()
        if execution := self._running.get(task_id):
            taken = execution.environment is self.environment and await execution.receive(message)
            (self._ack if taken else self._retry)(message.seq)
            return False
        reading = self._reading[task_id] = asyncio.Event()
        try:
            return await self._consult_journal(message)
        finally:
            del self._reading[task_id]
            reading.set()

    async def _consult_journal(self, message: Queued) -> bool:
        journals = self._mesh.journals
        head = await journals.head(message.task_id, message.agent)
        if settle := head and await self._decide_by_head(message, head):
            settle(message.seq)
            return False
        history = await journals.load(message.task_id, message.agent) or History(message.task_id, message.agent)
        if message.seq in history.done or not (history.events or isinstance(message.body, Submission)):
            self._ack(message.seq)
        elif history.state.ended:
            await endings.announce(self._mesh, history)
            self._ack(message.seq)
        elif history.holder not in (0, head.holder if head else 0) or message.task_id in self._running:
            self._retry(message.seq)  # somebody has claimed it meanwhile
        else:
            return self._execute(history, message)
        return False

    async def _decide_by_head(self, message: Queued, head: JournalEntry) -> Callable[[int], None] | None:
        """What to do with the message, if the journal's newest entry is enough to tell."""
        mesh, task_id, holds = self._mesh, message.task_id, head.holder == message.seq
        if head.state.ended:
            return None if holds else self._ack
        if head.holder:
            if await endings.tell_replica(self._mesh, head.replica, Notice(task_id, message=message.seq)):
                return self._forget if holds else self._ack  # its owner lives
            if not holds and await mesh.queues.get(head.holder):
                return self._retry  # only a redelivery of the holder may take over
        mismatched = self._mismatched.get(task_id)
        has_news = head.holder or head.done or mesh.cancels.possible(task_id)
        if mismatched and not has_news and time.monotonic() < mismatched.next_try:
            return self._retry
        return None

    def _execute(self, history: History, message: Queued) -> bool:
        if self._consumer is None:
            self._held.pop(message.seq).nak()
            return False
        mismatched = self._mismatched.get(message.task_id)
        execution = Execution(self.environment, history, message, mismatched.attempts if mismatched else 0)
        self._running[message.task_id] = execution
        execution.start(AgentProgram(self.agent, self.served, execution), self._leave)
        return True

    def _leave(self, execution: Execution) -> None:
        exit = execution.exit
        task_id, seq = execution.history.task_id, execution.message.seq
        del self._running[task_id]
        if execution.attempts:
            self._mismatched.pop(task_id, None)
        if exit is Exit.ENDED or exit is Exit.PARKED:
            self._ack(seq)
        elif exit is Exit.HANDED_OVER:
            self._held.pop(seq).nak()
        elif exit is Exit.BEATEN:
            self.environment.slots.take(partial(self._start, self._held[seq], False))
        elif exit is Exit.REPLACED:
            self._forget(seq)
        else:
            if exit is Exit.MISMATCHED:
                pause = min(0.25 * 2 ** min(execution.attempts, 20), MAX_REPLAY_PAUSE)
                self._mismatched[task_id] = _Mismatched(execution.attempts + 1, time.monotonic() + pause)
                if len(self._mismatched) > MAX_MISMATCHES:
                    self._mismatched.popitem(last=False)
            self._retry(seq)

    def _ack(self, seq: int) -> None:
        self._held.pop(seq).ack()

    def _forget(self, seq: int) -> None:
        """The message is another worker's. Acks are not fenced, so we send none of any kind."""
        del self._held[seq]

    def _retry(self, seq: int) -> None:
        if delivery := self._held.pop(seq, None):
            delivery.nak(min(0.01 * 1.5 ** min(delivery.attempt, 30), MAX_RETRY_DELAY))
