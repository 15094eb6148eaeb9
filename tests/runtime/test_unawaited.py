"""In async code, a write to `run.state` that is never awaited fails the task."""

import asyncio
from contextlib import suppress

import pytest

from protolink_bus import Agent, MockLLM, Run
from tests.crash.checks import stored


@pytest.mark.parametrize("then", ["return", "park", "continue"])
@pytest.mark.parametrize(("verb", "args"), [("set", (1,)), ("delete", ()), ("update", (str,))])
async def test_a_handlers_forgotten_write_fails_the_task(serve, client, verb, args, then):
    agent = Agent("a")

    @agent.handler
    async def handle(task, run):
        getattr(run.state.tools, verb)("visits", *args)
        await run.state.tools.set("other", 1)
        if then == "park":
            await run.sleep(0.05)
        if then == "continue":
            await run.continue_as_new("again")

    await serve(agent, linger=0)
    task = await client.send_task("a", "Go.")
    assert (task.state, task.failure.code) == ("failed", "usage")
    assert f"run.state.tools.{verb}('visits') was never awaited" in task.error


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_tools_forgotten_write_ends_the_task_and_its_effect_is_not_called_failed(serve, client, idempotent):
    llm = MockLLM([{"type": "tool_call", "tool": "pay", "args": {}}, "Paid."])
    agent = Agent("a", llm=llm)

    @agent.tool(idempotent=idempotent)
    async def pay(run: Run) -> str:
        run.state.conversation.set("paid", True)
        return "receipt"

    await serve(agent)
    task = await client.send_task("a", "Pay.")
    assert "never awaited" in task.error
    types = [each.type for each in await stored(client, task.id)]
    assert (len(llm.calls), "action.failed" in types, task.may_have_happened) == (1, False, [])
    assert idempotent or "action.completed" in types


async def test_a_write_that_is_awaited_later_or_cancelled_or_made_on_a_thread_is_fine(serve, client):
    agent = Agent("a")

    @agent.tool
    def on_a_thread(run: Run) -> None:
        run.state.tools.set("thread", 1)

    @agent.tool
    async def in_a_task(run: Run) -> None:
        agent.kept = asyncio.create_task(run.state.tools.set("tool's task", 1))

    @agent.handler
    async def handle(task, run):
        store = run.state.tools
        if task.prompt == "keys":
            return await store.keys()
        later = [store.set(key, 1) for key in "ab"]
        await run.tool("on_a_thread")
        await run.tool("in_a_task")
        await run.sleep(0.05)
        await asyncio.gather(*later)
        with suppress(TimeoutError):
            await asyncio.wait_for(store.set("cancelled", 1), 0)
        agent.last = asyncio.create_task(store.set("handler's task", 1))
        return None

    await serve(agent, linger=0)
    await client.ask("a", "Go.")
    assert await client.ask("a", "keys") == ["a", "b", "handler's task", "thread", "tool's task"]
