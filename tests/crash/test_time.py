"""What a replay needs of the process that died: its timers, and the order of its sets."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from protolink_bus import Agent
from protolink_bus.errors import WaitTimeoutError
from tests.crash.checks import parked, requests, types
from tests.processes import gate, record


def sleeper():
    agent = Agent("sleeper")

    @agent.handler
    async def handle(task, run):
        await run.step("before", record, "before")
        record("asleep", at=time.time())
        await asyncio.sleep(6)
        return time.time()

    return agent


async def test_a_timer_keeps_its_due_time_through_a_crash(client, workers, until):
    async def is_noted():
        return "replay.noted" in await types(client, task_id)

    worker = await workers.start(sleeper)
    task_id = await client.submit("sleeper", "go")
    await until(is_noted)
    worker.kill()
    await workers.start(sleeper)
    woke = (await client.wait(task_id)).result
    first, again = (each["at"] for each in workers.effects("asleep"))
    assert first + 6 <= woke < again + 6
    assert len(workers.effects("before")) == 1


def cashier():
    agent = Agent("cashier")

    async def charge() -> str:
        mark = record("charge", at=time.time())
        await gate("charge")
        return mark

    async def look_up(run):
        await run.sleep(0.01)
        return await run.step("look up", str, "found")

    agent.tool(charge)
    agent.tool(name="checked", reconcile=look_up)(charge)

    @agent.handler
    async def handle(task, run):
        tool, limit = task.prompt.split()
        while True:
            with suppress(TimeoutError, WaitTimeoutError):
                return await (run if limit == "run" else asyncio).wait_for(run.tool(tool), 1.5)

    return agent


@pytest.mark.parametrize("limit", ["asyncio", "run"])
@pytest.mark.parametrize("verdict", ["result", "retry", "reconcile"])
async def test_a_deadline_waits_until_an_unknown_outcome_is_settled(client, workers, until, limit, verdict):
    worker = await workers.start(cashier)
    task_id = await client.submit("cashier", f"{'checked' if verdict == 'reconcile' else 'charge'} {limit}")
    (first,) = await until(workers.effects)
    worker.kill()
    workers.open("charge")
    await until(lambda: time.time() > first["at"] + 1.5)
    await workers.start(cashier, linger=0)
    if verdict != "reconcile":
        (request,) = (await client.wait(task_id)).requests
        await client.settle(request.id, **({"result": "found"} if verdict == "result" else {"retry": True}))
    task = await client.wait(task_id, until_end=True)
    charges = [each["mark"] for each in workers.effects()]
    assert ([task.result] == charges[1:]) if verdict == "retry" else (task.result, len(charges)) == ("found", 1)
    assert task.may_have_happened == []


MAILER = """
from protolink_bus import Agent

mailer = Agent("mailer")


def users() -> set[str]:
    return {"ann", "bob", "cy", "di", "ed", "flo", "gus"}


@mailer.handler
async def handle(task, run):
    mailed = []
    for user in await run.step("users", users) - {"gus"}:
        mailed.append(await run.step("mail", lambda: user))
        if len(mailed) == 3:
            await run.ask("Go on?")
    return mailed
"""


async def test_a_set_from_a_step_has_one_order_in_every_process(client, settings, tmp_path, until):
    def serve(hash_seed):
        names = {"NATS_URL": settings["url"], "PROTOLINK_NAMESPACE": settings["namespace"]}
        command = [sys.executable, "-m", "protolink_cli", "serve", tmp_path / "mailer.py"]
        started.append(subprocess.Popen(command, env=os.environ | names | {"PYTHONHASHSEED": hash_seed}))

    (tmp_path / "mailer.py").write_text(MAILER)
    started = []
    try:
        serve("1")
        await until(client.discover)
        await requests(client, task_id := await client.submit("mailer", "go"))
        await parked(client, task_id)
        started[0].kill()
        serve("2")
        await client.reply(task_id, "yes")
        assert sorted((await client.wait(task_id)).result) == ["ann", "bob", "cy", "di", "ed", "flo"]
    finally:
        for process in started:
            process.kill()
            process.wait()
