"""Each branch gets its own results again, in the order in which it first got them."""

import asyncio
import itertools
import random
import time
from contextlib import closing, suppress

import anyio
import httpx
import pytest

from protolink_bus import Agent, Run, Task, Worker
from tests.crash.checks import parked, requests, types


async def with_gather(branches):
    return await asyncio.gather(*branches)


async def with_as_completed(branches):
    return [await each for each in asyncio.as_completed(branches)]


async def with_wait(branches):
    pending, results = [asyncio.create_task(each) for each in branches], []
    while pending:
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        results += [done.pop().result(), *(each.result() for each in done)]
    return results


async def with_a_task_group(branches):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in branches]
    return [each.result() for each in tasks]


async def with_jitter(branches):
    async def late(branch):
        await asyncio.sleep(random.random() / 20)
        return await branch

    return await with_as_completed([late(each) for each in branches])


async def with_threads(branches):
    async def late(branch):
        await asyncio.to_thread(sum, range(random.randrange(200_000)))
        return await branch

    return await with_as_completed([late(each) for each in branches])


async def with_an_executor(branches):
    def place(n):
        time.sleep(random.random() / 10)
        return n

    places = [asyncio.get_running_loop().run_in_executor(None, place, n) for n in range(len(branches))]
    return [await branches[await each] for each in asyncio.as_completed(places)]


async def with_deep_nesting(branches):
    async def nested(branch, depth):
        return await (asyncio.create_task(nested(branch, depth - 1)) if depth else branch)

    return await with_as_completed([nested(each, 40 - 5 * n) for n, each in enumerate(branches)])


async def with_anyio(branches):
    async def collect(branch):
        results.append(await branch)

    results = []
    async with anyio.create_task_group() as group:
        for each in branches:
            group.start_soon(collect, each)
    return results


@pytest.mark.parametrize("where", ["handler", "tool"])
@pytest.mark.parametrize(
    "combine",
    [
        with_gather,
        with_as_completed,
        with_wait,
        with_a_task_group,
        with_jitter,
        with_threads,
        with_an_executor,
        with_deep_nesting,
        with_anyio,
    ],
)
async def test_branches_get_their_own_results_in_their_old_order(deploy, asks, answer, combine, where):
    agent, tickets, charged, seen = Agent("shop"), itertools.count(), [], []

    async def ticket():
        await asyncio.sleep(random.choice([0, 0, 0.01]))
        return next(tickets)

    @agent.tool(idempotent=True)
    async def checkout(run: Run) -> str:
        async def buy(item):
            bought = [item, await run.step("ticket", ticket), str(run.uuid())]
            await run.step("charge", charged.append, bought)
            return bought

        seen.append(await combine([buy(item) for item in range(8)]))
        return await run.ask("Gift wrap?")

    @agent.handler
    async def handle(task, run):
        return await checkout(run)

    await deploy(agent)
    task_id = await asks("shop", "go" if where == "handler" else Task.create_tool_call("checkout"))
    assert (await answer(task_id)).result == "yes"
    assert len(seen) > 1 and all(each == seen[0] for each in seen)
    assert sorted(charged) == sorted(seen[0])


async def test_branches_that_do_io_in_another_order_keep_their_results(deploy, asks, answer):
    agent, seats, seen = Agent("train"), itertools.count(), []

    @agent.handler
    async def handle(task, run):
        async def book(place):
            # A plain timer of the loop has no record, as I/O has none.
            arrived, delay = asyncio.Event(), 0.02 * (4 - place if seen else place)
            asyncio.get_running_loop().call_later(delay, arrived.set)
            await arrived.wait()
            return await run.step("seat", lambda: next(seats))

        seen.append(await asyncio.gather(*map(book, range(4))))
        return await run.ask("Well?")

    await deploy(agent)
    await answer(await asks("train"))
    assert seen[0] == seen[-1] and len(seen) > 1 and next(seats) == 4


async def test_branches_that_share_an_http_pool_and_then_a_semaphore_resume(deploy, asks, answer):
    agent, paid = Agent("shop"), []

    async def respond(reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError), closing(writer):
            while await reader.readuntil(b"\r\n\r\n"):
                await asyncio.sleep(random.random() / 10)
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")

    @agent.handler
    async def handle(task, run):
        async def buy(item):
            await http.get(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/")
            async with room:
                await run.step("pay", paid.append, item)

        room = asyncio.Semaphore(2)
        await asyncio.gather(*map(buy, range(8)))
        return await run.ask("Well?")

    async with (
        await asyncio.start_server(respond, "127.0.0.1", 0) as server,
        httpx.AsyncClient(trust_env=False) as http,
    ):
        await deploy(agent)
        assert (await answer(await asks("shop"))).result == "yes"
    assert sorted(paid) == list(range(8))


async def test_code_that_polls_gets_its_result_after_as_many_turns(deploy, asks, answer):
    agent, counts = Agent("poller"), []

    @agent.handler
    async def handle(task, run):
        step, turns = asyncio.create_task(run.step("work", asyncio.sleep, 0.01)), 0
        while not step.done():
            await asyncio.sleep(0)
            turns += 1
        counts.append(turns)
        return await run.ask("Well?")

    await deploy(agent)
    await answer(await asks("poller"))
    assert len(counts) > 1 and len(set(counts)) == 1


async def test_as_completed_refuses_a_set_of_coroutines(client, deploy):
    agent, effects = Agent("shop"), []

    @agent.handler
    async def handle(task, run):
        for each in asyncio.as_completed({run.step("charge", effects.append, n) for n in range(3)}):
            await each

    await deploy(agent)
    assert "give asyncio.as_completed a list" in (await client.send_task("shop", "go")).error
    assert effects == []


async def test_replays_that_share_a_semaphore_all_finish(client, deploy):
    agent, room, effects = Agent("shop"), asyncio.Semaphore(2), []

    @agent.handler
    async def handle(task, run):
        async def buy(item):
            async with room:
                await run.step("quote", lambda: asyncio.sleep(random.random() / 50))
                await run.step("charge", effects.append, [task.id, item])

        await asyncio.gather(*map(buy, range(3)))
        return await run.ask("Well?")

    await deploy(agent)
    ids = [await client.submit("shop", "go") for _ in range(4)]
    await requests(client, count=4)
    for each in ids:
        await parked(client, each)
    await asyncio.gather(*(client.reply(each, "yes") for each in ids))
    assert [(await client.wait(each, timeout=90)).result for each in ids] == ["yes"] * 4
    assert sorted(effects) == sorted([each, item] for each in ids for item in range(3))


async def test_a_parked_task_is_woken_for_a_lock_that_another_has_released(client, deploy, asks, until):
    agent, lock, effects = Agent("shop"), asyncio.Lock(), []

    @agent.handler
    async def handle(task, run):
        async def charge():
            async with lock:
                await run.step("charge", effects.append, "charged")

        await asyncio.gather(run.ask("Well?"), charge())

    await deploy(agent)
    async with lock:
        task_id = await asks("shop")
    await until(lambda: effects)
    assert "task.resumed" in await types(client, task_id)


async def test_a_worker_leaves_the_loop_and_its_task_factory_as_they_were(settings, client):
    loop, made, agent = asyncio.get_running_loop(), [], Agent("shop")

    def factory(loop, coroutine, **options):
        made.append(coroutine.__name__)
        return asyncio.Task(coroutine, loop=loop, **options)

    async def outside(): ...

    @agent.handler
    async def handle(task, run):
        return await with_gather([run.step("one", int), run.step("two", int)])

    before = loop.call_soon, loop.call_later, loop.create_task
    loop.set_task_factory(factory)
    async with Worker(agent, **settings):
        assert await client.ask("shop", "go") == [0, 0]
        await asyncio.create_task(outside())
    assert "outside" in made and loop.get_task_factory() is factory
    assert (loop.call_soon, loop.call_later, loop.create_task) == before and "set" not in vars(asyncio.tasks)
