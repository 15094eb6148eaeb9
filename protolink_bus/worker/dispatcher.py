"""One agent's place in a worker: decides what each message from its queues means for its task."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from protolink_bus.agent import Agent
from protolink_bus.background import log
from protolink_bus.bus import Delivery
from protolink_bus.data.ids import now
from protolink_bus.data.task import Task
from protolink_bus.data.wire import Cancel, JournalEntry, Notice, Submission, Ticket, Wake
from protolink_bus.engine.execution import Execution, Exit
from protolink_bus.mesh.history import History
from protolink_bus.mesh.limits import PLACE
from protolink_bus.mesh.queues import Queued
from protolink_bus.mesh.room import ROOM_PAUSE
from protolink_bus.run.task import ServedAgent
from protolink_bus.worker import endings
from protolink_bus.worker.delays import Delays
from protolink_bus.worker.intake import Intake
from protolink_bus.worker.program import AgentProgram, tool_name

MAX_REPLAY_PAUSE = 600.0
"""A replay that was given up is tried again after a pause that doubles up to this."""
MAX_MISMATCHES = 100_000
MAX_SLEEP = 86400
"""A message that is not due is looked at again after so many seconds."""


class _Mismatched(NamedTuple):
    attempts: int
    next_try: float


class Dispatcher:
    def __init__(self, agent: Agent, served: ServedAgent, running: dict[str, Execution]) -> None:
        self.agent, self.served, self.environment = agent, served, served.environment
        self._mesh = served.environment.mesh
        self._running = running
        """The worker's tasks in memory, by id."""
        self.intake = Intake(self.environment, agent.name, self._start, self._settle)
        self._delays = Delays(self._mesh)
        self._reading: dict[str, asyncio.Event] = {}
        self._mismatched: OrderedDict[str, _Mismatched] = OrderedDict()

    @property
    def at_work(self) -> bool:
        """Whether it holds a message other than those of tasks that wait."""
        own = (each for each in self._running.values() if each.environment is self.environment)
        if self.intake.lanes.expects_tasks or (self.environment.line and self.environment.line.is_busy):
            return True
        return len(self.intake.held) > sum(each.is_at_rest for each in own)

    def _start(self, delivery: Delivery, is_first: bool) -> None:
        """Holds a slot, which it gives back or passes on to an execution."""
        message = self._mesh.queues.decode(delivery, delivery.data) if is_first and self.intake.is_open else None
        if message and self._is_new(message) and self._is_known_to_fit(message):
            self._execute(History(message.task_id, message.agent), message)
        else:
            self.environment.background.start(self._handle(delivery, is_first))

    def _is_new(self, message: Queued) -> bool:
        """For a first delivery: most likely it has no journal, and the fence will tell if it has."""
        body = message.body
        if type(body) is not Submission or body.due or message.task_id in self._running or self._lacks_tool(body.task):
            return False
        return not self._may_have_expired(message)

    def _is_known_to_fit(self, message: Queued) -> bool:
        return not _is_root(message) or self._mesh.room.begin(len(message.data))

    def _may_have_expired(self, message: Queued) -> bool:
        """While we were frozen with it, another worker may have run it, and its journal may be gone again."""
        return 0 < self._mesh.settings.retention < time.time() - message.time

    async def _handle(self, delivery: Delivery, is_first: bool) -> None:
        if not await self._route(delivery, is_first, has_slot=True):
            self.environment.slots.give_back()

    async def _settle(self, signal: Delivery) -> bool:
        return not await self._route(signal, is_first=False, has_slot=False)

    async def _route(self, delivery: Delivery, is_first: bool, has_slot: bool) -> bool:
        """True if the message takes a slot: it has started an execution or, without one, it would have."""
        try:
            message = await self._mesh.queues.read(delivery)
            if message is None:
                log().warning("dropped junk from a queue", subject=delivery.subject)
                self.intake.ack(delivery)
                return False
            is_new = is_first and self._is_new(message) and await self._has_room(message)
            if is_new and message.task_id not in self._running:  # with no more reads, or later ones would overtake it
                return self._execute(History(message.task_id, message.agent), message)
            return await self._pass_on(message, has_slot)
        except Exception as error:
            log().error("a queue message cannot be handled yet", subject=delivery.subject, exc_info=error)
            self.intake.retry(delivery)
            return False

    async def _pass_on(self, message: Queued, has_slot: bool) -> bool:
        body, task_id, cancels = message.body, message.task_id, self._mesh.cancels
        if isinstance(body, Wake) and body.due and (left := (body.due - now()).total_seconds()) > 0:
            self.intake.give_back(message, min(left, MAX_SLEEP))
            return False
        if isinstance(body, Submission) and body.due:
            if (left := (body.due - now()).total_seconds()) > 0 and not await cancels.find([task_id]):
                self.intake.give_back(message, min(left, MAX_SLEEP))
            else:
                await self._delays.release(message)
                self.intake.ack(message)
            return False
        if isinstance(body, Cancel) and not await cancels.find([task_id]):
            await cancels.store(body)
        while reading := self._reading.get(task_id):  # a burst of wake-ups reads the journal once
            await reading.wait()
        if execution := self._running.get(task_id):
            taken = execution.environment is self.environment and await execution.receive(message)
            (self.intake.ack if taken else self.intake.retry)(message)
            return False
        reading = self._reading[task_id] = asyncio.Event()
        try:
            head = await self._mesh.journals.head(task_id, message.agent)
            if settle := await self._decide_by_head(message, head):
                settle(message)
                return False
            return await self._consult_journal(message, head) if has_slot else True
        finally:
            del self._reading[task_id]
            reading.set()

    async def _decide_by_head(self, message: Queued, head: JournalEntry | None) -> Callable[[Queued], None] | None:
        """What to do with the message, if the journal's newest entry is enough to tell."""
        mesh, intake, task_id = self._mesh, self.intake, message.task_id
        if isinstance(wake := message.body, Wake):
            if wake.step != PLACE and not wake.returned and _is_held_back(head):
                return intake.ack  # it looks at all that it waits for, once it has a place
            if wake.step == PLACE and self.environment.line and (head is None or head.state.ended):
                self.environment.line.tell(Ticket(task_id, "ended"))
        if head is None:
            if self._may_have_expired(message) and not await mesh.queues.is_stored(message):
                return intake.forget
            if isinstance(message.body, Cancel) and (queued := await mesh.queues.find(task_id)):
                await self._delays.release(queued)  # so that it ends now
            return None if isinstance(message.body, Submission) else intake.ack
        holds = head.holder == message.seq
        if head.state.ended:
            return None if holds else intake.ack
        if head.holder:
            reply = await endings.ask_replica(mesh, head.replica, Notice(task_id, message=message.seq))
            if reply is endings.Hearing.TAKEN:  # its owner lives
                return intake.forget if holds else intake.ack
            if not holds and (holder := await mesh.queues.get(head.holder)) and holder.task_id == task_id:
                return intake.retry  # only a redelivery of the holder may take over
            if reply is endings.Hearing.SILENCE and await self._may_come_back(message):
                return intake.forget if holds else intake.retry
        mismatched = self._mismatched.get(task_id)
        has_news = head.holder or head.done or mesh.cancels.possible(task_id)
        if mismatched and not has_news and time.monotonic() < mismatched.next_try:
            return intake.retry
        return None

    async def _may_come_back(self, message: Queued) -> bool:
        """Code that stalls each worker in turn would never end. So each stall doubles the wait for the next."""
        history = await self._mesh.journals.current_round(message.task_id, message.agent)
        if not (history and history.stalls) or self._mesh.cancels.possible(message.task_id):
            return False
        return bool((now() - history.updated_at).total_seconds() < self._mesh.settings.lease * 2**history.stalls)

    async def _consult_journal(self, message: Queued, head: JournalEntry | None) -> bool:
        task_id, body, intake = message.task_id, message.body, self.intake
        if head is None and not await self._has_room(message):
            intake.give_back(message, ROOM_PAUSE)
            return False
        history = await self._mesh.journals.current_round(task_id, message.agent) or History(task_id, message.agent)
        submission = history.submission if history.events else body
        if history.is_deleted or not isinstance(submission, Submission) or history.has_done(message.seq, message.time):
            intake.ack(message)
        elif history.state.ended:
            await endings.announce(self._mesh, history)
            intake.ack(message)
        elif history.holder not in (0, head.holder if head else 0) or task_id in self._running:
            intake.retry(message)  # somebody has claimed it meanwhile
        elif not history.round and await self._is_for_other_code(submission.task):
            intake.retry(message)
        else:
            return self._execute(history, message)
        return False

    def _lacks_tool(self, task: Task) -> bool:
        for part in task.messages[-1].parts if task.messages else ():
            if part.type == "tool_call" and tool_name(part) not in self.served.tools:
                return True
        return False

    async def _is_for_other_code(self, task: Task) -> bool:
        """Whether it calls a tool that we lack, and that a replica with another card may have."""
        if not self._lacks_tool(task) or await self._mesh.cancels.any_in_tree(task.id):
            return False
        names = (tool_name(part) for part in task.messages[-1].parts if part.type == "tool_call")
        missing = {name for name in names if name and name not in self.served.tools}
        return bool(missing) and await self._mesh.registry.others_may_have(
            self.agent.name, self.environment.replica, missing
        )

    async def _has_room(self, message: Queued) -> bool:
        """A child is part of a tree that has begun, and a canceled task only ends."""
        if not _is_root(message) or await self._mesh.room.may_begin(len(message.data)):
            return True
        return self._mesh.cancels.possible(message.task_id)

    def _execute(self, history: History, message: Queued) -> bool:
        if not self.intake.is_open:
            self.intake.give_back(message)
            return False
        mismatched = self._mismatched.get(message.task_id)
        execution = Execution(self.environment, history, message, mismatched.attempts if mismatched else 0)
        self._running[message.task_id] = execution
        execution.start(AgentProgram(self.agent, self.served, execution), self._leave)
        return True

    def _leave(self, execution: Execution) -> None:
        exit, message, task_id = execution.exit, execution.message, execution.history.task_id
        del self._running[task_id]
        if execution.attempts:
            self._mismatched.pop(task_id, None)
        if exit is Exit.ENDED or exit is Exit.PARKED:
            self.intake.ack(message)
        elif exit is Exit.HANDED_OVER:
            self.intake.give_back(message)
        elif exit is Exit.BEATEN or exit is Exit.CONTINUED:
            self.intake.again(message)
        elif exit is Exit.REPLACED:
            self.intake.forget(message)
            sign_of_life = Wake(returned=self.environment.replica)
            self.environment.background.start(self._mesh.queues.wake(message.agent, task_id, sign_of_life))
        else:
            if exit is Exit.MISMATCHED:
                pause = min(0.25 * 2 ** min(execution.attempts, 20), MAX_REPLAY_PAUSE)
                self._mismatched[task_id] = _Mismatched(execution.attempts + 1, time.monotonic() + pause)
                if len(self._mismatched) > MAX_MISMATCHES:
                    self._mismatched.popitem(last=False)
            self.intake.retry(message)


def _is_root(message: Queued) -> bool:
    return isinstance(message.body, Submission) and message.body.parent is None


def _is_held_back(head: JournalEntry | None) -> bool:
    return bool(head and not head.holder and head.events and head.events[-1].type == "task.held")
