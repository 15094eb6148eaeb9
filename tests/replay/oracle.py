"""Runs random programs, parking, crashing and cancelling them at random, and checks what their code saw.

Each effect must happen once, and each run of a handler or a body must see what the runs before it saw, as far as their
journal was stored. A crash here is real to the journal, which loses all that was not yet written.

usage: python -m tests.replay.oracle [--programs N] [--first SEED] [--uvloop]
"""

import argparse
import asyncio
import logging
import math
import random
import sys
import threading
import time
import uuid
import warnings
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from datetime import timedelta
from unittest.mock import patch

import uvloop

from protolink_bus import AgentClient, Task, Worker
from protolink_bus.background import Background
from protolink_bus.bus import memory
from protolink_bus.data.wire import Cancel
from protolink_bus.engine.branches import here
from protolink_bus.engine.execution import Execution
from protolink_bus.engine.scope import Scope
from protolink_bus.errors import ConflictError, NotFoundError, WaitTimeoutError
from protolink_bus.testing.crashes import crash
from tests.replay import programs

AT_ONCE = 12


class Trace:
    """What one run of a handler or a body saw."""

    def __init__(self, world, task_id):
        self._world, self._task_id, self._scope = world, task_id, here.get().scope
        self._execution = self._scope.owner
        self._journal, self.seed = self._execution.journal, int(task_id)
        self.seen, self._sequences = [], []
        world.closed_at[self._scope] = self.closed_at = [math.inf]

    def add(self, path, value):
        if scope := self._scope.counting and self._scope:
            self.seen.append((path, value))
            is_on_record = scope.is_used and not scope.replay
            self._sequences.append(self._journal.history.sequence if is_on_record else None)

    def stored(self):
        """What it saw before the last event that was stored while it ran."""
        last = min(self._journal.stored_sequence, self.closed_at[0])
        counts = (n for n, each in enumerate(self._sequences, 1) if each and each < last)
        return self.seen[: max(counts, default=0)]

    def effect(self, path, key, idempotent):
        mark = f"{path}#{uuid.uuid4().hex[:6]}"
        with self._world.lock:
            if not (idempotent or self._execution in self._world.crashed):  # a real crash takes its threads along
                self._world.effects[self._task_id].append((path, key, mark))
        return mark


class World:
    """All that is outside the bus. As a sink, it answers questions and settles unknown outcomes."""

    def __init__(self, client):
        self.client, self.background, self.lock = client, Background(), threading.Lock()
        self.traces = defaultdict(lambda: defaultdict(list))
        self.effects, self.problems = defaultdict(list), defaultdict(list)
        self.crashed, self.counts = set(), Counter()
        self.closed_at = {}
        self.last_questions = defaultdict(asyncio.Event)

    def begin(self, task_id, path):
        self.traces[task_id][path].append(trace := Trace(self, task_id))
        return trace

    def complain(self, task_id, problem):
        self.problems[task_id].append(problem)

    async def emit(self, event):
        self.counts[event.type] += 1
        if event.type in ("question.asked", "outcome.unknown"):
            self.background.start(self._answer(event.task_id, event.payload["request"]))

    async def _answer(self, task_id, request):
        if request.get("prompt") == "Once more?":
            self.last_questions[task_id].set()
            return
        await asyncio.sleep(programs.pause(0.03))
        with suppress(ConflictError, NotFoundError):
            if "prompt" in request:
                await self.client.reply(request["id"], uuid.uuid4().hex[:6])
            elif marks := [mark for _, key, mark in self.effects[task_id] if key == request["idempotency_key"]]:
                await self.client.settle(request["id"], result=marks[0])
            else:
                await self.client.settle(request["id"], retry=True)

    def crash(self, execution):
        if execution and execution.is_open:
            with self.lock:
                self.crashed.add(execution)
            self.counts["crashes"] += 1
            crash(execution, lose_unwritten=True)

    def check(self, task):
        """Notes what is wrong, and forgets the task."""
        problems = self.problems[task.id]
        if task.state not in ("completed", "canceled"):
            problems.append(f"it is {task.state}: {task.error or task.status_message}")
        counts = Counter(path for path, _, _ in self.effects.pop(task.id, ()))
        problems += [f"the effect {path} happened {count} times" for path, count in counts.items() if count > 1]
        for path, traces in self.traces.pop(task.id, {}).items():
            self.crashed -= {trace._execution for trace in traces}
            is_whole = not path and task.state == "completed"
            for n, earlier in enumerate(traces):
                for later in traces[n + 1 :]:
                    if difference := _difference(earlier, later, is_whole and later is traces[-1]):
                        problems.append(f"in {path or 'the handler'}, {difference}")
        if not problems:
            del self.problems[task.id]


def _difference(earlier, later, is_whole):
    before, now = earlier.stored(), later.seen
    if programs.has_io(earlier.seed):
        values = dict(now)
        before = [each for each in before if is_whole or each[0] in values]
        now = [(path, values.get(path, "nothing")) for path, _ in before]
    for n, (first, again) in enumerate(zip(before, now, strict=False)):
        if first != again:
            return f"number {n} was {first}, and is now {again}"
    return f"it saw only {len(now)} of {len(before)} again" if is_whole and len(now) < len(before) else None


async def _crash_on_resume(world, worker, id):
    """By turns of the loop. On a fast machine, the crashes that go by the clock often come too late."""
    for _ in range(100):
        if execution := worker._running.get(id):
            world.crash(execution)
            return
        await asyncio.sleep(0)


async def _torment(world, worker, seed, patience):
    client, chance, id = world.client, random.Random(seed), str(seed)
    await client.submit("interpreter", Task.create_infer(id, id=id))
    is_cancelled = chance.random() < 0.2 and not programs.has_io(seed)
    with suppress(TimeoutError, WaitTimeoutError):
        async with asyncio.timeout(patience):
            for n in range(chance.randrange(4)):
                await asyncio.sleep(chance.random() * 0.08)
                if is_cancelled and n == 0:
                    await client.mesh.cancels.send("interpreter", Cancel(id))
                    await asyncio.sleep(chance.random() * 0.01)
                world.crash(worker._running.get(id))
            if is_cancelled:
                await client.cancel_task(id)
            else:
                await world.last_questions[id].wait()
                world.crash(worker._running.get(id))  # so that there is a last replay, of everything
                (request,) = [each for each in await client.inbox(id) if getattr(each, "prompt", "") == "Once more?"]
                await client.reply(request.id, "yes")
                await _crash_on_resume(world, worker, id)
            await client.wait(id, until_end=True)
    world.last_questions.pop(id, None)
    world.check(await client.get_task(id))


async def _run_batch(seeds, patience, stop_at_first):
    url, on_mismatch = f"memory://{uuid.uuid4().hex}", Execution.on_mismatch

    def note_mismatch(execution, mismatch):
        # I/O may take a lock in another order. Such a replay is dropped, and must succeed later.
        if mismatch.is_certain or not programs.has_io(int(execution.history.task_id)):
            world.complain(execution.history.task_id, mismatch.reason)
        on_mismatch(execution, mismatch)

    def note_close(scope, close=Scope.close):
        world.closed_at.pop(scope, [0])[0] = scope.owner.history.sequence
        return close(scope)

    with ExitStack() as stack:
        stack.enter_context(patch.object(Scope, "close", note_close))
        stack.callback(memory.forget, url)
        stack.enter_context(patch.object(Execution, "on_mismatch", note_mismatch))
        stack.enter_context(patch("protolink_bus.run.outcomes.OFFER_GRACE", timedelta(seconds=0.01)))
        stack.enter_context(patch("protolink_bus.engine.mismatch.PATIENCE", 0.3))
        stack.enter_context(patch("protolink_bus.engine.parking.LONG", 0))  # it parks in the middle of any sleep
        async with AgentClient(url) as client:
            world, todo = World(client), iter(seeds)
            options = {"url": url, "linger": 0, "max_crashes": 100, "drain_timeout": 0, "cleanup_timeout": 5}
            async with Worker(*programs.agents(world), sinks=[world], **options) as worker:

                async def take_seeds():
                    for seed in todo:
                        await _torment(world, worker, seed, patience)

                takers = asyncio.gather(*(take_seeds() for _ in range(AT_ONCE)))
                while not (await asyncio.wait([takers], timeout=0.05))[0]:
                    if stop_at_first and any(world.problems.values()):
                        takers.cancel()
                with suppress(asyncio.CancelledError):
                    await takers
            await world.background.close()
    return {int(id): found for id, found in world.problems.items() if found}, world.counts


async def run(seeds, patience=30, stop_at_first=False):
    """Gives the problems by seed, and the counts of crashes and of each type of event."""
    problems, counts = {}, Counter()
    for start in range(0, len(seeds), 500):  # a new bus for each batch keeps the memory small
        found, counted = await _run_batch(seeds[start : start + 500], patience, stop_at_first)
        problems, counts = problems | found, counts + counted
        if problems and stop_at_first:
            break
    return problems, counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--programs", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--uvloop", action="store_true")
    args, began = parser.parse_args(), time.monotonic()
    logging.getLogger("protolink_bus").setLevel(logging.ERROR)
    logging.getLogger("asyncio").addFilter(lambda record: "never retrieved" not in record.getMessage())
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # a branch cancelled before it began
    problems, counts = (uvloop.run if args.uvloop else asyncio.run)(run(range(args.first, args.first + args.programs)))
    for seed, found in list(problems.items())[:20]:
        print(f"Seed {seed}: {found[0]}")
    print(
        f"Python {sys.version.split()[0]}{' with uvloop' if args.uvloop else ''}: {len(problems)} of {args.programs} "
        f"programs failed in {time.monotonic() - began:.0f} s, with {counts['task.resumed']} resumes, "
        f"{counts['crashes']} crashes, {counts['task.canceling']} cancels "
        f"and {counts['outcome.unknown']} unknown outcomes."
    )
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
