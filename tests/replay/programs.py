"""Random programs over asyncio and `run`, and the agents that run them.

A program is a tree of nodes, fixed by its seed. Its timing is not: every pause is drawn afresh on every run, so only
an exact replay can give the code the same values in the same order. The code notes all that it sees in a `World`.
"""

import asyncio
import random
import time
import zlib
from contextlib import suppress

import anyio

from protolink_bus import Agent

LEAVES = {
    "effect": 8,
    "sync_effect": 2,
    "repeatable": 2,
    "witness": 3,
    "failure": 1,
    "uuid": 4,
    "now": 1,
    "state": 1,
    "sleep": 4,
    "yields": 2,
    "stored_sleep": 1,
    "thread": 2,
    "child": 1,
    "question": 1,
}
BRANCHING = {"gather": 4, "task_group": 2, "wait": 2, "wait_all": 1, "as_completed": 2, "race": 2, "semaphore": 1}
BRANCHING |= {"queue": 1, "event": 1, "then": 5}
WRAPPING = {"wait_for": 2, "timeout": 2, "stored_timeout": 1, "cancel": 1, "clean_up": 3, "shield": 0.5, "deep": 0.5}
WRAPPING |= {"body": 3, "stray": 0.5, "poll": 0.3, "heartbeat": 0.5}
# I/O outside steps has no record, so the order of branches is free. Each must still get its own values.
WITH_IO = (
    {"effect": 3, "uuid": 3, "io": 4, "child": 0.5},
    {"gather": 2, "then": 3, "semaphore": 0.5, "anyio_group": 1},
    {"body": 1},
)


def has_io(seed):
    return seed % 8 == 0


def plan(seed):
    chance = random.Random(seed)
    leaves, branching, wrapping = WITH_IO if has_io(seed) else (LEAVES, BRANCHING, WRAPPING)

    def node(path, depth):
        kinds = leaves if chance.random() < depth * 0.27 else branching | wrapping if depth else branching
        (kind,) = chance.choices(list(kinds), list(kinds.values()))
        count = chance.randint(2, 4) if kind in branching else 1 if kind in wrapping else 0
        return kind, path, chance.randrange(4), [node(f"{path}.{n}", depth + 1) for n in range(count)]

    return node("p", 0)


def pause(longest=0.01):
    return random.random() * longest


class Code:
    """One run of a handler or of a step's body. Each kind of node is a method."""

    def __init__(self, world, run, path):
        self.world, self.run, self.seen = world, run, []
        self.trace = world.begin(run.task_id, path)

    def see(self, path, value):
        self.seen.append((path, value))
        self.trace.add(path, value)
        return value

    async def play(self, node):
        kind, path, number, parts = node
        try:
            return self.see(path, await getattr(self, kind)(path, number, *parts))
        except BaseException as error:
            self.see(path, type(error).__name__)
            raise

    async def attempt(self, node):
        with suppress(Exception):
            return await self.play(node)

    def start(self, parts):
        return [asyncio.create_task(self.attempt(each)) for each in parts]

    def own(self, path, mark):
        """Equal steps differ only in their closures, so a swap shows here."""
        if mark.partition("#")[0] != path:
            self.world.complain(self.run.task_id, f"{path} was given {mark}")
        return mark

    # Leaves

    async def effect(self, path, number, idempotent=False):
        async def work():
            mark = self.trace.effect(path, self.run.idempotency_key, idempotent)
            for _ in range(number):
                await asyncio.sleep(0 if number == 1 else pause(0.004))
            return mark

        return self.own(path, await self.run.step("work", work, idempotent=idempotent))

    async def repeatable(self, path, number):
        return await self.effect(path, number, idempotent=True)

    async def sync_effect(self, path, number):
        def work():
            mark = self.trace.effect(path, self.run.idempotency_key, False)
            time.sleep(pause(0.002 * number))
            return mark

        return self.own(path, await self.run.step("work", work))

    async def witness(self, path, number):
        """Its argument is all that the code has seen, so the engine itself must refuse a replay that differs."""
        return await self.run.step("witness", abs, zlib.crc32(repr(self.seen).encode()), idempotent=True)

    async def failure(self, path, number):
        async def work():
            await asyncio.sleep(pause(0.002 * number))
            raise KeyError(path)

        await self.run.step("failure", work, idempotent=True)

    async def uuid(self, path, number):
        return self.run.uuid().hex

    async def now(self, path, number):
        return self.run.now().isoformat()

    async def state(self, path, number):
        return await self.run.state.task.update("count", lambda count: count + 1, default=0)

    async def sleep(self, path, number):
        for _ in range(number + 1):
            await asyncio.sleep(pause(0.005))

    async def yields(self, path, number):
        for _ in range(number**3):
            await asyncio.sleep(0)

    async def stored_sleep(self, path, number):
        await self.run.sleep(pause())

    async def thread(self, path, number):
        await asyncio.to_thread(time.sleep, pause(0.005))

    async def io(self, path, number):
        ready = asyncio.get_running_loop().create_future()
        asyncio.get_running_loop().call_later(pause(), lambda: ready.done() or ready.set_result(None))
        await ready

    async def child(self, path, number):
        return (await self.run.call("helper", "Help.")).result

    async def question(self, path, number):
        return await self.run.ask("Well?")

    # Several parts

    async def then(self, path, number, *parts):
        for each in parts:
            await (self.attempt if number else self.play)(each)

    async def gather(self, path, number, *parts):
        await asyncio.gather(*map(self.play, parts), return_exceptions=number > 1)

    async def task_group(self, path, number, *parts):
        async with asyncio.TaskGroup() as group:
            for each in parts:
                group.create_task(self.play(each))

    async def anyio_group(self, path, number, *parts):
        async with anyio.create_task_group() as group:
            for each in parts:
                group.start_soon(self.attempt, each)

    async def wait(self, path, number, *parts):
        pending = tasks = self.start(parts)
        while pending:
            timeout = 0.005 + pause() if number == 0 else None
            done, pending = await asyncio.wait(pending, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            self.see(path, [[tasks.index(each) for each in some] for some in (done, pending)])

    async def wait_all(self, path, number, *parts):
        futures = [asyncio.gather(each) if number > 1 else each for each in self.start(parts)]
        done, _ = await asyncio.wait(futures)
        return [futures.index(each) for each in (done if number > 1 else {*done})]

    async def as_completed(self, path, number, *parts):
        coroutines = (self.attempt(each) for each in parts)
        for each in asyncio.as_completed(list(coroutines) if number > 1 else coroutines):
            self.see(path, await each)

    async def race(self, path, number, *parts):
        done, pending = await asyncio.wait(tasks := self.start(parts), return_when=asyncio.FIRST_COMPLETED)
        for each in pending:
            each.cancel()
        if number:
            await asyncio.gather(*pending, return_exceptions=True)
        return tasks.index(done.pop())

    async def semaphore(self, path, number, *parts):
        room = asyncio.Semaphore(1 + number // 2)

        async def limited(node):
            await self.attempt(("io" if has_io(self.trace.seed) else "sleep", f"{node[1]}-before", 0, []))
            async with room:
                await self.attempt(node)

        await asyncio.gather(*map(limited, parts))

    async def queue(self, path, number, *parts):
        waiting = asyncio.Queue()

        async def work(name):
            while True:
                await self.attempt(await waiting.get())
                self.see(path, name)
                waiting.task_done()

        workers = [asyncio.create_task(work(name)) for name in "ab"]
        try:
            for each in parts:
                waiting.put_nowait(each)
            await waiting.join()
        finally:
            for each in workers:
                each.cancel()

    async def event(self, path, number, first, *rest):
        is_done = asyncio.Event()

        async def lead():
            try:
                await self.attempt(first)
            finally:
                is_done.set()

        async def follow(node):
            await is_done.wait()
            await self.attempt(node)

        await asyncio.gather(*map(follow, rest), lead())

    # One part

    async def wait_for(self, path, number, part):
        with suppress(TimeoutError):
            return await asyncio.wait_for(self.play(part), 0.001 + pause(0.02 * (number + 1)))

    async def timeout(self, path, number, part):
        with suppress(TimeoutError):
            async with asyncio.timeout(0.05 if number else 0.02):
                return await self.play(part)

    async def stored_timeout(self, path, number, part):
        with suppress(TimeoutError):
            return await self.run.wait_for(self.play(part), pause(0.02 * (number + 1)))

    async def cancel(self, path, number, part):
        (task,) = self.start([part])
        await (self.sleep if number else self.effect)(f"{path}-first", 2)
        task.cancel()
        await asyncio.wait([task])

    async def clean_up(self, path, number, part):
        try:
            return await self.play(part)
        finally:
            await self.play(("effect", f"{path}-finally", number, []))

    async def shield(self, path, number, part):
        return await asyncio.shield(self.attempt(part))

    async def deep(self, path, number, part):
        async def nested(depth):
            return (await asyncio.gather(nested(depth - 1)))[0] if depth else await self.play(part)

        return await nested(number * 15)

    async def body(self, path, number, part):
        async def work():
            return [path, await Code(self.world, self.run, path).play(part)]

        owner, value = await self.run.step("body", work, idempotent=True)
        return self.own(path, owner), value

    async def stray(self, path, number, part):
        self.start([part])

    async def poll(self, path, number, part):
        (task,), turns = self.start([part]), 0
        while not task.done() and turns < 3000:
            await asyncio.sleep(0)
            turns += 1
        await task
        return turns

    async def heartbeat(self, path, number, part):
        async def beat():
            for count in range(20):
                await asyncio.sleep(0.003)
                self.see(path, count)

        beating = asyncio.create_task(beat())
        try:
            return await self.play(part)
        finally:
            beating.cancel()


def agents(world):
    """A task's prompt is its seed."""
    interpreter, helper = Agent("interpreter"), Agent("helper")

    @helper.handler
    async def help(task, run):
        await asyncio.sleep(pause())
        return task.id

    @interpreter.handler
    async def interpret(task, run):
        code = Code(world, run, "")
        await code.attempt(plan(int(task.prompt)))
        code.see("end", await run.ask("Once more?"))

    return [interpreter, helper]
