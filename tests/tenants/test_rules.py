"""Random histories of a line, checked against a plain count of who works and who has begun."""

import random

import msgspec
import pytest

from protolink_bus import Limit
from protolink_bus.data.context import PRIORITIES
from protolink_bus.data.wire import LineSnapshot, Ticket
from protolink_bus.mesh.limits.rules import Rules
from protolink_bus.mesh.limits.tickets import Tickets


def random_limit(rng):
    per = rng.choice(["agent", "tenant"])
    if rng.random() < 0.5:
        return Limit(concurrency=rng.randint(1, 4), per=per)
    return Limit(rate=rng.randint(1, 4), period=rng.randint(2, 20), per=per)


def has_room(limits, ticket, working, begun, now):
    for limit in limits:
        counts = lambda tenant, limit=limit: limit.per == "agent" or tenant == ticket.tenant  # noqa: E731
        if limit.concurrency and sum(counts(each.tenant) for each in working) >= limit.concurrency:
            return False
        recent = [tenant for tenant, at in begun if at + limit.seconds > now and counts(tenant)]
        if limit.rate and ticket.begins and len(recent) >= limit.rate:
            return False
    return True


@pytest.mark.parametrize("seed", range(150))
def test_no_limit_is_exceeded_no_room_is_left_unused_and_each_queue_keeps_its_order(seed):
    rng = random.Random(seed)
    limits = [random_limit(rng) for _ in range(rng.randint(1, 3))]
    tickets, rules = Tickets(), Rules(limits)
    waiting, working, resting, begun = [], [], [], []
    for now in range(1, 150):
        for number in range(rng.choice([0, 0, 1, 4])):
            tenant, priority = rng.choice(["", "a", "b"]), rng.choice(PRIORITIES)
            waiting.append(Ticket(f"t{now}-{number}", "waits", 0, tenant, priority, True, now * 10 + number))
            tickets.update(waiting[-1], now)
        source, stage = rng.choice([(working, "ended"), (working, "left"), (waiting, "ended"), (resting, "waits")])
        if source:
            ticket = msgspec.structs.replace(source.pop(rng.randrange(len(source))), stage=stage, begins=False)
            tickets.update(ticket, now)
            {"left": resting, "waits": waiting, "ended": []}[stage].append(ticket)
        if rng.random() < 0.2:
            stored = msgspec.json.encode(tickets.snapshot(now, now - rules.longest_period))
            tickets = tickets.restored(msgspec.json.decode(stored, type=LineSnapshot))

        for task_id in rules.choose(tickets, now, 1000):
            ticket = next(each for each in waiting if each.task_id == task_id)
            assert has_room(limits, ticket, working, begun, now)
            kind = lambda each: (each.tenant, each.begins and each.priority)  # noqa: E731
            assert ticket is next(each for each in waiting if kind(each) == kind(ticket))
            assert tickets.place(task_id)
            waiting.remove(ticket)
            working.append(ticket)
            if ticket.begins:
                begun.append((ticket.tenant, now))
                tickets.update(msgspec.structs.replace(ticket, stage="works", began_at=now), now)
        assert not [each for each in waiting if has_room(limits, each, working, begun, now)]
        assert set(tickets.placed) == {each.task_id for each in working}
