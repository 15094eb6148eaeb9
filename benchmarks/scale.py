"""What happens as things pile up: waiting tasks, finished tasks, agents and workers.

usage: python -m benchmarks.scale [waiting] [memory] [agents] [workers] [expiry]
"""

import asyncio
import sys
import time
from contextlib import ExitStack, asynccontextmanager
from statistics import median

import psutil
import uvloop

from benchmarks import harness
from benchmarks.peers import TEXT
from protolink_bus import AgentClient, Task


@asynccontextmanager
async def mesh(*names):
    targets = [f"benchmarks.agents:{name}" for name in names]
    with harness.server() as server, harness.worker(server.url, *targets) as worker:
        async with AgentClient(server.url) as client:
            yield server, worker, client


def echo(tool="echo"):
    return Task.create_tool_call(tool, {"text": TEXT})


def megabytes(process):
    return psutil.Process(process.pid).memory_info().rss / 1e6


async def repeat(count, call):
    async def caller(numbers):
        for _ in numbers:
            await call()

    numbers = iter(range(count))
    await asyncio.gather(*(caller(numbers) for _ in range(64)))


async def rate(call, callers=64):
    return median([(await harness.measure(call, callers, 2))["per_s"] for _ in range(3)])


async def waiting():
    async with mesh("guarded") as (_, worker, client):
        before, size = await rate(lambda: client.ask("echo", echo())), megabytes(worker)
        await repeat(10_000, lambda: client.send_task("echo", echo("risky")))
        began = time.perf_counter()
        assert len(await client.approvals()) == 10_000
        listing = time.perf_counter() - began
        after = await rate(lambda: client.ask("echo", echo()))
        print(f"10,000 tasks waiting: {after / before:.0%} of the speed ({after:,} of {before:,} tasks/s), ", end="")
        print(f"worker {megabytes(worker) - size:+.0f} MB, inbox listed in {listing:.1f} s")


async def memory():
    async with mesh("tools") as (_, worker, client):
        sizes = []
        for _ in range(10):
            await repeat(20_000, lambda: client.ask("echo", echo()))
            sizes.append(f"{megabytes(worker):.0f}")
        print(f"worker MB after each 20,000 of 200,000 tasks: {', '.join(sizes)}")


async def many_agents():
    rates = {}
    for count in 10, 1000:
        async with mesh("tools", "delegator") as (server, _, client):
            with harness.worker(server.url, "benchmarks.agents:crowd", CROWD=str(count - 2)):
                rates[count] = [await rate(lambda: client.ask("delegator", "Go."), n) for n in (1, 64)]
    for index, callers in enumerate((1, 64)):
        few, many = rates[10][index], rates[1000][index]
        print(f"a model's delegation, {callers} callers: {few:,}/s with 10 agents, {many:,}/s with 1,000", end="")
        print(f" ({few / many:.2f} times the cost)")


async def workers():
    for count in 1, 2, 4:
        with harness.server() as server, ExitStack() as stack:
            for _ in range(count):
                stack.enter_context(harness.worker(server.url, "benchmarks.agents:tools"))
            async with AgentClient(server.url) as client:
                figure = await rate(lambda: client.ask("echo", Task.create_tool_call("slow")), 600)
        print(f"{count} workers on a 200 ms tool: {figure:,} tasks/s, of {count * 500:,} that their slots allow")


async def expiry():
    async with mesh("tools") as (server, worker, client):
        await repeat(20_000, lambda: client.ask("echo", echo()))
        worker.terminate()
        worker.wait()
        with harness.worker(server.url, "benchmarks.agents:tools", PROTOLINK_RETENTION="0.1"):
            began = time.perf_counter()
            while await client.list_tasks(limit=1):
                await asyncio.sleep(0.25)
        print(f"one worker expires {20_000 / (time.perf_counter() - began):,.0f} finished tasks a second")


if __name__ == "__main__":
    parts = {"waiting": waiting, "memory": memory, "agents": many_agents, "workers": workers, "expiry": expiry}
    for name in sys.argv[1:] or parts:
        uvloop.run(parts[name]())
