"""What happens as things pile up: waiting tasks, finished tasks, agents, workers, children, turns and steps.

usage: python -m benchmarks.scale [waiting] [memory] [agents] [workers] [expiry] [children] [turns] [steps] [queued]
"""

import asyncio
import sys
import time
from contextlib import ExitStack, aclosing, asynccontextmanager
from datetime import UTC, datetime
from statistics import median

import nats
import psutil
import uvloop

from benchmarks import harness
from benchmarks.peers import TEXT
from protolink_bus import AgentClient, Task


@asynccontextmanager
async def mesh(*names, **environment):
    targets = [f"benchmarks.agents:{name}" for name in names]
    with harness.server() as server, harness.worker(server.url, *targets, **environment) as worker:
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


@asynccontextmanager
async def cost(label, count, server, worker):
    """What the block takes for each of `count`: requests to the server, its bytes, and CPU time in all processes."""
    processes, heard = [psutil.Process(each) for each in (None, server.process.pid, worker.pid)], []

    def cpu():
        return sum(sum(each.cpu_times()[:2]) for each in processes)

    async def hear(message):
        heard.append(message.subject)

    def stored():
        return sum(each.stat().st_size for each in server.folder.rglob("*.blk"))

    async with await nats.connect(server.url) as spy:
        await spy.subscribe("$JS.API.>", cb=hear)
        await spy.flush()
        before, size = cpu(), stored()
        yield
        milliseconds, size = (cpu() - before) * 1000, stored() - size
        await spy.flush()
    print(
        f"{label}: {len(heard) / count:.1f} requests, {milliseconds / count:.1f} ms of CPU, {size / count:,.0f} bytes"
    )


async def at_rest(client, count):
    """Until there are so many requests, and every task has parked. Gives the requests."""
    while len(asked := await client.inbox()) < count or (await client.mesh.bus.size("PROTOLINK_TASKS")).messages:
        await asyncio.sleep(0.5)
    return asked


async def children():
    for count in 100, 1000:
        async with mesh("parent", "waiter") as (server, worker, client):
            id = await client.submit("parent", str(count))
            asked = await at_rest(client, count)
            measured = cost(f"a child's ending, among {count:,}", count, server, worker)
            async with aclosing(client.live_events(type="task.progress")) as progress, measured:
                for request in asked:
                    ending = asyncio.ensure_future(anext(progress))
                    await client.reply(request.id, "yes")
                    await ending
            assert (await client.wait(id)).state == "completed"


async def turns():
    for count in 100, 1000:
        label = f"a turn, of {count:,} queued in one conversation"
        async with mesh("waiter") as (server, worker, client), cost(label, count, server, worker):
            prompts = ["ask first", *["next"] * (count - 1)]
            ids = [await client.submit("waiter", Task.create_infer(each, session_id="s")) for each in prompts]
            await client.reply((await at_rest(client, 1))[0].id, "yes")
            assert (await client.wait(ids[-1], until_end=True)).result == "next"


async def steps():
    for count in 10_000, 100_000:
        async with mesh("long") as (server, worker, client):
            id = await client.submit("long", str(count))
            while not await client.inbox():
                await asyncio.sleep(1)
            async with cost(f"get_task, after {count:,} steps", 200, server, worker):
                for _ in range(200):
                    assert (await client.get_task(id)).usage.steps == count


async def keep_queued(client, count, filled, depths):
    """Notes each depth from the moment when it has first `filled` the queue."""
    while True:
        depth = await client.queue_depth("waiter")
        if depth > count + 500:
            filled.set()
        if filled.is_set():
            depths.append(depth)
        await repeat(max(count + 1000 - depth, 0), lambda: client.submit("waiter", "bulk"))
        await asyncio.sleep(0.1)


async def queued():
    """The agent's slots are all taken, by tasks of 200 ms each."""
    for count in 10_000, 100_000:
        async with mesh("waiter", "long", PROTOLINK_LINGER="0") as (_, _, client):
            asking, calling = [await client.submit("waiter", each) for each in ("ask me", "child")]
            sleeping = await client.submit("waiter", f"timer {10 + count / 2000}")
            while len(asked := await client.inbox()) < 2:
                await asyncio.sleep(0.1)
            filled, depths = asyncio.Event(), []
            filling = asyncio.create_task(keep_queued(client, count, filled, depths))
            await filled.wait()
            delays = []
            for id in asking, calling:
                began = time.perf_counter()
                await client.reply(next(each.id for each in asked if each.task_id.startswith(id)), "yes")
                await client.wait(id, until_end=True)
                delays.append(time.perf_counter() - began)
            (timer,) = [each async for each in client.events(sleeping) if each.type == "timer.started"]
            delays.append((datetime.now(UTC) - datetime.fromisoformat(timer.payload["due"])).total_seconds())
            shown = ", ".join(f"{each * 1000:.0f}" for each in delays)
            filling.cancel()
            print(f"at least {min(depths):,} tasks queued: an answer, a child, a timer take {shown} ms")


if __name__ == "__main__":
    parts = {"waiting": waiting, "memory": memory, "agents": many_agents, "workers": workers, "expiry": expiry}
    parts |= {"children": children, "turns": turns, "steps": steps, "queued": queued}
    for name in sys.argv[1:] or parts:
        uvloop.run(parts[name]())
