"""What tenants, priorities, limits, delays and erasure cost, beside plain tasks in the same run and at two sizes.

usage: python -m benchmarks.tenants [speed] [flood] [delays] [erasure]
"""

import asyncio
import itertools
import signal
import sys
import time
from functools import partial

import uvloop

from benchmarks.scale import echo, megabytes, mesh, rate, repeat
from protolink_bus import RunContext, Task

ACME, RIVAL = RunContext(tenant="acme"), RunContext(tenant="rival")


async def seconds(work):
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def speed():
    jobs = {
        "plain": ("echo", [None]),
        "under a tenant": ("echo", [ACME]),
        "of three priorities": ("echo", [RunContext(priority=each) for each in ("high", "normal", "low")]),
        "under a limit that has room": ("roomy", [ACME]),
        "under a limit of five, for one tenant": ("limited", [ACME]),
        "the same for 100 tenants": ("limited", [RunContext(tenant=f"t{number}") for number in range(100)]),
    }
    plain = None
    for name, (agent, contexts) in jobs.items():
        async with mesh("tools", "roomy", "limited") as (_, _, client):
            call = partial(ask, client, agent, itertools.cycle(contexts))
            rates = [await rate(call, callers) for callers in (1, 64)]
        plain = plain or rates
        print(f"| {name} | {rates[0]:,} | {rates[0] / plain[0]:.2f} | {rates[1]:,} | {rates[1] / plain[1]:.2f} |")


def ask(client, agent, contexts):
    return client.ask(agent, echo(), context=next(contexts))


async def flood():
    for count in 10_000, 100_000:
        async with mesh("limited") as (_, worker, client):
            size, stuck = megabytes(worker), lambda: Task.create_tool_call("stuck")
            blockers = [await client.submit("limited", stuck(), context=ACME) for _ in range(5)]
            await client.ask("limited", echo(), context=RIVAL)
            worker.send_signal(signal.SIGSTOP)  # so that the whole flood is queued in front of the other tenant
            await repeat(count, partial(submit, client, "limited", context=ACME))
            last = await submit(client, "limited", context=ACME)
            worker.send_signal(signal.SIGCONT)
            behind = await seconds(client.ask("limited", echo(), context=RIVAL))
            beside = await seconds(client.ask("limited", echo(), context=RIVAL))
            grown = megabytes(worker) - size
            await asyncio.gather(*map(client.cancel_task, blockers))
            drained = await seconds(client.wait(last))
        print(f"{count:,} tasks of one tenant: another's takes {behind:.1f} s while they are queued, ", end="")
        print(f"{beside * 1e3:.0f} ms once they are held; worker {grown:+.0f} MB; they end at {count / drained:,.0f}/s")


def submit(client, agent, **options):
    return client.submit(agent, echo(), **options)


async def delays():
    for count in 1000, 10_000:
        async with mesh("tools") as (_, _, client):
            due = time.time() + 5
            await repeat(count, lambda due=due, client=client: submit(client, "echo", delay=due - time.time()))
            await client.wait(await submit(client, "echo", delay=due - time.time()))
            while await client.queue_depth("echo") or await client.list_tasks(state="submitted", limit=1):
                await asyncio.sleep(0.05)
        print(f"{count:,} tasks that are due at once have all begun after {time.time() - due:.1f} s")


async def erasure():
    for others, own in (10_000, 1000), (100_000, 1000), (100_000, 10_000):
        async with mesh("tools") as (_, _, client):
            await repeat(others, partial(ask, client, "echo", itertools.repeat(RIVAL)))
            await repeat(own, partial(ask, client, "echo", itertools.repeat(ACME)))
            task = await client.send_task("echo", echo(), context=RunContext(tenant="acme"))
            await client.ask("echo", echo(), context=RunContext(tenant="rival", session_id="s"))
            one = await seconds(client.delete_task(task.id))
            tenant = await seconds(client.erase(tenant="acme"))
            conversation = await seconds(client.erase(tenant="rival", agent="echo", session_id="s"))
        print(f"among {others:,} tasks: delete_task {one * 1e3:.0f} ms, a tenant with {own:,} tasks ", end="")
        print(f"{tenant:.1f} s, one conversation of the large tenant {conversation:.1f} s")


if __name__ == "__main__":
    parts = {each.__name__: each for each in (speed, flood, delays, erasure)}
    for name in sys.argv[1:] or parts:
        uvloop.run(parts[name]())
