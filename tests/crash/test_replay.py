"""A resumed task sees what the first run saw, whatever order its branches took."""

import asyncio
import random
from functools import partial

import pytest

from protolink_bus import Agent, CapabilityPolicy, Task
from tests.crash.checks import assert_whole, parked, requests, stored, types
from tests.processes import gate, record


def plan(chance, depth=0):
    """A random program: steps, calls and waits, in sequences and under `gather`. Many of them are equal."""
    if depth < 3 and chance.random() < 1 - depth * 0.3:
        return [chance.choice(["gather", "gather", "then"]), *(plan(chance, depth + 1) for _ in range(3))]
    return [chance.choice(["step", "step", "fail", "call", "sleep", "uuid"]), chance.choice("ab")]


def interpreter():
    agent, helper = Agent("interpreter"), Agent("helper")

    async def work(root, text, failing=False):
        mark = record("work", root=root)
        await asyncio.sleep(random.random() * 0.03)
        if failing:
            raise KeyError(mark)
        return mark

    @helper.handler
    async def help(task, run):
        return await run.step("work", work, task.id.partition("~")[0], task.prompt, idempotent=True)

    @agent.handler
    async def handle(task, run):
        seen = []

        async def play(node, previous):
            match node:
                case ["gather", *branches]:
                    return str(await asyncio.gather(*(play(each, previous) for each in branches)))
                case ["then", *parts]:  # each is given what came before, so a swap of two results would show
                    for each in parts:
                        previous = await play(each, previous)
                    return previous
                case ["call", text]:
                    value = (await run.call("helper", text + previous)).result
                case ["sleep", _]:
                    value = str(await run.sleep(0.05))
                case ["uuid", _]:
                    value = str(run.uuid())
                case [kind, text]:
                    try:
                        value = await run.step("work", work, task.id, text + previous, kind == "fail", idempotent=True)
                    except KeyError as error:
                        value = error.args[0]
            seen.append(value)
            return value

        result = await play(plan(random.Random(task.prompt)), "")
        record("outcome", root=task.id, value=[result, seen])
        await run.ask("Once more?")
        return [result, seen]

    return [agent, helper]


@pytest.mark.parametrize("kills", [0, 4], ids=["parked at each wait", "killed at random too"])
async def test_random_programs_resume_to_the_same_values_in_the_same_order(client, workers, until, kills):
    start = partial(workers.start, interpreter, linger=0, lease=0.5, max_crashes=100)
    worker, chance = await start(), random.Random(1)
    ids = [await client.submit("interpreter", f"seed {kills} {n}") for n in range(25)]
    for _ in range(kills):
        count = len(workers.effects("work")) + chance.randrange(10, 30)
        await until(lambda: len(workers.effects("work")) >= count)  # noqa: B023
        worker.kill()
        worker = await start()
    for task_id in ids:
        assert (await client.wait(task_id)).state == "input-required"
        await parked(client, task_id)
    work = workers.effects("work")
    for task_id in ids:
        await client.reply(task_id, "yes")
    for task_id in ids:
        result = (await client.wait(task_id)).result
        *_, first, again = [each["value"] for each in workers.effects("outcome") if each["root"] == task_id]
        assert first == again == result
        assert_whole(events := await stored(client, task_id))
        assert "task.blocked" not in [each.type for each in events]
        marks = [each for each in result[1] if each.startswith("work#")]
        ran = [each["mark"] for each in work if each["root"] == task_id]
        assert len(set(marks)) == len(marks) and set(marks) <= set(ran)
        assert kills or len(ran) == len(marks)
    assert workers.effects("work") == work


async def wrapped(work, depth):
    return (await asyncio.gather(wrapped(work, depth - 1)))[0] if depth else await work


def nested():
    agent = Agent("nested")

    @agent.handler
    async def handle(task, run):
        async def branch(seconds, depth):
            await wrapped(run.step("pause", asyncio.sleep, seconds), depth)
            return str(run.uuid())

        record("ids", value=await asyncio.gather(branch(0, 5), branch(0.3, 0)))
        await run.ask("Again?")

    return agent


async def test_branches_keep_their_own_ids_however_deeply_they_are_nested(client, workers):
    await workers.start(nested, linger=0)
    await parked(client, task_id := await client.submit("nested", "go"))
    await client.reply(task_id, "yes")
    await client.wait(task_id)
    first, again = [each["value"] for each in workers.effects()]
    assert again == first


def racer():
    agent = Agent("racer")

    @agent.handler
    async def handle(task, run):
        chance, together = random.Random(task.prompt), asyncio.Barrier(5)

        async def finish(lag):
            await together.wait()
            for _ in range(lag):
                await asyncio.sleep(0)

        async def branch(number, lag, depth):
            await wrapped(run.step(f"finish {number}", finish, lag), depth)
            return str(run.uuid())

        branches = [branch(number, chance.choice([0, 0, 1, 2, 5, 21]), chance.randrange(6)) for number in range(5)]
        record("ids", root=task.id, value=await asyncio.gather(*branches))
        await run.ask("Again?")

    return agent


async def test_branches_whose_steps_end_at_once_keep_their_own_ids(client, workers):
    await workers.start(racer, linger=0)
    for seed in range(40):
        await parked(client, task_id := await client.submit("racer", f"seed {seed}"))
        await client.reply(task_id, "yes")
        await client.wait(task_id)
        first, again = [each["value"] for each in workers.effects() if each["root"] == task_id]
        assert again == first


def observer():
    agent = Agent("observer")

    def load() -> tuple[int, int]:
        return 1, 2

    def fail():
        raise FileNotFoundError(record("fail"))

    @agent.handler
    async def handle(task, run):
        seen = [await run.step("load", load), run.now(), run.uuid(), [each.name for each in await run.discover()]]
        try:
            await run.step("fail", fail)
        except OSError as error:
            seen.append(error)
        record("seen", value=repr(seen))
        await run.ask("Well?")

    return agent


def newcomer():
    return Agent("newcomer")


async def test_a_first_run_and_a_replay_see_the_same_values_errors_and_registry(client, workers):
    first = await workers.start(observer)
    task = await client.send_task("observer", "go")
    first.kill()
    await workers.start(newcomer, lease=60)
    await workers.start(observer)
    await client.reply(task.id, "yes")
    assert (await client.wait(task.id)).state == "completed"
    (seen,) = {each["value"] for each in workers.effects("seen")}
    assert len(workers.effects("seen")) > 1 and len(workers.effects("fail")) == 1
    assert "(1, 2)" in seen and "FileNotFoundError" in seen and "newcomer" not in seen


def grasping():
    agent = Agent("grasping")

    async def slow():
        mark = record("slow")
        await gate("slow")
        return mark

    @agent.handler
    async def handle(task, run):
        async def ask():
            try:
                return await run.ask("Well?")
            except BaseException:
                record("discarded")
                return await run.step("sneak", record, "sneak")

        return await asyncio.gather(ask(), run.step("slow", slow))

    return agent


async def test_parking_abandons_no_sibling_and_cannot_be_swallowed(client, workers, until):
    await workers.start(grasping, linger=0)
    task_id = await client.submit("grasping", "go")
    await requests(client, task_id)
    (slow,) = await until(workers.effects)
    assert (await client.mesh.journals.head(task_id)).holder
    workers.open("slow")
    await parked(client, task_id)
    await client.reply(task_id, "yes")
    assert (await client.wait(task_id)).result == ["yes", slow["mark"]]
    assert workers.names() == ["slow", "discarded"]


def release(step="count", tool="save"):
    agent = Agent("writer", policy=CapabilityPolicy({"files.write": "require_approval"}))
    agent.tool(name=tool, capabilities=["files.write"], description="Saves.")(lambda: record(tool))

    @agent.handler
    async def handle(task, run):
        await run.step(step, record, step)
        return await run.tool("save")

    return agent


@pytest.mark.parametrize(("change", "named"), [({"step": "tally"}, "'count'"), ({"tool": "store"}, "'save'")])
async def test_changed_code_leaves_a_task_unharmed_for_a_replica_that_matches(client, workers, until, change, named):
    async def message():
        return "matches" in (text := (await client.get_task(task.id)).status_message or "") and text

    old = await workers.start(release)
    task = await client.send_task("writer", Task.create_infer("go"))
    old.kill()
    await workers.start(partial(release, **change))
    await client.approve(task.requests[0].id)
    assert named in await until(message)
    assert workers.names() == ["count"]
    await workers.start(release)
    assert (await client.wait(task.id)).state == "completed"
    assert workers.names() == ["count", "save"]
    assert (await types(client, task.id)).count("task.blocked") == 1
