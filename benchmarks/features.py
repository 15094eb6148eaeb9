"""Each feature's time through Python and the CLI, with 10,000 and with 100,000 finished tasks in the store.

usage: python -m benchmarks.features [STORED...]
"""

import asyncio
import itertools
import sys
import time
from functools import partial
from statistics import median

import uvloop

from benchmarks.scale import echo, mesh, repeat
from protolink_bus import Budget, Task


def python_jobs(client, oldest):
    numbers = itertools.count()

    async def follow(task_id):
        return [event async for event in client.events(task_id)]

    async def approve():
        task = await client.send_task("echo", echo("risky"))
        await client.approve(task.requests[0].id)
        assert (await client.wait(task.id)).state == "completed"

    async def cancel():
        await client.cancel_task((await client.send_task("echo", echo("risky"))).id)

    async def submit_and_follow():
        await follow(await client.submit("loop", "Go."))

    async def retry():
        assert (await client.wait(await client.retry(oldest))).state == "completed"

    def call(text, **options):
        return client.ask("echo", Task.create_tool_call("echo", {"text": text}, **options))

    return {
        "a tool call": lambda: call("x"),
        "the same with a chosen id": lambda: call("x", id=f"order-{next(numbers)}"),
        "the same under a budget": lambda: call("x", budget=Budget(max_steps=5)),
        "the same as a turn of a conversation": lambda: call("x", session_id="s"),
        "the same with 0.5 MB": lambda: call("x" * 500_000),
        "the same with 5 MB": lambda: call("x" * 5_000_000),
        "a model's delegation": lambda: client.ask("delegator", "Go."),
        "a five-call loop, following its events": submit_and_follow,
        "ask for approval, approve, finish": approve,
        "ask for approval, cancel": cancel,
        "retry the oldest task": retry,
        "get the oldest task": lambda: client.get_task(oldest),
        "read the oldest task's events": lambda: follow(oldest),
        "list 50 tasks": client.list_tasks,
        "list the inbox": client.inbox,
        "discover agents": client.discover,
    }


def cli_jobs(url, oldest):
    async def run(*words):
        quiet = {"stdout": asyncio.subprocess.DEVNULL, "stderr": asyncio.subprocess.DEVNULL}
        command = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "protolink_cli", *words, "--url", url, **quiet
        )
        assert await command.wait() == 0, words

    commands = {
        "task submit": ("loop", "Go."),
        "task get": (oldest,),
        "task events": (oldest,),
        "task list": (),
        "approvals list": (),
        "agents": (),
    }
    return {f"`{name}`": partial(run, *name.split(), *rest) for name, rest in commands.items()}


async def milliseconds(job):
    times, until = [], time.perf_counter() + 1
    while len(times) < 3 or (len(times) < 30 and time.perf_counter() < until):
        began = time.perf_counter()
        await job()
        times.append(time.perf_counter() - began)
    return median(times) * 1e3


async def measure(stored):
    async with mesh("guarded", "loop", "delegator") as (server, _, client):
        oldest = (await client.send_task("loop", "Go.")).id
        await repeat(stored, lambda: client.ask("echo", echo()))
        jobs = python_jobs(client, oldest) | cli_jobs(server.url, oldest)
        return {name: await milliseconds(job) for name, job in jobs.items()}


if __name__ == "__main__":
    columns = {stored: uvloop.run(measure(stored)) for stored in map(int, sys.argv[1:] or (10_000, 100_000))}
    print(f"| Median ms | {' | '.join(f'{stored:,} stored' for stored in columns)} |\n|---|{'--:|' * len(columns)}")
    for name in next(iter(columns.values())):
        print(f"| {name} | {' | '.join(f'{column[name]:,.1f}' for column in columns.values())} |")
