"""Which waiting tasks get a place. Only the choice is stored, so workers need not agree on how it is made."""

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence

from protolink_bus.data.limits import Limit
from protolink_bus.data.wire import Ticket
from protolink_bus.mesh.limits.tickets import ALL, Queue, Tickets
from protolink_bus.mesh.precedence import Precedence


class Rules:
    def __init__(self, limits: Sequence[Limit]) -> None:
        self._limits = sorted(limits, key=lambda limit: limit.per != "agent")
        self.longest_period = max(limit.seconds for limit in limits)
        self._precedence = Precedence()
        self.next_room = math.inf
        """When a rate lets another task begin, as of the last choice."""

    def choose(self, tickets: Tickets, now: float, most: int) -> list[str]:
        chosen: list[Ticket] = []
        taken: Counter[Queue] = Counter()
        rounds = [self._in_turn(tickets, iter(queues.values()), taken, now) for queues in tickets.queues]
        self.next_room = math.inf
        while len(chosen) < most and (waiting := [queue for each in rounds if (queue := next(each, None))]):
            queue = self._precedence.choose(waiting)
            self._precedence.serve(queue, waiting)
            chosen.append(tickets.by_id[queue.tasks[taken[queue]][1]])
            taken[queue] += 1
            tickets.count(chosen[-1], 1)
        for ticket in chosen:  # it counts once it is stored
            tickets.count(ticket, -1)
        return [ticket.task_id for ticket in chosen]

    def _in_turn(self, tickets: Tickets, queues: Iterator[Queue], taken: Counter[Queue], now: float) -> Iterator[Queue]:
        """Gives the same queue for as long as it has room and is not served. Tenants take turns."""
        served: deque[Queue] = deque()
        while queue := next(queues, None) or (served.popleft() if served else None):
            before = taken[queue]
            while taken[queue] == before:
                if full := self._full(tickets, queue.tenant, queue.rank > 0, now):
                    if full[0].per == "agent":
                        return
                    break
                yield queue
            if before < taken[queue] < len(queue.tasks):
                served.append(queue)

    def objection(self, tickets: Tickets, ticket: Ticket, now: float) -> str | None:
        """Why this task can have no place now, if a limit is the cause."""
        if not (full := self._full(tickets, ticket.tenant, ticket.begins, now)):
            return None
        limit, is_rate = full
        whose = "its tenant's" if limit.per == "tenant" else "the agent's"
        if is_rate:
            return f"It waits for a place: at most {limit.rate} of {whose} tasks may begin in {limit.seconds:g} s."
        return f"It waits for a place: at most {limit.concurrency} of {whose} tasks may be at work."

    def _full(self, tickets: Tickets, tenant: str, begins: bool, now: float) -> tuple[Limit, bool] | None:
        """The limit that leaves no room, and whether by its rate."""
        for limit in self._limits:
            group = ALL if limit.per == "agent" else tenant
            if limit.concurrency and tickets.at_work[group] >= limit.concurrency:
                return limit, False
            if limit.rate and begins:
                room, begun = limit.rate - tickets.about_to_begin[group], tickets.begun.get(group, ())
                if room <= 0:
                    return limit, True
                if len(begun) >= room and (free_at := begun[-room] + limit.seconds) > now:
                    self.next_room = min(self.next_room, free_at)
                    return limit, True
        return None
