"""Who runs a task: takeover, frozen workers, hand-over, and tasks that kill their worker."""

import asyncio
import subprocess
import time

import pytest

from protolink_bus import Agent, Task
from tests.crash.checks import assert_whole, drained, parked, requests, stored, types
from tests.crash.faults import die, freeze_as_an_effect_begins, lose_acks, lose_replies, note_responses
from tests.processes import blocking_gate, gate, record


async def gated(name):
    mark = record(name)
    await gate(name)
    return mark


def two_steps():
    """The prompt says whether the first step is idempotent."""
    agent = Agent("two")

    @agent.handler
    async def handle(task, run):
        first = await run.step("first", gated, "first", idempotent=task.prompt == "idempotent")
        return [first, await run.step("second", record, "second")]

    return agent


async def test_takeover_comes_within_15_seconds_on_default_settings(client, workers, until):
    owner = await workers.start(two_steps, lease=None)
    task_id = await client.submit("two", "idempotent")
    await until(workers.effects)
    await workers.start(two_steps, lease=None)
    owner.kill()
    killed = time.time()
    workers.open("first")
    assert (await client.wait(task_id)).state == "completed"
    (claim,) = [each for each in await stored(client, task_id) if each.type == "task.resumed"]
    assert claim.payload["reason"] == "crash"
    assert claim.timestamp.timestamp() - killed < 15


async def test_a_frozen_and_thawed_worker_adds_nothing(client, workers, until):
    zombie = await workers.start(two_steps, note_responses)
    task_id = await client.submit("two", "idempotent")
    await until(lambda: workers.effects("first"))
    zombie.freeze()
    workers.open("first")
    successor = await workers.start(two_steps)
    await client.wait(task_id)
    before = await stored(client, task_id)
    zombie.thaw()
    zombie.terminate()
    assert await zombie.exited() == 0
    assert await stored(client, task_id) == before
    assert [each["pid"] for each in workers.effects("second")] == [successor.pid]
    assert not [each for each in workers.effects("response") if each["body"] == "+ACK"]


async def test_a_replaced_worker_does_not_ack_what_its_successor_runs(client, workers, until):
    def runs():
        return len(workers.effects("first"))

    zombie = await workers.start(two_steps)
    task_id = await client.submit("two", "idempotent")
    await until(runs)
    zombie.freeze()
    successor = await workers.start(two_steps)
    await until(lambda: runs() == 2)
    zombie.thaw()
    zombie.terminate()
    await zombie.exited()
    successor.kill()
    workers.open("first")
    await workers.start(two_steps)
    assert (await client.wait(task_id)).state == "completed"  # so its queue message was still there
    assert len(workers.effects("second")) == 1


async def test_a_replaced_worker_offers_the_result_that_it_holds(client, workers, until):
    zombie = await workers.start(two_steps)
    task_id = await client.submit("two", "once")
    (first,) = await until(workers.effects)
    zombie.freeze()
    successor = await workers.start(two_steps)
    (request,) = await requests(client, task_id)
    assert (request.kind, request.action.name) == ("outcome", "first")
    workers.open("first")
    zombie.thaw()
    assert (await client.wait(task_id, until_end=True)).result[0] == first["mark"]
    assert workers.names() == ["first", "second"] and successor.exit_code is None
    (settled,) = [each for each in await stored(client, task_id) if each.type == "outcome.settled"]
    assert settled.payload["answer"]["decided_by"].startswith("replica ")


async def failing_command():
    await gated("first")
    raise subprocess.CalledProcessError(3, ["pay"], stderr=b"declined")


def catches_its_step():
    agent = Agent("catcher")

    @agent.handler
    async def handle(task, run):
        try:
            await run.step("first", failing_command)
        except subprocess.CalledProcessError as error:
            return [error.returncode, error.stderr.decode()]

    return agent


def typed_step():
    agent = Agent("typed")

    async def first() -> bytes | str:
        await gated("first")
        return b"hi"

    @agent.handler
    async def handle(task, run):
        return repr(await run.step("first", first))

    return agent


async def end_by_an_offer(client, workers, until, build, agent, prompt):
    """The task, once its first worker was frozen in an effect, was replaced, and has finished that effect."""
    zombie = await workers.start(build)
    task_id = await client.submit(agent, prompt)
    await until(workers.effects)
    zombie.freeze()
    await workers.start(build)
    await requests(client, task_id)
    workers.open("first")
    zombie.thaw()
    return await client.wait(task_id, until_end=True)


async def test_a_replaced_worker_offers_the_exception_that_it_holds(client, workers, until):
    task = await end_by_an_offer(client, workers, until, catches_its_step, "catcher", "go")
    assert task.result == [3, "declined"]
    (settled,) = [each for each in await stored(client, task.id) if each.type == "outcome.settled"]
    assert settled.payload["answer"]["reason"].startswith("CalledProcessError: Command")
    assert workers.names() == ["first"]


async def test_an_offered_result_keeps_its_type(client, workers, until):
    assert (await end_by_an_offer(client, workers, until, typed_step, "typed", "once")).result == "b'hi'"


async def test_a_worker_that_froze_just_before_an_effect_does_not_begin_it_when_it_thaws(client, workers, until):
    workers.open("first")
    zombie = await workers.start(two_steps, freeze_as_an_effect_begins)
    task_id = await client.submit("two", "once")
    await until(lambda: workers.effects("frozen"))
    successor = await workers.start(two_steps)
    (request,) = await requests(client, task_id)
    await client.settle(request.id, retry=True)
    await client.wait(task_id, until_end=True)
    zombie.thaw()
    zombie.terminate()
    await zombie.exited()
    assert [each["pid"] for each in workers.effects("first")] == [successor.pid]


@pytest.mark.parametrize("kind", ["idempotent", "once"])
async def test_a_second_ctrl_c_fails_no_task(client, workers, until, kind):
    async def is_stopping():
        return not await client.discover()

    worker = await workers.start(two_steps)
    ids = [await client.submit("two", each) for each in (kind, "once")]
    await until(lambda: len(workers.effects()) == 2)
    worker.interrupt()
    await until(is_stopping)
    worker.interrupt()
    await worker.exited()
    workers.open("first")
    await workers.start(two_steps)
    assert (await client.wait(ids[0])).state == ("completed" if kind == "idempotent" else "input-required")


def all_idempotent():
    agent = Agent("two")

    @agent.handler
    async def handle(task, run):
        return await run.step("first", gated, "first", idempotent=True)

    return agent


async def test_an_attempt_that_was_not_idempotent_is_not_repeated_by_code_that_now_is(client, workers, until):
    worker = await workers.start(two_steps)
    task_id = await client.submit("two", "once")
    await until(workers.effects)
    worker.kill()
    workers.open("first")
    await workers.start(all_idempotent)
    assert [each.kind for each in (await client.wait(task_id)).requests] == ["outcome"]
    assert workers.names() == ["first"]


def asks_twice():
    agent = Agent("asker")

    @agent.handler
    async def handle(task, run):
        await asyncio.gather(run.ask("First?"), gate("park"))
        return await run.ask("Second?")

    return agent


async def test_a_message_that_was_taken_in_and_comes_again_does_not_resume_the_task(client, workers, until):
    async def is_answered():
        return "question.answered" in await types(client, task_id)

    await workers.start(asks_twice, lose_acks, linger=0)
    await requests(client, task_id := await client.submit("asker", "go"))
    await client.reply(task_id, "yes")
    await until(is_answered)
    workers.open("park")
    await parked(client, task_id)
    workers.open("acks")
    await drained(client)
    assert "task.resumed" not in await types(client, task_id)


def parent():
    agent = Agent("parent")

    @agent.handler
    async def handle(task, run):
        busy = asyncio.create_task(run.step("busy", gated, "busy", idempotent=True))
        child = await run.call("two", "idempotent")
        record("heard")
        return [child.result, await busy]

    return agent


@pytest.mark.parametrize("lease", [1, 600], ids=["long after its last append", "soon after it"])
async def test_a_thawed_worker_does_not_swallow_a_childs_wake_up(client, workers, until, lease):
    zombie = await workers.start(parent, lease=lease)  # the successor's short lease then replaces the queue's
    await workers.start(two_steps)
    task_id = await client.submit("parent", "go")
    await until(lambda: {"first", "busy"} <= set(workers.names()))
    zombie.freeze()
    successor = await workers.start(parent)
    await until(lambda: len(workers.effects("busy")) == 2)
    zombie.thaw()  # it has nothing to write, so it does not learn that it was replaced
    workers.open("first")
    await until(lambda: successor.pid in [each["pid"] for each in workers.effects("heard")])
    workers.open("busy")
    assert (await client.wait(task_id)).state == "completed"


async def test_a_task_shown_as_canceled_stays_so_when_its_worker_thaws(client, workers, until):
    async def nobody_is_up():
        return not await client.discover()

    zombie = await workers.start(slow_tools)
    task_id = await client.submit("slow", Task.create_tool_call("wait"))
    await until(workers.effects)
    zombie.freeze()
    await until(nobody_is_up)
    assert (await client.cancel_task(task_id)).state == "canceled"
    workers.open("tool")
    zombie.thaw()
    await drained(client)
    assert (await client.get_task(task_id)).state == "canceled"


@pytest.mark.parametrize("comes_back", [True, False])
async def test_a_canceled_tasks_events_wait_for_a_worker_that_is_only_out_of_sight(
    client, workers, until, monkeypatch, comes_back
):
    async def nobody_is_up():
        return not await client.discover()

    async def read():
        return [event async for event in client.events(task_id)]

    worker = await workers.start(slow_tools)
    task_id = await client.submit("slow", Task.create_tool_call("wait"))
    await until(workers.effects)
    worker.freeze()
    await until(nobody_is_up)
    await client.cancel_task(task_id)
    reading = asyncio.create_task(read())
    assert not (await asyncio.wait([reading], timeout=1))[0]
    if comes_back:
        worker.thaw()
    else:
        monkeypatch.setattr("protolink_bus.mesh.registry.OUT_OF_SIGHT", 0)
    assert (await reading)[-1].final == comes_back


def slow_tools():
    agent = Agent("slow")

    @agent.tool
    async def wait() -> str:
        return await gated("tool")

    @agent.tool
    def block() -> str:
        mark = record("tool")
        blocking_gate("tool")
        return mark

    return agent


@pytest.mark.parametrize("tool", ["wait", "block"])
async def test_a_slow_tool_keeps_its_lease(client, workers, until, tool):
    for _ in range(2):
        await workers.start(slow_tools)
    task_id = await client.submit("slow", Task.create_tool_call(tool))
    (effect,) = await until(workers.effects)
    await asyncio.sleep(3 * workers.settings["lease"])
    workers.open("tool")
    assert (await client.wait(task_id)).result == effect["mark"]
    assert "task.resumed" not in await types(client, task_id)


async def test_a_redelivery_does_not_replace_a_live_owner(client, workers, until):
    """A consumer that is made anew delivers everything again, as one may after an election."""
    await workers.start(two_steps, note_responses, lease=30)
    task_id = await client.submit("two", "once")
    await until(lambda: workers.effects("first"))
    await client.mesh.queues.remove("two")
    await workers.start(two_steps, lease=0.2)

    async def delivered():
        return (await client.mesh.queues.backlog("two")).delivered

    await until(delivered)
    await asyncio.sleep(1)  # it comes again and again, to both
    workers.open("first")
    assert (await client.wait(task_id)).state == "completed"
    assert "task.resumed" not in await types(client, task_id)


async def test_a_write_whose_reply_is_lost_is_stored_once(client, workers):
    workers.open("first")
    await workers.start(two_steps, lose_replies, lease=30)
    task = await client.send_task("two", "once")
    assert task.result == [workers.effects(name)[0]["mark"] for name in ("first", "second")]
    assert len(workers.effects("lost reply")) >= 3
    assert_whole(await stored(client, task.id))
    assert "task.resumed" not in await types(client, task.id)


async def test_sigterm_finishes_the_effect_and_hands_over_at_once(client, workers, until):
    async def one_is_up():
        return len((await client.get_agent_card("two")).replicas) == 1

    leaving = await workers.start(two_steps, lease=600)
    task_id = await client.submit("two", "once")
    await until(workers.effects)
    successor = await workers.start(two_steps, lease=600)
    leaving.terminate()
    await until(one_is_up)
    workers.open("first")
    assert await leaving.exited() == 0
    assert (await client.wait(task_id, timeout=60)).state == "completed"  # long before the lease is out
    assert [(each["name"], each["pid"]) for each in workers.effects()] == [
        ("first", leaving.pid),
        ("second", successor.pid),
    ]


async def test_sigterm_does_not_wait_for_work_that_can_be_done_again(client, workers, until):
    leaving = await workers.start(two_steps, lease=600, drain_timeout=600)
    task_id = await client.submit("two", "idempotent")
    await until(workers.effects)
    leaving.terminate()
    assert await leaving.exited() == 0
    await parked(client, task_id)
    workers.open("first")
    await workers.start(two_steps, lease=600)
    assert (await client.wait(task_id, timeout=60)).state == "completed"


async def test_an_effect_that_outlasts_the_drain_has_an_unknown_outcome(client, workers, until):
    leaving = await workers.start(two_steps, drain_timeout=0.1)
    task_id = await client.submit("two", "once")
    await until(workers.effects)
    leaving.terminate()
    await leaving.exited()
    await workers.start(two_steps)
    assert [each.kind for each in (await client.wait(task_id)).requests] == ["outcome"]
    assert workers.names() == ["first"]


def poisoned():
    agent = Agent("kitchen")

    @agent.tool(idempotent=True)
    async def cook(dish: str) -> str:
        record(dish)
        await gate("stove")
        if dish == "poison":
            die()
        await asyncio.sleep(0.2)  # so that a neighbour beside the poison never finishes
        return dish

    return agent


async def test_a_poison_task_fails_and_its_neighbours_survive(client, workers, until):
    async def restart(worker):
        while True:
            await worker.exited()
            worker = await workers.start(poisoned, lease=0.5)

    restarter = asyncio.create_task(restart(await workers.start(poisoned, lease=0.5)))
    dishes = ["soup", "rice", "poison", "fish", "cake"]
    ids = [await client.submit("kitchen", Task.create_tool_call("cook", {"dish": dish})) for dish in dishes]
    await until(lambda: len(workers.effects()) == len(dishes))
    workers.open("stove")
    tasks = [await client.wait(each) for each in ids]
    restarter.cancel()
    assert [task.result for task in tasks] == ["soup", "rice", None, "fish", "cake"]
    assert tasks[2].state == "failed" and "died 5 times" in tasks[2].error
    assert len(workers.effects("poison")) <= 5
