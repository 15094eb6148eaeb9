"""After a cancel, `finally` and `except` blocks can take steps, for a limited time."""

import asyncio
from contextlib import nullcontext, suppress

import pytest

from protolink_bus import Agent, MockLLM, Run, Task
from protolink_bus.errors import CanceledError
from tests.crash.checks import assert_whole, parked, requests, stored, types
from tests.processes import blocking_gate, gate, record


def hotel():
    agent = Agent("hotel", llm=MockLLM([lambda _: record("model")]), delegates=["hotel"])

    def reserve(room: int) -> int:
        record(f"reserve {room}")
        if room == 3:
            blocking_gate("reserve")
        return room

    @agent.tool
    def release(room: int) -> None:
        record(f"release {room}")

    @agent.tool(idempotent=True)
    async def hold(run: Run, rooms: list[int]) -> str:
        held = []
        try:
            for room in rooms:
                held.append(await run.step("reserve", reserve, room))
            return await run.ask("Which one?")
        finally:
            for room in held:
                await run.tool("release", room=room)

    @agent.on_abort
    def undo(task_id, results):
        record("abort", results=results)

    @agent.handler
    async def handle(task, run):
        match task.prompt:
            case "handler":
                return await hold(run, [1, 2])
            case "tool":
                return await run.tool("hold", rooms=[1, 2])
            case "branches":
                async with asyncio.TaskGroup() as group:
                    group.create_task(hold(run, [1]))
                    group.create_task(run.tool("hold", rooms=[2]))
            case "slow":
                return await hold(run, [1, 3])
            case "next":
                return record("next turn")
        try:
            return await run.ask("Well?")
        except asyncio.CancelledError:
            if task.prompt == "endless":
                await run.step("endless", gate, "never")
            for begin in run.infer, run.ask, lambda prompt: run.call("hotel", prompt):
                with pytest.raises(CanceledError):
                    await begin("next")
            return await run.step("refused", record, "refused")

    return agent


@pytest.mark.parametrize("where", ["handler", "tool", "branches"])
@pytest.mark.parametrize("state", ["in memory", "parked", "killed"])
async def test_a_canceled_task_cleans_up(client, workers, where, state):
    worker = await workers.start(hotel, linger=0 if state == "parked" else 60)
    await requests(client, task_id := await client.submit("hotel", where), count=2 if where == "branches" else 1)
    if state == "parked":
        await parked(client, task_id)
    elif state == "killed":
        worker.kill()
        await workers.start(hotel)
    await client.cancel_task(task_id)
    task = await client.wait(task_id)
    assert (task.state, task.status_message, await client.inbox()) == ("canceled", None, [])
    assert sorted(workers.names()) == ["abort", "release 1", "release 2", "reserve 1", "reserve 2"]
    assert_whole(await stored(client, task_id))


async def test_clean_up_waits_for_a_sync_effect_and_on_abort_gets_its_result(client, workers, until):
    async def is_canceling():
        return "task.canceling" in await types(client, first)

    await workers.start(hotel)
    first, second = [await client.submit("hotel", Task.create_infer(each, session_id="s")) for each in ("slow", "next")]
    await until(lambda: workers.effects("reserve 3"))
    canceling = asyncio.create_task(client.cancel_task(first))
    await until(is_canceling)
    assert workers.names() == ["reserve 1", "reserve 3"]
    workers.open("reserve")
    await canceling
    await client.wait(second)
    assert workers.names()[2:] == ["release 1", "abort", "next turn"]
    assert workers.effects("abort")[0]["results"]["reserve"] == 3
    assert (await client.get_task(first)).may_have_happened == []


async def test_clean_up_starts_no_model_call_child_or_question(client, workers):
    await workers.start(hotel)
    await requests(client, task_id := await client.submit("hotel", "greedy"))
    await client.cancel_task(task_id)
    task = await client.wait(task_id)
    assert (task.state, task.result, workers.names()) == ("canceled", None, ["refused", "abort"])
    assert len(await client.get_tree(task_id)) == 1


async def test_clean_up_has_a_time_limit(client, workers):
    await workers.start(hotel, cleanup_timeout=0.3)
    await requests(client, task_id := await client.submit("hotel", "endless"))
    await client.cancel_task(task_id)
    task = await client.wait(task_id, timeout=20)
    assert (task.state, [each.name for each in task.may_have_happened]) == ("canceled", ["endless"])
    assert task.status_message.endswith("Its clean-up did not finish. It took longer than cleanup_timeout.")


@pytest.mark.parametrize("reaction", ["fails", "returns"])
async def test_a_step_cannot_keep_its_tasks_cancel_from_the_code(client, serve, until, reaction):
    agent, effects = Agent("shop"), []

    async def charge():
        effects.append("charge")
        with suppress(asyncio.CancelledError) if reaction == "returns" else nullcontext():
            try:
                await asyncio.Event().wait()
            finally:
                if reaction == "fails":
                    raise ConnectionError("The rollback failed.")

    @agent.handler
    async def handle(task, run):
        with suppress(ConnectionError):
            await run.step("charge", charge)
        await run.step("ship", effects.append, "ship")

    await serve(agent)
    task_id = await client.submit("shop", "go")
    await until(lambda: effects)
    task = await client.cancel_task(task_id)
    assert (task.state, effects) == ("canceled", ["charge"])
    assert [each.name for each in task.may_have_happened] == ["charge"] * (reaction == "fails")


@pytest.mark.parametrize("where", ["handler", "tool"])
async def test_a_clean_up_that_fails_says_so(client, serve, where):
    agent = Agent("shop")

    @agent.tool(idempotent=True)
    async def hold(run: Run) -> None:
        try:
            await run.ask("Well?")
        finally:
            await run.step("refund", int, "bank")

    @agent.handler
    async def handle(task, run):
        await (hold(run) if where == "handler" else run.tool("hold"))

    await serve(agent)
    await requests(client, task_id := await client.submit("shop", "go"))
    task = await client.cancel_task(task_id)
    assert task.status_message.startswith("Its clean-up did not finish. ValueError: invalid literal")
    assert (task.state, (await stored(client, task_id))[-1].severity) == ("canceled", "error")
