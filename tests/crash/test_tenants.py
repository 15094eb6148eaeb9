"""Limits, delays and erasure, in workers and erasers that are killed."""

import asyncio
import itertools
import os
import random
import signal
import time
from collections import Counter
from functools import partial

import pytest

from protolink_bus import Agent, AgentClient, Limit, Task
from protolink_bus.bus.nats import NatsBus
from protolink_bus.concurrency import for_each
from protolink_bus.storage import SQLiteStorage
from tests.crash.checks import requests
from tests.crash.faults import die
from tests.crash.matrix import crash_everywhere, finish, last_marks
from tests.processes import gate, record
from tests.tenants.making import held, of, subjects_with
from tests.tenants.test_erasure import CARD, OTHER, shop, use

FLOOD = int(os.environ.get("FLOOD", 600))
"""The number of tasks. Set it to 10000 for the full size."""


def clerk(concurrency=1):
    agent = Agent("clerk", limits=[Limit(concurrency=concurrency, per="tenant"), Limit(rate=10**6, period=1)])

    async def work(name):
        record(f"begin {name}", at=time.monotonic())
        await (gate("go") if name == "first" else asyncio.sleep(0.005))
        return record(f"end {name}", at=time.monotonic())

    @agent.handler
    async def handle(task, run):
        if task.prompt == "asker":
            await run.ask("Well?")
        return await run.step("work", work, task.prompt, idempotent=True)

    return agent


def most_at_work(effects):
    """Work that a kill has cut short counts until the last sign of life of its process."""
    last_sign = {each["pid"]: number for number, each in enumerate(effects)}
    at_work, most = Counter(), 0
    for number, each in enumerate(effects):
        at_work[each["pid"]] += 1 if each["name"].startswith("begin") else -1
        most = max(most, at_work.total())
        if last_sign[each["pid"]] == number:
            del at_work[each["pid"]]
    return most


@pytest.mark.timeout(600)
async def test_a_flood_stays_within_its_limit_while_workers_are_killed_and_delays_no_other_tenant(workers, client):
    build, rng, waits = partial(clerk, 5), random.Random(1), []
    replicas = [await workers.start(build) for _ in range(3)]
    names = [f"flood-{number}" for number in range(FLOOD)]
    ids = await for_each(lambda name: client.submit("clerk", name, **of("acme")), names)

    async def kill_and_ask():
        for number in itertools.count():
            replicas.pop(rng.randrange(3)).kill()
            replicas.append(await workers.start(build))
            began, done = time.monotonic(), len(workers.names())
            await client.ask("clerk", f"other-{number}", **of("rival"))
            waits.append((round(time.monotonic() - began, 2), done))
            while len(workers.names()) < done + FLOOD // 5:
                await asyncio.sleep(0.1)

    async with asyncio.TaskGroup() as group:
        killer = group.create_task(kill_and_ask())
        for task_id in ids:
            assert (await client.wait(task_id)).state == "completed"
        killer.cancel()
    effects = workers.effects()
    print("another tenant's task took (s, effects so far):", waits)
    assert most_at_work([each for each in effects if "flood" in each["name"]]) == 5
    order = [each["name"] for each in effects]
    assert len(waits) >= 3 and order.index("begin other-0") < order.index(f"begin {names[FLOOD // 2]}")
    workers.kill_all()
    await workers.start(build)
    await assert_no_place_is_lost(client, workers, 5)


async def assert_no_place_is_lost(client, workers, count):
    before = workers.names().count("begin first")
    for _ in range(count):
        await client.submit("clerk", "first", **of("acme"))
    while workers.names().count("begin first") < before + count:
        await asyncio.sleep(0.02)


async def line(client, workers):
    asker = await client.submit("clerk", "asker")
    await requests(client, asker)
    first = await client.submit("clerk", "first")
    while "begin first" not in workers.names():
        await asyncio.sleep(0.02)
    second, canceled = [await client.submit("clerk", each) for each in ("second", "canceled")]
    await client.reply(asker, "yes")
    for task_id in asker, second, canceled:
        await held(client, task_id)
    await client.cancel_task(canceled)
    workers.open("go")
    for task_id in first, asker, second, await client.submit("clerk", "last"):
        assert (await finish(client, workers, task_id)).state == "completed"
    assert most_at_work(workers.effects()) == 1
    assert [each[4:] for each in last_marks(workers) if each[0] == "e"] == ["first", "asker", "second", "last"]


async def delay(client, workers):
    due = time.monotonic() + 0.3
    task_id = await client.submit("clerk", Task.create("later", id="reminder"), delay=0.3, **of("a", session_id="s"))
    assert (await finish(client, workers, task_id)).result == last_marks(workers)["end later"]
    assert workers.effects()[0]["at"] >= due


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("scenario", "linger", "points"),
    [
        (line, 0, ["turns", "task.held", "task.admitted", "queue wake", "ack"]),
        (line, 30, ["turns", "task.held", "task.admitted", "queue wake", "ack"]),
        (delay, 30, ["nak", "queue submit", "ack"]),
    ],
    ids=["line, parked", "line, in memory", "delay"],
)
async def test_a_crash_at_any_commit_changes_nothing(server, tmp_path, scenario, linger, points):
    await crash_everywhere(clerk, scenario, server.url, tmp_path, linger, points)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("what", [{}, {"agent": "shop", "session_id": "s"}], ids=["tenant", "conversation"])
async def test_an_erasure_that_is_cut_short_at_any_write_is_finished_by_the_next(workers, client, settings, what):
    await workers.start(partial(shop, scan=1_100_000))
    others = await use(client, OTHER, "rival")
    for number in itertools.count(1):
        tenant = f"tenant-{number}"
        await use(client, CARD, tenant)
        eraser = workers.run(erase_and_die, settings, {"tenant": tenant, **what}, number)
        if await eraser.exited() == 0:
            break
        assert eraser.exit_code == -signal.SIGKILL
        assert (await client.erase(tenant=tenant, **what)).is_complete
        assert await subjects_with(client, CARD) == [], f"killed before write {number}"
    assert number > 20 and await subjects_with(client, CARD) == []
    assert sorted(each.id for each in await client.list_tasks()) == sorted(others)


def keeper(path):
    return Agent("keeper", llm="mock", storage=SQLiteStorage(path))


async def test_a_thawed_worker_does_not_carry_out_an_erasure_that_was_given_up(workers, client, settings, tmp_path):
    frozen = await workers.start(build := partial(keeper, tmp_path / "memory.db"))
    frozen.freeze()
    async with AgentClient(**settings, outage_timeout=1) as impatient:
        assert (await impatient.erase(tenant="acme")).unreachable == ["keeper"]
    other = await workers.start(build)
    while not (await client.erase(tenant="acme")).is_complete:
        pass
    await client.ask("keeper", "Hello.", **of("acme", session_id="s"))
    other.terminate()
    await other.exited()
    frozen.thaw()
    await client.ask("keeper", "Hello again.", **of("acme", session_id="s"))
    assert len(await client.export_conversation("keeper", "s", tenant="acme")) == 2


def erase_and_die(settings, what, number):
    count = itertools.count(1)

    def doomed(write):
        return lambda *args, **options: die() if next(count) == number else write(*args, **options)

    async def erase():
        async with AgentClient(**settings) as client:
            NatsBus.append, NatsBus.delete = doomed(NatsBus.append), doomed(NatsBus.delete)
            await client.erase(**what)

    asyncio.run(erase())
