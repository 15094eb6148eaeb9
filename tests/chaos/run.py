"""A chaos run: mixed work on a cluster under faults, held against the promises.

The seed fixes the jobs, the faults and their order. What each fault interrupts is up to the machine.
"""

import argparse
import asyncio
import gc
import pickle
import shutil
import tempfile
import time
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from random import Random

import aiohttp

from protolink_bus import AgentClient
from tests.chaos import agents
from tests.chaos.checker import Evidence, check
from tests.chaos.jobs import BURST, MIX, TURNS, Jobs, Person, trace
from tests.chaos.stage import FAULTS, Stage

AT_ONCE = 100


def plan(random, tasks, faults, mix):
    """Jobs that make this many root tasks, with the faults spread evenly among them."""
    steps, faults, count = [], random.sample(faults, len(faults)), 0
    gap = due = tasks / (len(faults) + 1)
    while count < tasks:
        steps += random.choices(list(mix), list(mix.values()))
        count += {"turns": TURNS, "chat": TURNS, "limited": BURST}.get(steps[-1], 1)
        while faults and count >= due:
            steps.append(faults.pop())
            due += gap
    return steps


async def leftovers(client):
    """What is in the inbox or a queue, but for timers: they stay until due, even if their task has ended."""
    mesh, left = client.mesh, [each.id for each in await client.inbox()]
    async for message in mesh.bus.scan(mesh.subjects.tasks_stream, f"{mesh.subjects.prefix}.tasks.>"):
        due = getattr((await mesh.queues.read(message)).body, "due", None)
        left += [] if due and due > datetime.now(UTC) else [message.subject]
    return left


async def run(folder, seed, tasks, faults, mix=MIX, prepare=agents.keep_log, patience=120):
    """Gives the evidence. A job that takes more than `patience` seconds has hung."""
    random, room, followed, done = Random(seed), asyncio.Semaphore(AT_ONCE), [], Counter()

    async def noting_errors(name, work):
        """An error is evidence, and must not end the run with the rest of it lost."""
        try:
            await work
        except Exception as error:
            stage.problems.append(f"{name} got {error!r} at {time.strftime('%X')}")

    async def work(kind, random):
        await noting_errors(f"a job ({kind})", asyncio.wait_for(getattr(jobs, kind)(random), patience))
        room.release()

    async def inflict(fault, party, random):
        print(time.strftime("%X"), f"after {len(jobs.orders)} tasks: {fault}, {party.name}", flush=True)
        await noting_errors(f"{fault}, {party.name}", getattr(stage, fault)(party, random))
        done[fault] += 1
        stage.may_be_unmanned()
        party.lock.release()

    async def follow():
        async for event in stage.clients[1].stored_events():
            followed.append(trace(event))

    http = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout())
    async with http, Stage(Path(folder), prepare) as stage, asyncio.TaskGroup() as bystanders:
        await stage.open()
        jobs = Jobs(stage, http)
        stage.flood = jobs.flood
        standing = [
            bystanders.create_task(noting_errors("the reader of the mesh", follow())),
            bystanders.create_task(noting_errors("the person", Person(stage).work())),
        ]
        async with asyncio.TaskGroup() as group:
            for step in plan(random, tasks, faults, mix):
                own = Random(random.random())
                if step in FAULTS:
                    await (party := stage.target(step, own)).lock.acquire()
                    group.create_task(inflict(step, party, own))
                else:
                    await room.acquire()
                    group.create_task(work(step, own))
        stage.notice_deaths(*stage.workers, *stage.bridges)
        async with AgentClient(stage.cluster.url) as client:
            deadline = time.monotonic() + patience
            while (left := await leftovers(client)) and time.monotonic() < deadline:
                await asyncio.sleep(0.5)
            events = [event async for event in client.stored_events(follow=False)]
        deadline = time.monotonic() + patience
        while len(followed) < len(events) and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        for each in standing:
            each.cancel()
    log = (stage.pool.folder / "log").read_text().splitlines()
    errors = [line for line in log if " ERROR " in line and "turns this user away" not in line]
    problems = stage.problems + [f"a worker logged: {line[:1000]}" for line in errors]
    return Evidence(jobs.orders, events, followed, stage.pool.effects(), left, problems, jobs.resent, done)


def summary(evidence):
    events = evidence.events
    takeovers = sum(each.type == "task.resumed" and each.payload["reason"] == "crash" for each in events)
    settled = Counter(
        f"{'offered' if answer['decided_by'].startswith('replica') else 'looked up'}: {answer['verdict']}"
        for answer in (each.payload["answer"] for each in events if each.type == "outcome.settled")
    )
    return (
        f"{len(evidence.orders)} root tasks, {len({each.task_id for each in events})} with their children, "
        f"{len(events)} events, {len(evidence.calls)} outside calls\n"
        f"{evidence.faults.total()} faults: {dict(evidence.faults)}\n"
        f"{takeovers} takeovers; interrupted effects: {dict(settled)}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=Random().randrange(10**6))
    parser.add_argument("--tasks", type=int, default=20_000, help="root tasks")
    parser.add_argument("--faults", type=int, default=30, help="of each kind")
    args, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"Seed {args.seed}, in {folder}")
    gc.set_threshold(50_000)  # walking the evidence stalls every proxy
    evidence = asyncio.run(run(folder, args.seed, args.tasks, FAULTS * args.faults))
    (folder / "evidence.pickle").write_bytes(pickle.dumps(evidence))
    print(summary(evidence))
    violations = check(evidence)
    for rule, found in violations.items():
        print(f"{rule}: {len(found)} violations", *found[:10], sep="\n  ")
    if violations:
        raise SystemExit(f"Seed {args.seed} failed. Its stores, logs and evidence are in {folder}.")
    shutil.rmtree(folder)
    print("Every promise held.")


if __name__ == "__main__":
    main()
