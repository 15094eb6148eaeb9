"""This release and 0.1.0 on one mesh, as during an upgrade."""

import asyncio
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from protolink_bus import AgentClient, Worker
from tests.crash.checks import drained, parked, queued, requests

ROOT = Path(__file__).parents[2]
AGENTS = """
from protolink_bus import Agent

desk, clerk = Agent("desk"), Agent("clerk")

@desk.handler
async def lead(task, run):
    await run.sleep(0.2)
    return (await run.call("clerk", task.prompt)).result

@clerk.handler
async def ask(task, run):
    return await run.ask(task.prompt)
"""
SERVE = """
import asyncio, sys
from protolink_bus import Worker

async def main():
    await (worker := Worker(*(globals()[name] for name in sys.argv[2:]), url=sys.argv[1], linger=0)).start()
    print("up", flush=True)
    await worker.serve()

asyncio.run(main())
"""
CALL = """
import asyncio, sys
from protolink_bus import AgentClient

async def main():
    async with AgentClient(sys.argv[1]) as client:
        for request in await client.inbox():
            await client.reply(request.id, "old")
        print(await client.submit("desk", "Well?"))

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("0.1.0")
    archive = subprocess.run(["git", "archive", "5c1be60", "protolink_bus"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout has no history")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder


@contextmanager
def old(release, code, *args):
    command, environment = [sys.executable, "-c", AGENTS + code, *args], os.environ | {"PYTHONPATH": str(release)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=release, env=environment, **pipes) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()
        assert "junk" not in process.communicate()[1]


def new(*names):
    exec(AGENTS, found := {})
    return [found[name] for name in names]


async def round_trips(client, count=8):
    ids = [await client.submit("desk", "Well?") for _ in range(count)]
    for request in await requests(client, count=count):
        await client.reply(request.id, "yes")
    assert {(await client.wait(id, timeout=30)).result for id in ids} == {"yes"}


async def test_each_stage_of_an_upgrade_serves_all_tasks(server, release):
    async with AgentClient(server.url) as client, asyncio.timeout(100):
        with old(release, SERVE, server.url, "desk", "clerk"):
            await round_trips(client)
            async with Worker(*new("clerk"), url=server.url, linger=0):
                await round_trips(client)
                async with Worker(*new("desk"), url=server.url, linger=0):
                    await round_trips(client)
                    with old(release, SERVE, server.url, "clerk"):  # an old one that is restarted meanwhile
                        await round_trips(client)
                    left = await client.send_task("desk", "Well?")
            await client.reply(left.id, "yes")  # the old one is all that is left
            assert (await client.wait(left.id)).result == "yes"
        async with Worker(*new("desk", "clerk"), url=server.url, linger=0):
            await round_trips(client)
            await drained(client)


async def test_what_the_old_release_has_queued_is_served(server, release):
    async with AgentClient(server.url) as client, asyncio.timeout(100):
        with old(release, SERVE, server.url, "desk", "clerk"):
            waiting = await client.send_task("desk", "Well?")
        with old(release, CALL, server.url) as queued_id:
            pass
        async with Worker(*new("desk", "clerk"), url=server.url, linger=0):
            assert (await client.wait(waiting.id, until_end=True)).result == "old"
            await requests(client, queued_id)
            with old(release, CALL, server.url):  # an old client answers a new worker
                assert (await client.wait(queued_id, until_end=True)).result == "old"


async def test_the_old_release_drops_no_signal_that_it_cannot_read(server, release):
    async with AgentClient(server.url) as client, asyncio.timeout(100):
        async with Worker(*new("desk", "clerk"), url=server.url, linger=0):
            task = await client.send_task("clerk", "Well?")
            await parked(client, task.id)
        await client.reply(task.id, "yes")
        with old(release, SERVE, server.url, "desk", "clerk"):
            await round_trips(client, 1)
        assert [each for each in await queued(client) if "~signals.input" in each]
        async with Worker(*new("clerk"), url=server.url):
            assert (await client.wait(task.id)).result == "yes"
