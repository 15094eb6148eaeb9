import asyncio
from datetime import timedelta

import pytest

from protolink_bus import Agent, Budget, Limit
from protolink_bus.errors import UsageError
from protolink_bus.flows import Parallel
from protolink_bus.mesh.limits import log
from tests.crash.checks import parked, requests, types
from tests.tenants.making import desk, held, of, results

ONE = Limit(concurrency=1)
LINGERS = pytest.mark.parametrize("linger", [0, 30], ids=["parked", "in memory"])


async def fill(mesh, until, agent, name="first", tenant=None):
    """Start a task that keeps its place until it is released."""
    task_id = await mesh.client.submit(agent.name, f"{name} hold", **of(tenant))
    await until(lambda: name in agent.at_work)
    return task_id


async def line_up(mesh, *prompts, **context):
    ids = []
    for prompt in prompts:
        ids.append(await mesh.client.submit("desk", prompt, **of(**context)))
        await held(mesh.client, ids[-1])
    return ids


async def test_the_limit_holds_over_all_replicas(mesh, until):
    agent = desk(Limit(concurrency=3))
    for _ in range(3):
        await mesh.serve(agent)
    names = [f"t{number}" for number in range(40)]
    ids = await asyncio.gather(*(mesh.client.submit("desk", f"{name} hold") for name in names))
    await until(lambda: len(agent.at_work) >= 3)
    agent.release(*names)
    assert await results(mesh.client, ids) == names
    assert (agent.most, sorted(agent.log)) == (3, sorted(names))


async def test_a_held_task_says_why_takes_no_slot_and_keeps_its_order(mesh, until):
    await mesh.serve(agent := desk(Limit(concurrency=1, per="tenant")), max_concurrency=2)
    await fill(mesh, until, agent, tenant="acme")
    ids = [await mesh.client.submit("desk", name, **of("acme")) for name in "abcdefgh"]
    task = await held(mesh.client, ids[-1])
    assert task.state == "submitted" and "at most 1 of its tenant's tasks" in task.status_message
    assert await mesh.client.ask("desk", "other", **of("rival")) == "other"
    agent.release("first")
    await results(mesh.client, ids)
    assert agent.log == ["first", "other", *"abcdefgh"]
    assert (await mesh.client.get_task(ids[-1])).status_message is None
    marks = [each for each in await types(mesh.client, ids[-1]) if each in ("task.held", "task.admitted")]
    assert marks == ["task.held", "task.admitted"]


async def test_under_a_limit_for_the_whole_agent_tenants_take_turns_by_priority(mesh, until):
    await mesh.serve(agent := desk(ONE))
    await fill(mesh, until, agent)
    ids = await line_up(mesh, "low", tenant="rival", priority="low")
    ids += await line_up(mesh, "a1", "a2", "a3", tenant="acme") + await line_up(mesh, "r1", "r2", tenant="rival")
    ids += await line_up(mesh, "high", tenant="acme", priority="high")
    agent.release("first")
    await results(mesh.client, ids)
    assert agent.log == ["first", "high", "a1", "r1", "a2", "r2", "a3", "low"]


@LINGERS
async def test_a_task_that_waits_gives_its_place_up_and_gets_the_next(mesh, until, linger):
    await mesh.serve(agent := desk(ONE), linger=linger)
    asker = await mesh.client.submit("desk", "asker ask work", **of(priority="low"))
    await requests(mesh.client)
    await fill(mesh, until, agent)
    ids = await line_up(mesh, "new", priority="high")
    await mesh.client.reply(asker, "yes")
    await held(mesh.client, asker)
    agent.release("first")
    await results(mesh.client, [asker, *ids])
    assert (agent.log, agent.most) == (["first", "asker", "new"], 1)


@LINGERS
async def test_delegation_to_itself_cannot_deadlock(mesh, linger):
    await mesh.serve(agent := desk(ONE), linger=linger, max_concurrency=2)
    ids = [await mesh.client.submit("desk", f"{name} work child work") for name in "abcd"]
    assert await results(mesh.client, ids) == [*"abcd"]
    assert (len(agent.log), agent.most) == (12, 1)


async def test_a_batch_goes_through_a_limited_member(mesh):
    names = [f"t{number}" for number in range(20)]
    await mesh.serve(Parallel.map(agent := desk(Limit(concurrency=2)), names, name="batch"))
    assert await mesh.client.ask("batch", "Go.") == names
    assert agent.most <= 2


@LINGERS
async def test_a_task_takes_its_turn_first_and_then_its_place(mesh, until, linger):
    await mesh.serve(agent := desk(ONE), linger=linger)
    turns = [await mesh.client.submit("desk", each, **of(session_id="s")) for each in ("a ask work", "b", "c")]
    await requests(mesh.client)
    await mesh.idle()
    await fill(mesh, until, agent)
    await mesh.client.cancel_task(turns[0])
    assert (await held(mesh.client, turns[1])).state == "submitted"
    assert [each.id for each in await mesh.client.list_tasks(state="submitted")] == [turns[1]]
    agent.release("first")
    assert await results(mesh.client, turns[1:]) == ["b", "c"]
    assert (agent.log, agent.most) == (["first", "b", "c"], 1)


@LINGERS
async def test_clean_up_needs_no_place(mesh, until, linger):
    await mesh.serve(agent := desk(ONE), linger=linger)
    guest = await mesh.client.submit("desk", "guest guarded")
    await requests(mesh.client)
    await fill(mesh, until, agent)
    await mesh.client.cancel_task(guest)
    await until(lambda: "guest-tidy" in agent.log)
    assert "first" in agent.at_work


async def test_no_way_of_ending_keeps_a_place(mesh, until):
    await mesh.serve(agent := desk(ONE), lease=600)  # so that no sweep helps
    client = mesh.client
    first = await fill(mesh, until, agent)
    [never] = await line_up(mesh, "never")
    assert (await client.cancel_task(never)).state == "canceled"
    [erased] = await line_up(mesh, "erased", tenant="gone")
    assert (await client.erase(tenant="gone")).removed == [erased]
    await client.cancel_task(first)
    assert (await client.send_task("desk", "failing fail")).state == "failed"
    costly = await client.send_task("desk", "costly work work", **of(budget=Budget(max_steps=1)))
    assert costly.failure.code == "budget_exceeded"
    assert await client.ask("desk", "last", timeout=20) == "last"
    assert "never" not in agent.log and "erased" not in agent.log


async def test_a_rate_counts_each_task_once_in_any_period(mesh):
    await mesh.serve(agent := desk(Limit(rate=2, period=timedelta(minutes=1), per="tenant")), linger=0)
    asker = await mesh.client.submit("desk", "a work ask work", **of("acme"))
    await mesh.skip(30)
    budget = Budget(max_runtime_seconds=20)
    ids = [await mesh.client.submit("desk", name, **of("acme", budget=budget)) for name in "bcde"]
    await mesh.client.ask("desk", "other", **of("rival"))
    await mesh.client.reply(asker, "yes")
    await mesh.skip(20)
    assert sorted(agent.log) == ["a", "a", "b", "other"]
    assert "at most 2 of its tenant's tasks may begin in 60 s" in (await held(mesh.client, ids[1])).status_message
    for seconds, begun in (15, ["c"]), (20, ["c"]), (10, ["c", "d"]), (30, ["c", "d", "e"]):
        await mesh.skip(seconds)
        assert agent.log[4:] == begun
    assert await results(mesh.client, ids) == [*"bcde"]


@pytest.mark.parametrize("limits", [[], [Limit(concurrency=3)]], ids=["removed", "raised"])
async def test_a_deploy_may_change_the_limits(mesh, limits):
    worker = await mesh.serve(desk(Limit(rate=1, period=3600)), lease=1)
    await mesh.client.ask("desk", "first")
    ids = await line_up(mesh, *"abcd")
    await worker.stop()
    await mesh.serve(desk(*limits), lease=1)
    assert await results(mesh.client, ids) == [*"abcd"]


async def test_the_stored_line_stays_short_and_a_new_replica_reads_it(mesh, until, monkeypatch):
    monkeypatch.setattr(log, "SNAPSHOT_FROM", 10)
    worker = await mesh.serve(agent := desk(Limit(concurrency=2), Limit(rate=100, period=3600)))
    for number in range(100):
        await mesh.client.ask("desk", f"t{number}")
    bus, names = mesh.client.mesh.bus, mesh.client.mesh.subjects

    async def is_short():
        return await bus.count(names.records_stream, f"{names.prefix}.turns.desk.line.*") < 150

    await until(is_short)
    await worker.stop()
    await mesh.serve(agent)
    [late] = await line_up(mesh, "late")
    await parked(mesh.client, late)
    await mesh.skip(3600)
    assert agent.log[-1] == "late"


async def test_an_agent_with_no_limits_has_no_line(mesh):
    await mesh.serve(desk())
    await mesh.client.ask("desk", "a", **of("acme"))
    bus, names = mesh.client.mesh.bus, mesh.client.mesh.subjects
    assert await bus.subjects(names.records_stream, f"{names.prefix}.turns.>") == {}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Limit, "needs concurrency="),
        (lambda: Limit(rate=5), "go together"),
        (lambda: Limit(concurrency=0), "concurrency"),
        (lambda: Limit(concurrency=1.5), "whole number"),
        (lambda: Limit(rate=1, period=0), "above 0"),
        (lambda: Limit(rate=1, period="1m"), "above 0"),
        (lambda: Limit(concurrency=1, per="user"), "'agent' or per 'tenant'"),
        (lambda: Agent("desk", limits=[5]), "Limit"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(UsageError, match=message):
        make()
