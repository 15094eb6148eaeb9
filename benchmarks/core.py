"""The main path beside its peers: one tool call, a five-call model loop, and ten recorded steps.

usage: python -m benchmarks.core [--seconds S] [--rounds N] [--alone] [--against COMMIT] [JOB...]

Caller, worker and server are separate processes, and every step is stored. A round times us and then each peer; the
figures are the medians of the rounds.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import uvloop

from benchmarks import harness
from benchmarks.peers import TEXT
from protolink_bus import AgentClient, Task
from tests.operations.cluster import running

JOBS = {
    "echo": (
        "tools",
        lambda: Task.create_tool_call("echo", {"text": TEXT}),
        ["protolink-ws", "protolink-http", "limit-durable-2"],
    ),
    "loop": ("loop", lambda: Task.create_infer("Go."), ["protolink-ws-loop", "pydantic-ai-loop", "limit-durable-11"]),
    "steps": ("steps", lambda: Task.create_infer(TEXT), ["langgraph-sqlite-steps", "dbos-sqlite-steps"]),
}


@contextmanager
def one_server(synced=False):
    with harness.server(synced) as server:
        yield server.url, [server.process]


@contextmanager
def three_servers():
    with tempfile.TemporaryDirectory() as folder, running(Path(folder)) as cluster:
        yield cluster.url, [each.process for each in cluster.servers.values()]


async def ours(job, seconds, bus):
    target, make_task, _ = JOBS[job]
    with bus as (url, servers), harness.worker(url, f"benchmarks.agents:{target}") as worker:
        async with AgentClient(url) as client:

            async def call():
                task = await client.send_task(job, make_task())
                assert task.state == "completed" and task.get_last_part_content() == TEXT

            return {n: await harness.measure(call, n, seconds, *servers, worker) for n in (1, 64)}


@contextmanager
def checkout(commit):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", commit], cwd=harness.ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        yield folder


def in_checkout(folder, job, seconds):
    """`ours`, with that checkout's own caller and worker."""
    measure = f"uvloop.run(ours({job!r}, {seconds}, one_server()))"
    script = f"import json; from benchmarks.core import *; print(json.dumps({measure}))"
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, check=True, capture_output=True)
    return {int(callers): figures for callers, figures in json.loads(done.stdout).items()}


def report(job, rounds):
    def figure(name, callers, field="per_s"):
        return median(each[name][callers][field] for each in rounds)

    print(f"\n| {job} | 1 caller, tasks/s | ours ÷ this | 64 callers, tasks/s | ours ÷ this | CPU µs a task |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in rounds[0]:
        cells = [f"{figure(name, n):,.0f} | {figure('protolink-bus', n) / figure(name, n):.2f}" for n in (1, 64)]
        print(f"| {name} | {' | '.join(cells)} | {figure(name, 64, 'cpu_us'):,.0f} |", flush=True)


def one_round(job, args, earlier):
    figures = {"protolink-bus": in_checkout(harness.ROOT, job, args.seconds)}
    if earlier:
        figures[f"protolink-bus at {args.against}"] = in_checkout(earlier, job, args.seconds)
    if not args.alone:
        figures |= {name: harness.peer(name, args.seconds) for name in JOBS[job][2]}
        figures["protolink-bus, every write synced"] = uvloop.run(ours(job, args.seconds, one_server(synced=True)))
        figures["protolink-bus, three replicas"] = uvloop.run(ours(job, args.seconds, three_servers()))
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="leave out the peers, the synced server and the cluster")
    parser.add_argument("--against", metavar="COMMIT", help="time this commit too, such as the last release")
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    args = parser.parse_args()
    with ExitStack() as stack:
        earlier = args.against and stack.enter_context(checkout(args.against))
        for job in args.jobs:
            report(job, [one_round(job, args, earlier) for _ in range(args.rounds)])


if __name__ == "__main__":
    main()
