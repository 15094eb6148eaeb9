import asyncio
import os
import shutil
from asyncio.subprocess import PIPE
from pathlib import Path

import pytest

from protolink_bus import Agent, AgentClient, Worker
from tests.contract import mixed

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js with npm")


@pytest.fixture
async def node(nats):
    odd = Agent("größe 1.0🙂")

    @odd.handler
    async def big(task, run):
        return mixed.BIG

    async def node(*arguments):
        assert (ROOT / "examples/node/node_modules").exists(), "`make test` installs what this needs"
        environment = os.environ | {"NATS_URL": nats["url"], "PROTOLINK_NAMESPACE": nats["namespace"]}
        script = ROOT / "examples/node/submit.js"
        process = await asyncio.create_subprocess_exec(
            "node", script, *arguments, env=environment, stdout=PIPE, stderr=PIPE
        )
        out, err = await process.communicate()
        return process.returncode, out.decode().strip(), err.decode().splitlines()

    async with Worker(mixed.clerk(), mixed.thinker(), mixed.broken(), odd, **nats):
        yield node


async def test_it_submits_a_task_and_sees_the_events_that_python_sees(node, nats):
    status, answer, lines = await node("thinker", "Greet.", "sitzung ü")
    assert (status, answer) == (0, "The clerk said hi.")
    async with AgentClient(**nats) as client:
        [task] = await client.list_tasks(session_id="sitzung ü")
        assert lines == [f"{each.agent_name} {each.sequence} {each.type}" async for each in client.events(task.id)]


async def test_it_encodes_a_name_and_reads_a_large_answer(node):
    assert (await node("größe 1.0🙂", "Go."))[:2] == (0, mixed.BIG)


@pytest.mark.parametrize(("agent", "cause"), [("broken", "The model is away."), ("nobody", "No agent named nobody")])
async def test_it_says_why_there_is_no_answer(node, agent, cause):
    status, answer, lines = await node(agent, "Go.")
    assert (status, answer) == (1, "")
    assert cause in lines[-1]
