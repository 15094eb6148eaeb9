"""The code of release 0.1.0, from the repository's history, never takes an edit for a plain approval."""

import asyncio
import io
import os
import subprocess
import sys
import tarfile
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from protolink_bus import Task
from protolink_bus.errors import UsageError
from tests.crash.checks import drained, parked

RELEASE = "5c1be60"
BANK = """
from protolink_bus import Agent, CapabilityPolicy
from protolink_bus.errors import OutcomeUnknownError

bank = Agent("bank", policy=CapabilityPolicy({"money": "require_approval"}))

@bank.tool(capabilities=["money"])
async def refund(amount: int) -> int:
    if amount == 200:
        raise OutcomeUnknownError("The line went dead.")
    return amount
"""
SERVE = """
import asyncio, sys, protolink_bus
assert not hasattr(protolink_bus, "RequireApproval")

async def main():
    async with protolink_bus.Worker(bank, url=sys.argv[1], namespace=sys.argv[2]):
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


@pytest.fixture
def settings(nats):
    return nats


@pytest.fixture
def old_worker(tmp_path, settings):
    archive = subprocess.run(
        ["git", "archive", RELEASE, "protolink_bus"], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip("This checkout has no history.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path, filter="data")

    @asynccontextmanager
    async def old_worker():
        pipes, env = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, os.environ | {"PYTHONPATH": str(tmp_path)}
        command = sys.executable, "-c", BANK + SERVE, settings["url"], settings["namespace"]
        process = await asyncio.create_subprocess_exec(*command, cwd=tmp_path, env=env, **pipes)
        try:
            assert await process.stdout.readline() == b"ready\n"
            yield
        finally:
            process.stdin.close()
            await process.wait()

    return old_worker


def bank():
    exec(BANK, found := {})
    return found["bank"]


async def test_its_request_cannot_be_edited_and_can_be_approved(old_worker, serve, client):
    async with old_worker():
        task = await client.send_task("bank", Task.create_tool_call("refund", {"amount": 500}))
        with pytest.raises(UsageError, match=r"release 0\.1\.0"):
            await client.approve(task.id, args={"amount": 100})
    await serve(bank())
    await client.approve(task.id)
    assert (await client.wait(task.id)).result == 500


async def test_its_worker_drops_an_edit_and_the_request_stays_open(old_worker, serve, client):
    worker = await serve(bank())
    task = await client.send_task("bank", Task.create_tool_call("refund", {"amount": 500}))
    await worker.stop()
    async with old_worker():
        await client.approve(task.id, args={"amount": 100})
        await drained(client)
        assert await client.inbox() == task.requests


async def test_its_worker_does_not_run_a_call_whose_edit_is_recorded(old_worker, serve, client):
    worker = await serve(bank(), linger=0)
    task = await client.send_task("bank", Task.create_tool_call("refund", {"amount": 500}))
    await client.approve(task.id, args={"amount": 200})
    (unknown,) = (await client.wait(task.id)).requests
    await parked(client, task.id)
    await worker.stop()
    async with old_worker():
        await client.settle(unknown.id, retry=True)
        assert (await client.wait(task.id)).state == "failed"
