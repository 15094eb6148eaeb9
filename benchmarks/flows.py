"""A ten-agent Pipeline and a 100-way Parallel beside Protolink's, and how flows grow from 100 members to 1,000.

usage: python -m benchmarks.flows [--seconds S] [--rounds N] [pipeline] [parallel] [growth]

Each member is an agent whose scripted model answers with 256 bytes. The caller, the flow's worker, the agents' worker
and the server are separate processes, and every step is stored. `flows_peer.py` says how Protolink is run.
"""

import argparse
import json
import subprocess
import time
from contextlib import asynccontextmanager
from statistics import median

import nats
import psutil
import uvloop

from benchmarks import harness
from benchmarks.peers import TEXT
from protolink_bus import Agent, AgentClient, MockLLM
from protolink_bus.flows import END, Graph, Parallel, Pipeline

CALLERS = (1, 16)
NAMES = [f"a{number}" for number in range(100)]


def loop(visits):
    graph = Graph(name=f"loop-{visits}", max_iterations=visits).add_node("a0")
    return graph.add_conditional_edge("a0", lambda task: len(task.artifacts) > visits, {True: END, False: "a0"})


members = Parallel([Agent(name, "echo", llm=MockLLM([TEXT]), delegates=[]) for name in NAMES])
wide = [Parallel(NAMES * (width // 100), name=f"parallel-{width}") for width in (100, 1000)]
flows = Parallel([Pipeline(NAMES[:10], name="pipeline"), *wide, loop(100), loop(1000)])


@asynccontextmanager
async def mesh():
    with (
        harness.server() as server,
        harness.worker(server.url, "benchmarks.flows:members") as first,
        harness.worker(server.url, "benchmarks.flows:flows") as second,
    ):
        async with AgentClient(server.url) as client:
            yield client, server, (server.process, first, second)


async def ours(job, seconds):
    name, answers = ("pipeline", 10) if job == "pipeline" else ("parallel-100", 100)
    async with mesh() as (client, _, processes):

        async def call():
            task = await client.send_task(name, TEXT)
            assert (
                task.state == "completed" and sum(each.parts[0].content == TEXT for each in task.artifacts) == answers
            )

        return {callers: await harness.measure(call, callers, seconds, *processes) for callers in CALLERS}


def protolink(job, seconds):
    command = [harness.PEERS_PYTHON, str(harness.ROOT / "benchmarks/flows_peer.py"), job, str(seconds)]
    done = subprocess.run(command, capture_output=True, text=True)
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if len(rows) != len(CALLERS):
        raise RuntimeError(f"Protolink did not run:\n{done.stderr}")
    return {row["concurrency"]: row for row in rows}


def compare(job, seconds, rounds):
    figures = [(uvloop.run(ours(job, seconds)), protolink(job, seconds)) for _ in range(rounds)]
    print(f"\n| {job} | protolink-bus | Protolink | Protolink ÷ ours |\n|---|--:|--:|--:|")
    # Callers send one flow after another, so latencies stand in for throughputs, which `drive` rounds to whole flows.
    for callers in CALLERS:
        for field, label, scale in ("p50_ms", "ms", 1), ("cpu_us", "CPU ms", 1000):
            us, them = (median(each[side][callers][field] for each in figures) / scale for side in (0, 1))
            print(f"| {callers} at once, {label} a flow | {us:,.1f} | {them:,.1f} | {them / us:.1f} |", flush=True)


async def growth(rounds):
    async with mesh() as (client, server, processes):
        connection = await nats.connect(server.url)

        async def stored():
            """What is kept. A queue also holds messages whose acks are still on their way."""
            streams = await connection.jetstream().streams_info()
            return sum(each.state.bytes for each in streams if not each.config.name.endswith("_TASKS"))

        def cpu():
            return sum(sum(psutil.Process(each.pid).cpu_times()[:2]) for each in processes)

        async def cost(name):
            before, used, start = await stored(), cpu(), time.perf_counter()
            task = await client.send_task(name, TEXT)
            seconds = time.perf_counter() - start
            assert task.state == "completed" and len(task.artifacts) >= int(name.partition("-")[2])
            return seconds * 1e3, (cpu() - used) * 1e3, (await stored() - before) / 1e3

        print("\n| growth | 100 | 1,000 | ratio |\n|---|--:|--:|--:|")
        for shape in "parallel", "loop":
            await cost(f"{shape}-100")
            costs = [(await cost(f"{shape}-100"), await cost(f"{shape}-1000")) for _ in range(rounds)]
            for index, unit in enumerate(["ms", "CPU ms", "kB stored"]):
                small, large = (median(each[size][index] for each in costs) for size in (0, 1))
                print(f"| {shape}, {unit} | {small:,.0f} | {large:,.0f} | {large / small:.1f} |", flush=True)
        await connection.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("jobs", nargs="*", default=["pipeline", "parallel", "growth"])
    args = parser.parse_args()
    for job in args.jobs:
        if job == "growth":
            uvloop.run(growth(args.rounds))
        else:
            compare(job, args.seconds, args.rounds)


if __name__ == "__main__":
    main()
