"""Blocking calls where no thread would serve them: after a fork, and on a worker's own loop."""

import asyncio
import json
import sys

import pytest

from protolink_bus import Agent, BlockingClient, CapabilityPolicy, Task, Tool
from protolink_bus.errors import UsageError

FORKS = """
import asyncio, gc, json, os, signal, sys
from protolink_bus import Agent, AgentClient, BlockingClient, Task, Worker
from protolink_bus.errors import UsageError

def pid():
    return os.getpid()

async def own_worker():
    async with Worker(Agent("b", tools=[pid]), url="memory://"), AgentClient("memory://") as client:
        assert await client.ask("b", Task.create_tool_call("pid", {})) == os.getpid()

asyncio.run(own_worker())
with BlockingClient(**json.loads(sys.argv[1])) as client:
    ask, notes = client.ask, client.storage("notes")
    events = client.events(client.send_task("a", Task.create_tool_call("one", {})).id)
    next(events)
    for uses_it in True, False:
        if not (child := os.fork()):
            signal.alarm(30)
            if uses_it:
                notes.put("child", str(ask("a", Task.create_tool_call("one", {}))).encode())
                asyncio.run(own_worker())
                try:
                    next(events)
                except UsageError as error:
                    print(error)
            break
        assert os.waitpid(child, 0)[1] == 0
    else:
        print(notes.get("child").value, ask("a", Task.create_tool_call("one", {})), list(events)[-1].final)
del client, ask, notes, events
gc.collect()
"""


def one():
    return 1


@pytest.mark.parametrize("settings", ["nats"], indirect=True)
async def test_a_client_and_sync_tools_work_on_both_sides_of_a_fork(settings, serve):
    await serve(Agent("a", tools=[one]))
    script = await asyncio.create_subprocess_exec(sys.executable, "-uc", FORKS, json.dumps(settings), stdout=-1)
    child, parent = (await script.communicate())[0].decode().splitlines()
    assert "before a fork" in child
    assert (parent, script.returncode) == ("b'1' 1 True", 0)


async def test_on_a_worker_s_loop_it_says_why_it_cannot_work(settings, serve):
    with BlockingClient(**settings) as client:
        assert client.discover() == []  # a notebook whose worker is elsewhere
        worker = await serve(Agent("a", tools=[one]))
        for attempt in client.discover, BlockingClient(**settings).__enter__:
            with pytest.raises(UsageError, match=r"a worker runs on this thread.*AgentClient"):
                attempt()
        assert await asyncio.to_thread(client.ask, "a", Task.create_tool_call("one", {})) == 1
        await worker.stop()
        assert client.connected


async def test_its_own_async_callback_cannot_wait_for_it(settings, serve):
    refusals = []

    async def approve(request):
        with pytest.raises(UsageError, match="Make that sync") as caught:
            client.discover()
        refusals.append(caught)
        return True

    with BlockingClient(**settings, approval_handler=approve) as client:
        policy = CapabilityPolicy({"count": "require_approval"})
        await serve(Agent("a", tools=[Tool(one, capabilities=["count"])], policy=policy))
        assert await asyncio.to_thread(client.ask, "a", Task.create_tool_call("one", {})) == 1
    assert len(refusals) == 1
