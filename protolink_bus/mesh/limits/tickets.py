"""Who has a place and who waits for one: a pure fold over the line's log."""

import time
from bisect import bisect_left, insort
from collections import Counter, defaultdict

from msgspec.structs import replace

from protolink_bus.data.context import PRIORITIES
from protolink_bus.data.wire import LineSnapshot, Ticket

ALL = "*"
"""The group of all the agent's tasks. Each tenant is a group too."""


class Queue:
    """One tenant's waiting tasks of one rank, in order."""

    def __init__(self, tenant: str, rank: int) -> None:
        self.tenant, self.rank = tenant, rank
        self.tasks: list[tuple[int, str]] = []
        self.since = time.monotonic()


class Tickets:
    def __init__(self) -> None:
        self.by_id: dict[str, Ticket] = {}
        self.placed: dict[str, Ticket] = {}
        self.queues: list[dict[str, Queue]] = [{} for _ in range(1 + len(PRIORITIES))]
        """Woken tasks first, and then new ones by priority. In each rank, the tenant whose turn it is comes first."""
        self.at_work: Counter[str] = Counter()
        self.about_to_begin: Counter[str] = Counter()
        """They count against a rate until they have begun, however long their wake-up takes."""
        self.begun: dict[str, list[float]] = defaultdict(list)

    def update(self, new: Ticket, seq: int) -> bool:
        """True if its task has a place now, and must be told."""
        old = self.by_id.get(new.task_id)
        if new.began_at is not None and (old is None or old.begins):
            self._note_beginning(new.tenant, new.began_at)
        if old is None:
            if new.stage in ("asks", "waits"):
                self._add(replace(new, order=new.order if new.begins else seq))
            return False
        if new.stamp < old.stamp and new.stage != "ended":  # from a worker that has been replaced
            return False
        if new.stage in ("left", "ended"):
            self._remove(old)
            return False
        old.stage, old.stamp = new.stage, new.stamp
        if new.stage == "works" and old.task_id in self.placed:
            self.count(old, -1)
            old.begins = False
            self.count(old, 1)
        return new.stage == "waits" and old.task_id in self.placed

    def place(self, task_id: str) -> bool:
        """True if its task must be told."""
        if (ticket := self.by_id.get(task_id)) is None or task_id in self.placed:
            return False
        self._remove(ticket)
        self._add_placed(ticket)
        queues = self.queues[_rank(ticket)]
        if queue := queues.pop(ticket.tenant, None):
            queues[ticket.tenant], queue.since = queue, time.monotonic()
        return ticket.stage == "waits"

    def count(self, ticket: Ticket, change: int) -> None:
        for counter in (self.at_work, self.about_to_begin) if ticket.begins else (self.at_work,):
            for group in ALL, ticket.tenant:
                counter[group] += change
                if not counter[group]:
                    del counter[group]

    def snapshot(self, up_to: int, begun_since: float) -> LineSnapshot:
        waiting = [self.by_id[id] for queues in self.queues for queue in queues.values() for _, id in queue.tasks]
        recent = {group: times[bisect_left(times, begun_since) :] for group, times in self.begun.items()}
        begun = {tenant: times for tenant, times in recent.items() if times and tenant != ALL}
        return LineSnapshot(up_to, list(self.placed.values()), waiting, begun)

    def restored(self, snapshot: LineSnapshot) -> "Tickets":
        tickets = Tickets()
        for ticket in {each.task_id: each for each in snapshot.placed}.values():
            tickets._add_placed(ticket)
        for ticket in snapshot.waiting:
            if ticket.task_id not in tickets.by_id:
                tickets._add(ticket)
        tickets.begun |= {tenant: sorted(times) for tenant, times in snapshot.begun.items()}
        tickets.begun[ALL] = sorted(at for times in snapshot.begun.values() for at in times)
        for before, after in zip(self.queues, tickets.queues, strict=True):
            for tenant in before.keys() & after.keys():  # or a busy line would never find a queue overdue
                after[tenant].since = before[tenant].since
        return tickets

    def _note_beginning(self, tenant: str, at: float) -> None:
        for group in ALL, tenant:
            insort(self.begun[group], at)

    def _add(self, ticket: Ticket) -> None:
        queues = self.queues[rank := _rank(ticket)]
        if ticket.tenant not in queues:
            queues[ticket.tenant] = Queue(ticket.tenant, rank)
        insort(queues[ticket.tenant].tasks, (ticket.order, ticket.task_id))
        self.by_id[ticket.task_id] = ticket

    def _add_placed(self, ticket: Ticket) -> None:
        self.by_id[ticket.task_id] = self.placed[ticket.task_id] = ticket
        self.count(ticket, 1)

    def _remove(self, ticket: Ticket) -> None:
        del self.by_id[ticket.task_id]
        if self.placed.pop(ticket.task_id, None):
            self.count(ticket, -1)
            return
        queues = self.queues[_rank(ticket)]
        tasks = queues[ticket.tenant].tasks
        del tasks[bisect_left(tasks, (ticket.order, ticket.task_id))]
        if not tasks:
            del queues[ticket.tenant]


def _rank(ticket: Ticket) -> int:
    return 1 + PRIORITIES.index(ticket.priority) if ticket.begins else 0
