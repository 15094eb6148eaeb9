"""Work that has begun does not wait behind work that has not, and the queue's depth counts only tasks."""

import asyncio

import pytest

from protolink_bus import Agent
from tests.crash.checks import parked, queued, requests


class Office:
    """Each `bulk` task holds its slot until the test lets one go."""

    def __init__(self):
        self.agent, self.child, self.order, self.permits = Agent("a"), Agent("child"), [], asyncio.Semaphore(0)

        @self.child.handler
        async def ask(task, run):
            await run.ask("Done?")

        @self.agent.handler
        async def handle(task, run):
            if task.prompt == "bulk":
                self.order.append("bulk")
                return await run.step("work", self.permits.acquire, idempotent=True)
            waits = {"answer": run.ask, "child": lambda _: run.call("child", "go"), "timer": lambda _: run.sleep(1)}
            try:
                await waits.get(task.prompt, run.ask)("Well?")
            except asyncio.CancelledError:
                await run.step("undo", self.order.append, task.prompt)
                raise
            await run.step("go on", self.order.append, task.prompt)
            return None


@pytest.mark.parametrize("signal", ["answer", "child", "timer", "cancel"])
async def test_a_signal_gets_the_next_free_slot(serve, client, until, signal):
    office = Office()
    worker = await serve(office.agent, office.child, max_concurrency=1, linger=0)
    task_id = await client.submit("a", signal)
    await asyncio.gather(*(client.submit("a", "bulk") for _ in range(50)))
    await until(lambda: office.order)
    await parked(client, task_id)
    if signal == "cancel":
        canceling = asyncio.create_task(client.cancel_task(task_id))
    elif signal != "timer":
        await client.reply((await requests(client, task_id))[0].id, "yes")
    await until(lambda: worker._dispatchers[0].environment.slots._begun)
    before = len(office.order)
    assert await client.queue_depth("a") == 49
    office.permits.release()
    await until(lambda: len(office.order) > before)
    assert office.order[before] == signal
    if signal == "cancel":
        await canceling


async def test_a_full_replica_leaves_signals_to_one_with_room(serve, client, until):
    office = Office()
    await serve(office.agent, max_concurrency=1, linger=0)
    waiting = [await client.send_task("a", "answer") for _ in range(6)]
    await client.submit("a", "bulk")
    await until(lambda: office.order)
    for task in waiting:
        await client.reply(task.id, "yes")
    await serve(office.agent)
    assert {(await client.wait(task.id, timeout=60)).state for task in waiting} == {"completed"}


async def test_the_depth_counts_tasks_and_no_signals(serve, client, until):
    office = Office()
    worker = await serve(office.agent, max_concurrency=3, linger=0, drain_timeout=0)
    asking = await client.send_task("a", "answer")
    for _ in range(7):
        await client.submit("a", "bulk")
    await until(lambda: len(office.order) == 3)
    assert await client.queue_depth("a") == 4
    await worker.stop()
    await client.reply(asking.id, "yes")
    assert (len(await queued(client)), await client.queue_depth("a")) == (8, 7)
    await client.remove_agent("a")
    assert await client.queue_depth("a") == 7
