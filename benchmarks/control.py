"""How soon control takes hold, on default settings: a cancel of 100 descendants, a takeover, and a hand-over.

usage: python -m benchmarks.control [cancel] [takeover] [handover]
"""

import asyncio
import sys
import time
from contextlib import ExitStack, asynccontextmanager
from statistics import median

import uvloop

from benchmarks import harness
from protolink_bus import Agent, AgentClient, Task

boss, crew = Agent("boss"), Agent("crew")


@boss.handler
async def fan_out(task, run):
    await asyncio.gather(*(run.call("crew", Task.create_tool_call("spin")) for _ in range(100)))


@crew.tool(idempotent=True)
async def spin() -> None:
    """Run until stopped."""
    await asyncio.Event().wait()


@asynccontextmanager
async def mesh():
    """A client, and a function that starts a worker process for one of the agents here."""
    with harness.server() as server, ExitStack() as stack:
        async with AgentClient(server.url) as client:
            yield client, lambda name: stack.enter_context(harness.worker(server.url, f"benchmarks.control:{name}"))


async def until_running(client, task_id, count):
    """Wait until this many tool calls have been started in the tree."""
    async for event in client.events(task_id):
        count -= event.type == "action.started" and event.payload["kind"] == "tool.call"
        if not count:
            return


def report(what, seconds):
    print(f"{what}: median {median(seconds):.3f} s, worst {max(seconds):.3f} s of {len(seconds)}")


async def cancel():
    """From the call until a reader has seen the stored end of all 101 tasks, whose code was stopped before that."""
    async with mesh() as (client, start):
        for name in "boss", "crew", "crew":
            start(name)
        seconds = []
        for _ in range(10):
            await until_running(client, task_id := await client.submit("boss", "go"), 100)
            began = time.perf_counter()
            await client.cancel_task(task_id)
            states = [event.payload["state"] async for event in client.events(task_id) if event.final]
            seconds.append(time.perf_counter() - began)
            assert states == ["canceled"] * 101
    report("cancel of 100 running descendants on 2 workers", seconds)


async def replace_worker(stop):
    """From the signal to a worker until another runs its task's tool again."""
    async with mesh() as (client, start):
        owner = start("crew")
        await until_running(client, task_id := await client.submit("crew", Task.create_tool_call("spin")), 1)
        start("crew")
        began = time.perf_counter()
        stop(owner)
        await until_running(client, task_id, 2)
        return time.perf_counter() - began


async def takeover():
    report("takeover after kill -9", [await replace_worker(lambda owner: owner.kill()) for _ in range(3)])


async def handover():
    report("hand-over after SIGTERM", [await replace_worker(lambda owner: owner.terminate()) for _ in range(3)])


if __name__ == "__main__":
    measurements = {each.__name__: each for each in (cancel, takeover, handover)}
    for name in sys.argv[1:] or measurements:
        uvloop.run(measurements[name]())
