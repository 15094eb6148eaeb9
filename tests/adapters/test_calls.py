"""The public calls that adapters are made of."""

import asyncio
import random
import uuid

import pytest

from protolink_bus import Agent, Budget, CapabilityPolicy, Task, current_run
from protolink_bus.adapters import ForeignTool, wrap
from protolink_bus.errors import UsageError
from protolink_bus.llm import ChatMessage, Reply
from tests.cli.shell import Shell
from tests.crash.checks import parked, requests


async def test_current_run_is_known_in_a_handler_a_tool_a_step_and_their_threads(serve, client):
    agent = Agent("a")
    agent.tool(lambda: current_run().task_id, name="sync")

    @agent.handler
    async def handle(task, run):
        def key():
            return current_run().idempotency_key == run.idempotency_key

        in_thread = await asyncio.to_thread(lambda: current_run().task_id)
        return [current_run().task_id, in_thread, await current_run().tool("sync"), await run.step("key", key)]

    await serve(agent)
    tasks = await asyncio.gather(*(client.send_task("a", "go") for _ in range(5)))
    assert [each.result for each in tasks] == [[each.id] * 3 + [True] for each in tasks]
    with pytest.raises(UsageError, match="only inside"):
        current_run()


async def test_a_recorded_callback_is_free_and_the_steps_in_it_are_not(serve, client):
    agent, runs = Agent("a", policy=CapabilityPolicy(default_effect="deny")), []

    async def respond(call):
        runs.append("model")
        return Reply(ChatMessage("assistant", "safe"), 7, 1)

    async def guard():
        verdict = (await current_run().call_model(respond)).message.content
        return [verdict, await current_run().ask("Sure?")]

    def pick() -> uuid.UUID:
        runs.append(picked := uuid.uuid4())
        return picked

    @agent.handler
    async def handle(task, run):
        guarded, picked = await asyncio.gather(run.record("guard", guard), run.record("pick", pick))
        return [*guarded, picked in runs, await run.ask("Really?")]

    await serve(agent, linger=0)
    task_id = await client.submit("a", Task.create_infer("go", budget=Budget(max_steps=1)))
    for reply in "yes", "quite":
        await requests(client, task_id)
        await parked(client, task_id)
        await client.reply(task_id, reply)
    task = await client.wait(task_id)
    assert (task.result, len(runs), task.usage.input_tokens) == (["safe", "yes", True, "quite"], 2, 7)


async def test_a_tool_gets_what_was_approved_though_validating_again_gives_more(serve, client):
    agent = Agent("a")

    async def pay(args):
        return args

    @agent.handler
    async def handle(task, run):
        tool = ForeignTool(pay, {"to": "ann", "reference": random.random()}, needs_approval=True)
        return await run.call_tool("pay", {"to": "ann"}, tool)

    await serve(agent, linger=0)
    (request,) = await requests(client, task_id := await client.submit("a", "go"))
    await parked(client, task_id)
    await client.approve(request.id)
    assert (await client.wait(task_id)).result == request.action.payload


async def test_a_task_parks_inside_a_package_that_is_vouched_for(serve, client):
    agent = Agent("a")

    @agent.handler
    async def handle(task, run):
        run.vouch_for(__name__.partition(".")[0])
        answer = asyncio.get_running_loop().create_future()
        asyncio.create_task(run.ask("Sure?")).add_done_callback(lambda done: done.cancelled() or answer.set_result(1))
        return await answer

    await serve(agent, linger=0)
    await requests(client, task_id := await client.submit("a", "go"))
    await asyncio.wait_for(parked(client, task_id), 30)
    await client.reply(task_id, "yes")
    assert (await client.wait(task_id)).result == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "not a object"),
        ({"idempotent": "lookup"}, "Names come in lists"),
        ({"tool_capabilities": {"refund": "money"}}, "Names come in lists"),
        ({"llm": "mock"}, "takes no llm"),
        ({"deps": 3}, "deps is a function"),
        ({"price": {"in": 1}}, "A price is"),
        ({"polcy": None}, "Did you mean 'policy'"),
    ],
)
def test_wrap_names_what_is_wrong(options, cause):
    with pytest.raises(UsageError, match=cause):
        wrap(object(), "a", **options)


@pytest.mark.parametrize(
    "code",
    [
        "from pydantic_ai import Agent\nbot = Agent()",
        "from agents import Agent\nbot = Agent('bot')",
        "from langgraph.graph import StateGraph as G\nbot = G(dict).add_node('a', id).set_entry_point('a').compile()",
    ],
    ids=["pydantic-ai", "Agents SDK", "LangGraph"],
)
def test_a_command_says_how_to_wrap(tmp_path, shared_server, code):
    (tmp_path / "theirs.py").write_text(code)
    with Shell(tmp_path, NATS_URL=shared_server.url) as shell:
        assert 'wrap(bot, "bot")' in shell("serve", "theirs.py", status=2).stderr
        dev = shell.start("dev", "theirs.py", "--port", 0, "--dashboard-port", 0, "--bridge-port", 0)
        assert any('wrap(bot, "bot")' in line for line in dev.stdout)
        dev.terminate()
        dev.wait()
