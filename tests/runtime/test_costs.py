"""What one child, turn or look costs does not grow with their number. Costs are counted in messages that are read."""

import asyncio
from random import Random

import pytest

from protolink_bus import Agent, Task
from protolink_bus.bus.memory import MemoryBus
from tests.crash.checks import parked, requests


@pytest.fixture
def reads(monkeypatch):
    """Counts each read of the bus in memory, and each message or subject that one gives."""
    counted = []
    for name in "get", "last", "read", "subjects":
        original = getattr(MemoryBus, name)

        async def counting(bus, *args, original=original, **kwargs):
            found = await original(bus, *args, **kwargs)
            counted.append(1 + (len(found) if isinstance(found, list | dict) else 0))
            return found

        monkeypatch.setattr(MemoryBus, name, counting)
    return counted


on_memory = pytest.mark.parametrize("settings", ["memory"], indirect=True)


@on_memory
async def test_a_childs_ending_does_not_have_all_children_looked_at(serve, client, reads):
    parent, child, costs = Agent("parent"), Agent("child"), []
    child.handler(lambda task, run: run.ask("Done?"))

    @parent.handler
    async def lead(task, run):
        calls = [asyncio.create_task(run.call("child", str(n))) for n in range(int(task.prompt))]
        await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        run.progress("One has ended.")
        await asyncio.gather(*calls)

    await serve(parent, child, linger=0)
    for count in 20, 200:
        task_id = await client.submit("parent", str(count))
        asked = await requests(client, task_id, count)
        await parked(client, task_id)
        events = client.live_events(type="task.progress")
        progress = asyncio.ensure_future(anext(events))
        await asyncio.sleep(0)
        reads.clear()
        await client.reply(asked[0].id, "yes")
        await progress
        costs.append(len(reads))
        await events.aclose()
        for request in asked[1:]:
            await client.reply(request.id, "yes")
        assert (await client.wait(task_id)).state == "completed"
    assert costs[1] < 2 * costs[0]


@on_memory
async def test_a_turn_costs_the_same_in_a_long_line(serve, client, reads):
    agent, order, costs = Agent("a"), [], []

    @agent.handler
    async def handle(task, run):
        order.append(await run.ask("Begin?") if task.prompt == "0" else task.prompt)

    await serve(agent, linger=0)
    for count in 30, 300:
        reads.clear()
        order.clear()
        ids = [await client.submit("a", Task.create_infer(str(n), session_id=str(count))) for n in range(count)]
        await requests(client, ids[0])
        await parked(client, ids[-1])
        await client.reply(ids[0], "0")
        await client.wait(ids[-1])
        assert order == [str(n) for n in range(count)]
        costs.append(sum(reads) / count)
    assert costs[1] < 1.5 * costs[0]


@on_memory
async def test_a_look_at_a_task_costs_the_same_after_many_steps(serve, client, reads):
    agent, costs = Agent("a"), []

    @agent.handler
    async def handle(task, run):
        for number in range(int(task.prompt)):
            await run.step("count", asyncio.sleep, 0, number)
            if number in (1, 90):
                run.artifact(number)
        return await run.ask("Enough?")

    await serve(agent, linger=60)
    for count in 100, 1000:
        task = await client.send_task("a", str(count))
        reads.clear()
        task = await client.get_task(task.id)
        await client.reply(task.requests[0].id, "yes")
        costs.append(sum(reads))
        assert (task.usage.steps, len(task.artifacts)) == (count, 2)
    assert costs[1] < 1.5 * costs[0]


@pytest.mark.parametrize("seed", range(6))
async def test_an_excerpt_gives_the_same_task_as_the_whole_journal(serve, client, seed):
    agent, journals, compared = Agent("a"), client.mesh.journals, []

    async def compare(task_id):
        while True:
            whole, part, round = [
                await read(task_id, "a") for read in (journals.load, journals.status, journals.current_round)
            ]
            if whole.seq == part.seq == round.seq:
                break
        for each in part, round:
            assert (each.task(), each.requests, each.holder) == (whole.task(), whole.requests, whole.holder)
        assert round.summary().artifacts == whole.summary().artifacts
        assert round.events == whole.events[max(whole.round_began - 1, 0) :]
        compared.append(len(part.events) < len(whole.events))

    @agent.handler
    async def handle(task, run):
        random, questions = Random(f"{seed} {task.prompt}"), []
        for number in range(random.randrange(40, 90)):
            await run.step("count", asyncio.sleep, 0, number)
            if (roll := random.random()) < 0.1:
                run.artifact(number)
            elif roll < 0.15:
                questions.append(asyncio.create_task(run.ask(f"{number}?")))
            elif roll < 0.25 and questions:
                questions.pop(random.randrange(len(questions))).cancel()
            elif roll < 0.4:
                await run.step("compare", compare, run.task_id)
        for each in questions:
            each.cancel()
        if len(task.prompt) < seed % 3 + 1:
            await run.continue_as_new(task.prompt + "x")
        return "done"

    await serve(agent)
    task = await client.wait(await client.submit("a", "x"), until_end=True)
    assert task.result == "done", task.error
    await compare(task.id)
    assert any(compared)
