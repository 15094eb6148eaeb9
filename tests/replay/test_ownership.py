"""A task owns the asyncio tasks that its code starts, and every way out of that code ends it."""

import asyncio
import sys

import pytest

from protolink_bus import Agent, Message, Part, Run, Task, Worker
from protolink_bus.errors import ProtolinkError, WorkerError
from tests.crash.checks import assert_whole, drained, stored


def running(name):
    return [each for each in asyncio.all_tasks() if each.get_coro().__name__ == name]


async def test_a_step_that_was_started_before_the_handler_returned_is_seen_through(client, deploy):
    agent, effects = Agent("shop"), []

    async def audit():
        await asyncio.sleep(0.05)
        effects.append("logged")

    @agent.handler
    async def handle(task, run):
        task.metadata["audit"] = bool(asyncio.create_task(run.step("audit", audit)))
        return "ok"

    await deploy(agent)
    task = await client.send_task("shop", "go")
    assert (task.result, task.may_have_happened, effects) == ("ok", [], ["logged"])


async def test_no_helper_outlives_a_park_or_the_end(deploy, asks, answer):
    agent, started = Agent("shop"), []

    async def helper():
        await asyncio.sleep(3600)

    @agent.handler
    async def handle(task, run):
        started.append(asyncio.create_task(helper()))
        return await run.ask("Well?")

    await deploy(agent)
    task_id = await asks("shop")
    assert started and running("helper") == []
    assert (await answer(task_id)).result == "yes"
    assert len(started) == 2 and running("helper") == []


@pytest.mark.parametrize("ending", ["failed", "completed"])
async def test_a_branch_that_is_left_behind_cleans_up(client, deploy, ending):
    agent, effects = Agent("hotel"), []

    @agent.handler
    async def handle(task, run):
        async def book():
            await run.step("hold", effects.append, "hold")
            try:
                await run.ask("Well?")
            finally:
                await run.sleep(0.1)
                await run.step("release", effects.append, "release")

        booking = asyncio.create_task(book())
        await run.sleep(0.1)
        return booking.done() if ending == "completed" else throw(ValueError("declined"))

    await deploy(agent)
    task = await client.wait(await client.submit("hotel", "go"), until_end=True)
    assert (task.state, effects, await client.inbox()) == (ending, ["hold", "release"], [])


async def test_the_reader_of_a_pool_that_a_tool_has_opened_lives_on(client, deploy):
    agent, requests, readers = Agent("shop"), asyncio.Queue(), []

    async def reader():
        while True:
            reply = await requests.get()
            await asyncio.sleep(0.001)
            reply.set_result("row")

    @agent.tool
    async def query() -> str:
        if not readers:
            readers.append(asyncio.create_task(reader()))
        requests.put_nowait(reply := asyncio.get_running_loop().create_future())
        return await reply

    await deploy(agent)
    assert [await client.ask("shop", Task.create_tool_call("query")) for _ in range(3)] == ["row"] * 3
    assert readers[0].cancel()


async def test_a_park_runs_no_step_of_a_finally_block(deploy, asks, answer):
    agent, effects = Agent("hotel"), []

    @agent.tool(idempotent=True)
    async def hold(run: Run) -> str:
        try:
            return await run.ask("Well?")
        finally:
            await run.step("release", effects.append, "by the tool")

    @agent.handler
    async def handle(task, run):
        try:
            return await run.tool("hold")
        finally:
            await run.step("release", effects.append, "by the handler")

    await deploy(agent)
    task_id = await asks("hotel")
    assert effects == []
    await answer(task_id)
    assert effects == ["by the tool", "by the handler"]


class AnswersAnything(Exception):
    def __getattr__(self, name):
        return {"status": 500}[name]


class HasNoText(Exception):
    def __str__(self):
        raise ValueError


class Numbered(ProtolinkError):
    code = 404


def throw(error):
    raise error


async def timed_out_the_old_way(task, run):
    asyncio.get_running_loop().call_later(0.05, asyncio.current_task().cancel)
    await run.step("slow", asyncio.sleep, 3600, idempotent=True)


async def awaits_what_it_cancelled(task, run):
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(run.step("try", lambda: throw(ValueError())))
    except* Exception:
        pass
    (helper := asyncio.create_task(asyncio.sleep(3600))).cancel()
    await helper


async def cancels_itself_and_returns(task, run):
    asyncio.current_task().cancel()


def adds(message):
    async def handle(task, run):
        task.messages.append(message)
        return task

    return handle


def raises(error):
    async def handle(task, run):
        raise error

    return handle


def returns(value):
    async def handle(task, run):
        return value

    return handle


(circular := []).append(circular)
WAYS_OUT = {
    "a step's error with __getattr__": lambda task, run: run.step("api", lambda: throw(AnswersAnything())),
    "an error with no text": raises(HasNoText()),
    "a code that is a number": raises(Numbered("No such order.")),
    "a lone surrogate in an error": raises(ValueError("\ud800")),
    "CancelledError": raises(asyncio.CancelledError()),
    "GeneratorExit": raises(GeneratorExit()),
    "a group of base exceptions": raises(BaseExceptionGroup("both", [SystemExit(), ValueError()])),
    "sys.exit": lambda task, run: sys.exit(3),
    "sys.exit in a step": lambda task, run: run.step("exit", sys.exit),
    "sys.exit in a branch": lambda task, run: asyncio.gather(raises(SystemExit(3))(task, run)),
    "StopIteration in a thread": lambda task, run: asyncio.to_thread(next, iter(())),
    "StopIteration in a step": lambda task, run: run.step("next", lambda: next(iter(()))),
    "a watchdog": timed_out_the_old_way,
    "a cancelled helper": awaits_what_it_cancelled,
    "a message with an unknown role": adds(Message("tool", [Part.text("hi")])),
    "a message with no parts": adds(Message("agent", "hi")),
    "an object": returns(object()),
    "a circular list": returns(circular),
}


@pytest.mark.parametrize("way", [*WAYS_OUT, "a pending cancel"])
async def test_every_way_out_ends_the_task(client, deploy, way):
    agent = Agent("shop", max_concurrency=1)

    @agent.handler
    async def handle(task, run):
        if task.prompt == "next":
            return "served"
        return await WAYS_OUT.get(way, cancels_itself_and_returns)(task, run)

    await deploy(agent)
    task = await client.wait(await client.submit("shop", Task.create_infer("go", session_id="s")), timeout=30)
    assert task.state == ("failed" if way in WAYS_OUT else "completed")
    assert_whole(await stored(client, task.id))
    assert await client.ask("shop", Task.create_infer("next", session_id="s")) == "served"
    await drained(client)


async def test_a_worker_whose_own_task_dies_stops_and_says_so(settings, monkeypatch):
    def fail(self):
        raise RuntimeError("broken")

    monkeypatch.setattr(Worker, "_extend_now", fail)
    worker = Worker(Agent("shop"), lease=0.2, **settings)
    with pytest.raises(WorkerError, match=r"_extend_leases has died: RuntimeError\('broken'\)"):
        await worker.serve()
    assert not worker.ready
