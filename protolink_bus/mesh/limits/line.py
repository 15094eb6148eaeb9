"""An agent's line in one worker. It stores its tasks' tickets in batches, gives out places, and wakes who gets one."""

import asyncio
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from protolink_bus.background import Background, log
from protolink_bus.bus.watch import Notifier
from protolink_bus.data import ids
from protolink_bus.data.limits import Limit
from protolink_bus.data.wire import Ticket, Wake
from protolink_bus.errors import BusError
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.limits.log import Log
from protolink_bus.mesh.limits.rules import Rules

LIMITS = "limits"
"""The capability that lists them on a card."""
PLACE = "place"
"""The step of a wake-up that says that the task has one."""
BATCH = 1000
POLL = 1.0
"""Another replica may have died between freeing a place and giving it out."""
_NOT_YET = "It waits for a place: other tasks go first."


class Line:
    def __init__(self, mesh: Mesh, agent: str, replica: str, limits: Sequence[Limit]) -> None:
        self._mesh, self._agent, self._replica = mesh, agent, replica
        self._log, self._rules, self._notifier = Log(mesh, agent), Rules(limits), Notifier()
        self._unsent: list[tuple[Ticket, asyncio.Future[str | None] | None]] = []
        self._now, self._jobs = 0.0, 0
        self._must_look = self._is_trimming = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._background = Background()
        async with self._notifier.on(self._mesh.bus):
            self._background.keep(self._keep_up())
            self._background.keep(self._keep_sweeping())
            try:
                yield
                with suppress(TimeoutError):  # or the places of its last tasks would stay taken until a sweep
                    async with asyncio.timeout(1):
                        while self.is_busy:
                            await asyncio.sleep(0.005)
            finally:
                await self._background.close()

    @property
    def is_busy(self) -> bool:
        return self._must_look or self._jobs > 0

    @property
    def has_rate(self) -> bool:
        return self._rules.longest_period > 0

    async def time_to_room(self) -> float | None:
        """The seconds until a rate lets a waiting task begin."""
        return None if self._rules.next_room == math.inf else max(self._rules.next_room - await self.now(), 0.001)

    def knows(self, task_id: str) -> bool:
        return task_id in self._log.tickets.by_id

    def is_crowded(self, ticket: Ticket) -> bool:
        """Whether it will most likely have to wait."""
        tickets = self._log.tickets
        return ticket.task_id not in tickets.placed and bool(self._rules.objection(tickets, ticket, self._now))

    async def now(self) -> float:
        """By the server's clock, on which all replicas agree."""
        now = await self._mesh.bus.now(self._mesh.subjects.records_stream)
        return now + ids.skipped.total_seconds() if ids.skipped else now

    def tell(self, ticket: Ticket) -> None:
        """It is stored soon. Should we die first, a sweep puts things right."""
        self._unsent.append((ticket, None))
        self.look()

    def ask(self, ticket: Ticket) -> asyncio.Future[str | None]:
        """None if the task has a place, or else why not."""
        answer: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._unsent.append((ticket, answer))
        self.look()
        return answer

    def look(self) -> None:
        self._must_look = True
        self._notifier.notify()

    async def _keep_up(self) -> None:
        reconnects = 0
        while True:
            await self._notifier.wait(min(max(self._rules.next_room - self._now, 0.001), POLL))
            if reconnects != self._notifier.reconnects:
                reconnects = self._notifier.reconnects
                self._log.forget()
            batch, self._unsent = self._unsent[:BATCH], self._unsent[BATCH:]
            self._jobs, self._must_look = self._jobs + 1, False
            try:
                await self._handle(batch)
            except BusError as error:
                log().error("an agent's limits cannot be kept track of", agent=self._agent, cause=str(error))
                for _, answer in batch:
                    if answer and not answer.done():
                        answer.set_exception(error)
                await asyncio.sleep(POLL)
            finally:
                self._jobs -= 1
            if self._unsent:
                self.look()

    async def _handle(self, batch: list[tuple[Ticket, asyncio.Future[str | None] | None]]) -> None:
        if batch:
            await self._log.add([ticket for ticket, _ in batch])
        await self._read()
        for _ in range(3):
            self._now = await self.now()
            if not (chosen := self._rules.choose(self._log.tickets, self._now, BATCH)):
                break
            await self._log.give_places(chosen)
            await self._read()
        else:
            self.look()
        tickets = self._log.tickets
        for ticket, answer in batch:
            if answer and not answer.done():
                has_place = ticket.task_id in tickets.placed
                answer.set_result(None if has_place else self._rules.objection(tickets, ticket, self._now) or _NOT_YET)
        if self._log.is_long:
            up_to = await self._log.store_snapshot(self._now - self._rules.longest_period)
            await self._read()
            if up_to and not self._is_trimming:
                self._background.start(self._trim(up_to))

    async def _read(self) -> None:
        for task_id in await self._log.read():
            self._jobs += 1
            self._background.start(self._wake(task_id))

    async def _wake(self, task_id: str) -> None:
        try:
            await self._mesh.queues.wake(self._agent, task_id, Wake(PLACE))
        finally:
            self._jobs -= 1

    async def _trim(self, up_to: int) -> None:
        self._is_trimming = True
        try:
            await self._log.trim(up_to)
        finally:
            self._is_trimming = False

    async def _keep_sweeping(self) -> None:
        """A crash can lose the word that a task has left, or its wake-up. So places that stay taken are looked into."""
        before: set[str] = set()
        while True:
            await asyncio.sleep(self._mesh.settings.lease / 4)
            placed = set(self._log.tickets.placed)
            with suppress(BusError):
                if (old := placed & before) and await self._is_first():
                    for task_id in old:
                        await self._sweep(task_id)
            before = placed

    async def _is_first(self) -> bool:
        """Among the replicas that serve our card, since the others may have no limits."""
        if (card := (await self._mesh.registry.cards()).get(self._agent)) is None:
            return True
        is_outdated = self._replica in card.outdated_replicas
        alike = [each for each in card.replicas if (each in card.outdated_replicas) == is_outdated]
        return alike[:1] in ([], [self._replica])

    async def _sweep(self, task_id: str) -> None:
        journals, queues = self._mesh.journals, self._mesh.queues
        head = await journals.head(task_id, self._agent)
        if head is None and await queues.find(task_id):
            return
        head = head or await journals.head(task_id, self._agent)  # it may have just left the queue
        if head is None or head.state.ended:
            self.tell(Ticket(task_id, "ended"))
        elif not head.holder and not await queues.signals(self._agent, task_id):
            await queues.wake(self._agent, task_id, Wake(PLACE))


async def let_all_go(mesh: Mesh, agent: str) -> None:
    """For an agent that no longer has limits: wake every task of its line, and remove that."""
    stored = Log(mesh, agent)
    await stored.read()
    tickets = stored.tickets.snapshot(stored.read_to, 0)
    for ticket in tickets.placed + tickets.waiting:
        await mesh.queues.wake(agent, ticket.task_id, Wake(PLACE))
    await stored.trim(stored.read_to)
