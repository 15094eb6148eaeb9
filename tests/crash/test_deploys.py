"""Roll-outs, stalls and bad luck cost no work that need not be lost."""

import asyncio
import ctypes
import time

import pytest

from protolink_bus import Agent, MockLLM, Task, Tool
from tests.crash.checks import types
from tests.processes import gate, is_open, record


def thinker():
    async def think(messages):
        record("call")
        await gate("answer")
        return "Done."

    return Agent("thinker", llm=MockLLM([think]), delegates=[])


async def test_a_stopping_worker_gives_a_model_call_the_whole_drain(client, workers, until):
    leaving = await workers.start(thinker, no_grace)
    task_id = await client.submit("thinker", "Think.")
    await until(workers.effects)
    await workers.start(thinker)
    leaving.terminate()

    async def has_left():
        return len((await client.get_agent_card("thinker")).replicas) == 1

    await until(has_left)
    await client.send_task("thinker", Task.create_tool_call("none"))  # a round trip, in which it has looked at its work
    workers.open("answer")
    assert (await client.wait(task_id)).result == "Done."
    assert [each["pid"] for each in workers.effects()] == [leaving.pid]


def no_grace():
    from protolink_bus.worker import worker

    worker.REPEATABLE_GRACE = 0


@pytest.mark.parametrize("has_handler", [False, True])
async def test_an_old_replica_leaves_a_new_tool_to_one_that_has_it(serve, client, has_handler):
    def version(*tools):
        agent = Agent("a")
        for name in tools:
            agent.tool(lambda: "done", name=name)
        if has_handler:
            agent.handler(lambda task, run: "the handler", idempotent=True)
        return agent

    await serve(version("old"))
    newer = await serve(version("old", "added"))
    calls = (client.ask("a", Task.create_tool_call("added", session_id=f"{n % 20}")) for n in range(40))
    assert set(await asyncio.gather(*calls)) == {"done"}
    assert (await client.send_task("a", Task.create_tool_call("none"))).state == (
        "completed" if has_handler else "failed"
    )
    await newer.stop()
    kept, canceled = [await client.submit("a", Task.create_tool_call("added")) for _ in range(2)]
    assert (await client.cancel_task(canceled)).state == "canceled"
    await serve(version("old", "added"))
    assert (await client.wait(kept)).result == "done"


async def test_an_old_replica_that_restarts_in_a_deploy_fails_no_call_and_leaves_no_card(serve, client, until):
    def version(number, *tools):
        return Agent("a", version=number, tools=[Tool(lambda: "done", name=name) for name in tools])

    async def is_second():
        return (await client.get_agent_card("a")).version == "2"

    await serve(version("2", "old", "added"), lease=0.5)
    restarted = await serve(version("1", "old"))
    assert set(await asyncio.gather(*(client.ask("a", Task.create_tool_call("added")) for _ in range(20)))) == {"done"}
    assert (await client.send_task("a", Task.create_tool_call("none"), timeout=30)).state == "failed"
    await restarted.stop()
    await until(is_second)


def cruncher():
    agent = Agent("a")

    @agent.tool(idempotent=True)
    async def crunch() -> str:
        is_first = not is_open("second")
        mark = record("began")
        await gate("first" if is_first else "never")
        return mark

    @agent.tool(idempotent=True)
    def hold_the_gil() -> int:
        record("began")
        ctypes.PyDLL(None).sleep(4)
        return 42

    @agent.handler
    async def stall(task, run):
        record("began")
        time.sleep(3.5)
        return await run.step("end", str, "done")

    return agent


async def test_a_replaced_workers_result_ends_an_idempotent_step(client, workers, until):
    first = await workers.start(cruncher)
    task_id = await client.submit("a", Task.create_tool_call("crunch"))
    await until(workers.effects)
    first.freeze()
    workers.open("second")
    await workers.start(cruncher)
    await until(lambda: len(workers.effects()) == 2)
    workers.open("first")
    first.thaw()
    assert (await client.wait(task_id, timeout=30)).result == workers.effects()[0]["mark"]


@pytest.mark.parametrize(("task", "result"), [(Task.create_tool_call("hold_the_gil"), 42), ("stall", "done")])
async def test_a_worker_that_stalls_is_not_counted_as_dead(client, workers, task, result):
    pair = [await workers.start(cruncher, max_crashes=2) for _ in range(2)]
    ended = await client.send_task("a", task, timeout=90)
    assert (ended.result, [each.exit_code for each in pair]) == (result, [None, None])
    assert "task.resumed" in await types(client, ended.id)


def waiter():
    agent = Agent("a")

    @agent.tool(idempotent=True)
    async def wait() -> None:
        record("began")
        await gate("end")

    return agent


async def test_innocent_tasks_run_together_after_three_kills(client, workers, until):
    worker = await workers.start(waiter)
    ids = await asyncio.gather(*(client.submit("a", Task.create_tool_call("wait")) for _ in range(100)))
    for kills in 1, 2, 3:
        await until(lambda: len(workers.effects()) == 100 * kills)  # noqa: B023
        worker.kill()
        worker = await workers.start(waiter)
    await until(lambda: len(workers.effects()) >= 325)
    workers.open("end")
    assert {(await client.wait(id)).state for id in ids} == {"completed"}


async def test_the_depth_counts_what_a_dead_worker_had_taken(client, workers, until):
    async def depth_is(count):
        return await client.queue_depth("a") == count

    dying = await workers.start(waiter)
    for _ in range(7):
        await client.submit("a", Task.create_tool_call("wait"))
    await until(lambda: len(workers.effects()) == 7)
    assert await depth_is(0)
    dying.kill()
    await until(lambda: depth_is(7))
    await workers.start(waiter, max_concurrency=2)
    await until(lambda: len(workers.effects()) == 9)
    assert await until(lambda: depth_is(5))
