"""Delegation in circles, turns in a conversation, wake-ups between replicas, and what retention leaves alone."""

import asyncio
import random

import pytest

from protolink_bus import Agent, Budget, Task
from protolink_bus.errors import NotFoundError
from tests.crash.checks import assert_whole, drained, parked, requests, stored, types
from tests.processes import gate, record

LINGER = pytest.mark.parametrize("linger", [0, 60], ids=["parked", "in memory"])


def bouncer(name, other):
    agent = Agent(name, max_concurrency=1)

    @agent.handler
    async def handle(task, run):
        left = int(task.prompt)
        return name + ((await run.call(other, str(left - 1))).result if left else "")

    return agent


def a():
    return bouncer("A", "B")


def b():
    return bouncer("B", "A")


@LINGER
@pytest.mark.parametrize("session", [None, "s"], ids=["alone", "in one conversation"])
async def test_a_calls_b_calls_a_with_one_slot_each(client, workers, linger, session):
    await asyncio.gather(workers.start(a, linger=linger), workers.start(b, linger=linger))
    answers = await asyncio.gather(*(client.ask("A", Task.create_infer("2", session_id=session)) for _ in range(3)))
    assert answers == ["ABA"] * 3


def chat():
    agent = Agent("chat")

    async def speak(text):
        record(text, edge="in")
        await (gate("slow") if text == "slow" else asyncio.sleep(random.random() * 0.01))
        record(text, edge="out")

    @agent.handler
    async def handle(task, run):
        if task.prompt == "stuck":
            await run.ask("Well?")
        await run.step("speak", speak, task.prompt, idempotent=True)
        if task.prompt == "bad":
            raise ValueError("bad")

    return agent


async def say(client, text, session="s"):
    return await client.submit("chat", Task.create_infer(text, session_id=session))


@LINGER
async def test_turns_run_one_at_a_time_in_order_while_other_conversations_go_on(client, workers, linger):
    await asyncio.gather(*(workers.start(chat, linger=linger, max_concurrency=2, lease=30) for _ in range(3)))
    texts = ["slow", *"abcd", "bad", *"efgh"]
    ids = [await say(client, text) for text in texts]
    await client.wait(await say(client, "elsewhere", "t"))
    await client.wait(await say(client, "elsewhere", None))
    workers.open("slow")
    await client.wait(ids[-1])
    assert [name for name in workers.names() if name != "elsewhere"] == [text for text in texts for _ in "io"]


@LINGER
async def test_a_turn_queued_behind_a_cancelled_one_runs(client, workers, linger):
    await asyncio.gather(*(workers.start(chat, linger=linger) for _ in range(2)))
    stuck, skipped, last = [await say(client, text) for text in ("stuck", "skipped", "last")]
    await requests(client, stuck)
    await client.cancel_task(skipped)
    assert workers.effects() == []
    await client.cancel_task(stuck)
    assert (await client.wait(last)).state == "completed"
    assert set(workers.names()) == {"last"}


async def test_the_next_turn_waits_for_one_whose_worker_died(client, workers, until):
    worker = await workers.start(chat)
    await say(client, "slow")
    await until(workers.effects)
    await workers.start(chat)
    worker.kill()
    last = await say(client, "last")
    await until(lambda: len(workers.effects()) > 1)
    workers.open("slow")
    await client.wait(last)
    assert workers.names() == ["slow"] * 3 + ["last"] * 2


def fan():
    agent = Agent("fan")

    @agent.handler
    async def handle(task, run):
        children = (run.call("chat", f"{task.id} {n}") for n in range(10))
        return len(await asyncio.gather(*children))

    return agent


def busy():
    agent = Agent("busy")

    async def work():
        record("work")
        await gate("work")

    @agent.handler
    async def handle(task, run):
        *answers, _ = await asyncio.gather(*(run.ask(f"{n}?") for n in range(6)), run.step("work", work))
        return answers

    return agent


async def test_a_wake_up_that_reaches_another_replica_does_not_take_the_task_over(client, workers):
    await workers.start(busy, max_concurrency=1, lease=60)  # it is full, so every answer goes to the other
    task_id = await client.submit("busy", "go")
    questions = await requests(client, task_id, 6)
    await workers.start(busy, lease=60)
    await asyncio.gather(*(client.reply(each.id, each.prompt) for each in questions))
    while (await types(client, task_id)).count("question.answered") < 6:
        await asyncio.sleep(0.02)
    workers.open("work")
    assert (await client.wait(task_id)).result == [f"{n}?" for n in range(6)]
    assert "task.resumed" not in await types(client, task_id)


async def test_no_wake_up_is_lost_when_children_end_as_their_parent_parks(client, workers):
    await asyncio.gather(*(workers.start(each, linger=0, lease=600) for each in (fan, fan, fan, chat, chat)))
    tasks = await asyncio.gather(*(client.send_task("fan", "go") for _ in range(20)))
    assert [task.result for task in tasks] == [10] * 20
    assert len([each for each in workers.effects() if each.get("edge") == "in"]) == 200
    await drained(client)  # with such a lease, nothing was left to a redelivery
    for task in tasks:
        assert_whole(await stored(client, task.id))


def patient():
    agent = Agent("patient")

    @agent.handler
    async def handle(task, run):
        await run.call("chat", "child " + "x" * 1_100_000)
        return await run.ask("Well?")

    return [agent, quiet()]


def quiet():
    agent = Agent("chat")
    agent.handler(lambda task, run: record("child"))
    return agent


async def test_retention_spares_a_waiting_parents_child_and_expires_a_tree_whole(client, workers, until):
    async def expired(task_id):
        try:
            await client.get_task(task_id)
        except NotFoundError:
            return True

    async def nothing_is_left():
        subjects = client.mesh.subjects
        streams = subjects.tasks_stream, subjects.journal_stream, subjects.records_stream, subjects.objects_stream
        return not any([await client.mesh.bus.subjects(stream, ">") for stream in streams])

    await workers.start(patient, retention=0.4, linger=0, lease=10)
    waiting = await client.send_task("patient", Task.create_infer("go", id="kept", budget=Budget(max_steps=5)))
    await parked(client, waiting.id)
    later = await client.submit("chat", "later")
    await until(lambda: expired(later))
    assert [each.state for each in await client.get_tree(waiting.id)] == ["input-required", "completed"]
    await client.reply(waiting.id, "yes")
    await until(nothing_is_left)
    assert len(workers.effects("child")) == 2
