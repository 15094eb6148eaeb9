import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from protolink_bus import Budget, Task
from protolink_bus.errors import UsageError
from tests.crash.checks import drained
from tests.tenants.making import desk, of, subjects_with

DAY = timedelta(days=1)


async def test_a_task_is_shown_at_once_and_runs_when_it_is_due(mesh):
    await mesh.serve(agent := desk())
    task_id = await mesh.client.submit("desk", "a", delay=DAY, **of("acme", budget=Budget(max_runtime_seconds=60)))
    await mesh.skip(DAY - timedelta(minutes=1))
    task = await mesh.client.get_task(task_id)
    assert (task.state, agent.log) == ("submitted", []) and "delayed until" in task.status_message
    assert [each.id for each in await mesh.client.list_tasks(tenant="acme")] == [task_id]
    await mesh.skip(120)
    assert ((await mesh.client.get_task(task_id)).result, agent.log) == ("a", ["a"])


async def test_by_the_real_clock_it_does_not_begin_early(mesh):
    await mesh.serve(desk())
    due = datetime.now(UTC) + timedelta(seconds=0.3)
    task = await mesh.client.send_task("desk", "a", delay=0.3)
    assert min(each.timestamp for each in await mesh.events(task, "action.started")) >= due
    await drained(mesh.client)


async def test_it_joins_its_conversation_when_it_is_due(mesh):
    await mesh.serve(agent := desk())
    session = of(session_id="s")
    await mesh.client.submit("desk", "delayed", delay=60, **session)
    asker = await mesh.client.submit("desk", "early work ask work", **session)
    await mesh.skip(120)
    await mesh.client.submit("desk", "late", **session)
    await mesh.client.reply(asker, "yes")
    await mesh.idle()
    assert agent.log == ["early", "early", "delayed", "late"]


async def test_turns_join_in_the_order_of_their_times_on_any_number_of_replicas(mesh):
    agent, names = desk(), [f"t{number}" for number in range(30)]
    await (await mesh.serve(agent)).stop()
    await mesh.client.submit("desk", "last", delay=2, **of(session_id="s"))
    for name in names:
        await mesh.client.submit("desk", name, delay=0.001, **of(session_id="s"))
    await asyncio.gather(*(mesh.serve(agent) for _ in range(3)))
    await drained(mesh.client)
    await mesh.idle()
    assert agent.log == [*names, "last"]


@pytest.mark.parametrize(
    ("if_busy", "states"), [("reject", ["input-required", "rejected"]), ("interrupt", ["canceled", "completed"])]
)
async def test_if_busy_applies_when_it_is_due(mesh, if_busy, states):
    await mesh.serve(desk())
    ids = [await mesh.client.submit("desk", "a ask", **of(session_id="s"))]
    ids.append(await mesh.client.submit("desk", "b", delay=60, if_busy=if_busy, **of(session_id="s")))
    await mesh.skip(30)
    assert not any([(await mesh.client.get_task(each)).state.ended for each in ids])
    await mesh.skip(60)
    assert [(await mesh.client.get_task(each)).state for each in ids] == states


async def test_a_canceled_one_ends_at_once_and_never_runs(mesh):
    await mesh.serve(agent := desk())
    task_id = await mesh.client.submit("desk", "a", delay=DAY)
    assert (await mesh.client.cancel_task(task_id)).state == "canceled"
    await mesh.skip(2 * DAY)
    assert agent.log == []


async def test_a_canceled_one_expires_long_before_it_was_due(mesh, until):
    await mesh.serve(desk(), retention=0.2)
    await mesh.client.cancel_task(await mesh.client.submit("desk", Task.create("a", id="reminder"), delay=DAY))

    async def is_gone():
        return not await subjects_with(mesh.client, "reminder")

    await until(is_gone)


async def test_a_repeated_submit_runs_once(mesh):
    await mesh.serve(agent := desk())
    for _ in range(3):
        await mesh.client.submit("desk", Task.create("a", id="reminder"), delay=60)
        await mesh.skip(40)
    await mesh.skip(DAY)
    assert agent.log == ["a"]


@pytest.mark.parametrize("delay", [-1, "1h", float("nan"), datetime.now(UTC), 4e9, True])
async def test_a_wrong_delay_is_named(mesh, delay):
    await mesh.serve(desk())
    with pytest.raises(UsageError, match="delay"):
        await mesh.client.submit("desk", "a", delay=delay)
