"""Providers' SDKs and an MCP server, driven by a real agent and worker."""

import json
import os
import signal
import sys
from datetime import datetime

import pytest

from protolink_bus import Agent, CapabilityPolicy, MockLLM, Task
from protolink_bus.flows import Router
from protolink_bus.llm import RetryPolicy
from protolink_bus.tools import MCPServer
from tests.inference.scripts import call, events, seen, session
from tests.llm.fakes import WIRE_APIS, Say, error
from tests.llm.test_quirks import THINKING, THOUGHT
from tests.tools.test_mcp import EXAMPLE

SUM = ("add", json.dumps({"a": 17, "b": 25}))


@pytest.fixture
def settings(nats):
    return nats


def add(a: int, b: int) -> int:
    return a + b


@pytest.mark.parametrize("api", WIRE_APIS)
async def test_each_api_takes_a_conversation_with_a_cancelled_turn(client, serve, fake, model, api):
    agent = Agent("a", llm=model(api), tools=[add], policy=CapabilityPolicy({"money": "require_approval"}))
    agent.tool(lambda: None, name="pay", capabilities=["money"])
    fake.script = [Say(calls=[SUM, ("pay", "{}")]), Say(calls=[SUM]), Say("It is 42.")]
    await serve(agent, linger=0)
    await client.cancel_task((await client.send_task("a", "Add and pay.", **session())).id)
    assert await client.ask("a", "Only add.", **session()) == "It is 42."
    assert "Add and pay." in str(fake.bodies[-1]) and "before this call had a result" in str(fake.bodies[-1])


async def test_thinking_survives_a_resume_on_another_replica_and_a_later_turn(client, serve, fake, model):
    def agent():
        made = Agent("a", llm=model("anthropic"), policy=CapabilityPolicy({"sums": "require_approval"}))
        made.tool(add, capabilities=["sums"])
        return made

    fake.script = [Say(calls=[SUM], before=THINKING), Say("42"), Say("Yes.")]
    first = await serve(agent())
    task = await client.send_task("a", "Add.", **session())
    await first.stop()
    second = await serve(agent())
    await client.approve(task.requests[0].id)
    assert (await client.wait(task.id, until_end=True)).result == "42"
    assert (await events(client, task.id, "task.resumed"))[-1].payload["replica"] == second.id
    await client.ask("a", "Sure?", **session())
    assert [body["messages"][1]["content"][0] for body in fake.bodies[1:]] == [THOUGHT, THOUGHT]


async def test_a_long_retry_after_holds_no_slot(client, serve, until, fake, model):
    fake.script = [error(429, "Slow down.", {"Retry-After": "1800"}), Say("Served.")]
    llm = model("openai", retry=RetryPolicy(max_delay=0.2))  # after which another call may try
    worker = await serve(Agent("a", llm=llm), max_concurrency=1, linger=0.05)
    waiting = await client.submit("a", "first")
    [timer] = await until(lambda: events(client, waiting, "timer.started"))
    assert await client.ask("a", "second") == "Served."
    await until(lambda: not worker._running)
    assert (await client.get_task(waiting)).state == "working" and len(fake.bodies) == 2
    assert (datetime.fromisoformat(timer.payload["due"]) - timer.timestamp).total_seconds() == pytest.approx(
        1800, abs=5
    )


async def test_a_call_is_tried_again_after_the_wait(client, serve, fake, model):
    fake.script = [error(429, "Slow down.", {"Retry-After": "1"}), Say("Served.")]
    await serve(Agent("a", llm=model("anthropic")), linger=0)
    assert await client.ask("a", "first") == "Served." and len(fake.bodies) == 2


async def test_an_mcp_server_that_is_killed_in_an_approved_call_leaves_its_outcome_unknown(
    client, serve, until, tmp_path
):
    log = tmp_path / "calls"
    llm = MockLLM([call("refuse"), call("hang_once", log=str(log)), "Finished."])
    policy = CapabilityPolicy({"mcp.hang_once": "require_approval", "mcp.add": "allow"}, default_effect="deny")
    await serve(Agent("a", llm=llm, tools=[MCPServer(sys.executable, [EXAMPLE])], policy=policy))
    task = await client.send_task("a", "go")
    assert "does not allow 'refuse'" in seen(llm)[-1] and not log.exists()
    await client.approve(task.requests[0].id)
    os.kill(int(await until(lambda: log.exists() and log.read_text())), signal.SIGKILL)

    [unknown] = await until(lambda: client.inbox(task.id))
    assert unknown.kind == "outcome" and len(log.read_text().split()) == 1
    await client.settle(task.id, retry=True)
    assert (await client.wait(task.id, until_end=True)).result == "Finished."
    assert seen(llm)[-1].endswith("done") and len(log.read_text().split()) == 2
    assert await client.ask("a", Task.create_tool_call("add", {"a": 1, "b": 2})) in (3, {"result": 3})


async def test_a_worker_that_stops_leaves_a_shared_model_open_for_the_others(serve):
    closed = []

    class Model(MockLLM):
        async def aclose(self):
            closed.append(self)

    llm = Model()
    first, second = await serve(Agent("a", llm=llm)), await serve(Router({"x": "a"}, llm=llm, name="b"))
    await first.stop()
    assert not closed
    await second.stop()
    assert closed == [llm]
