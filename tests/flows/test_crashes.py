import asyncio
import os
import random
import uuid
from collections import Counter
from functools import partial

import pytest

from protolink_bus import AgentClient, Task
from tests.crash.faults import Crash
from tests.flows import crashing
from tests.flows.making import events, progress
from tests.processes import Workers

ROUNDS, AT_ONCE = int(os.environ.get("FLOW_ROUNDS", "4")), 4


@pytest.fixture
def settings(nats):
    return nats


@pytest.fixture
def workers(settings, tmp_path):
    with Workers(tmp_path, lease=1, **settings) as workers:
        yield workers


async def run(url, folder, build, crash):
    """What a flow gave and did on a mesh of its own, and how many commits that took."""
    settings = {"url": url, "namespace": uuid.uuid4().hex[:12]}
    with Workers(folder / settings["namespace"], lease=1, **settings) as workers:
        async with AgentClient(**settings) as client:
            first = await workers.start(build, crash)
            task_id = await client.submit("flow", "go")
            if crash.number:  # a run may make fewer commits than the last, and is then killed after its end
                ending = asyncio.create_task(client.wait(task_id))
                await asyncio.wait(
                    [ending, exited := asyncio.create_task(first.exited())], return_when="FIRST_COMPLETED"
                )
                first.kill()
                await exited
                await workers.start(build)
                await ending
            while (task := await client.wait(task_id)).requests:
                for request in task.requests:
                    await settle(client, request, workers.effects())
            visits = Counter(
                (each.type, *each.payload["path"], each.payload.get("done"))
                for each in await events(client, task_id, ("workflow.node", "workflow.progress"))
                if task.state == "completed"
            )
    outcome = (task.result, task.error, [each.name for each in task.artifacts if task.state == "completed"])
    effects = Counter((each["name"], each["result"]) for each in workers.effects())
    return (outcome, effects, visits), len((workers.folder / "commits").read_text().splitlines())


async def settle(client, request, effects):
    """As an operator would: look whether the interrupted effect happened."""
    found = [each["result"] for each in effects if each["key"] == request.idempotency_key]
    if not found:
        await client.settle(request.id, retry=True)
    elif found[0] is None:
        await client.settle(request.id, fail="it broke")
    else:
        await client.settle(request.id, result=found[0])


@pytest.mark.parametrize("round", range(ROUNDS))
async def test_a_random_flow_killed_at_a_random_commit_does_and_gives_the_same(shared_server, tmp_path, round):
    async def check(seed):
        dice, build = random.Random(seed), partial(crashing.random_flow, seed)
        expected, commits = await run(shared_server.url, tmp_path, build, Crash())
        assert expected[0][1] is None and expected[1]
        crash = Crash(dice.randint(1, commits), dice.choice(["before", "after"]))
        assert (await run(shared_server.url, tmp_path, build, crash))[0] == expected, (seed, vars(crash))

    await asyncio.gather(*map(check, range(round * AT_ONCE, (round + 1) * AT_ONCE)))


async def test_a_flow_killed_while_it_gives_up_still_fails_for_the_same_reason(shared_server, tmp_path):
    expected, commits = await run(shared_server.url, tmp_path, crashing.doomed_flow, Crash())
    assert expected[0][1] == "RuntimeError: it broke"
    crashes = (Crash(number, "after") for number in range(max(1, commits - 6), commits))
    for found, _ in await asyncio.gather(*(run(shared_server.url, tmp_path, crashing.doomed_flow, c) for c in crashes)):
        assert found == expected


async def test_a_worker_killed_in_mid_committee_runs_no_finished_branch_again(workers, client, until):
    await workers.start(crashing.inspectors, lease=30)
    flow_worker = await workers.start(crashing.committee)
    task_id = await client.submit("review", "go")
    finished = set()
    async for event in client.events(task_id):
        finished |= {event.payload["name"]} if event.type == "workflow.node.completed" else set()
        if finished >= {"lint", "quick"}:
            break
    await until(lambda: workers.effects("slow"))
    flow_worker.kill()
    await workers.start(crashing.committee)
    workers.open("slow")
    task = await client.wait(task_id)
    assert task.result == 'summary({"lint":"clean","quick":"quick(research(go))","slow":"slow(research(go))"})'
    assert sorted(workers.names()) == ["lint", "quick", "research", "slow", "summary"]
    assert [each.payload["reason"] for each in await events(client, task_id, "task.resumed")]


async def test_a_map_counts_each_item_once_across_a_crash(workers, client):
    worker = await workers.start(crashing.batch)
    task_id = await client.submit("batch", "go")
    async for event in client.events(task_id):
        if event.type == "workflow.progress" and event.payload["done"] + event.payload["failed"] == 7:
            break
    worker.kill()
    workers.open("slow")
    await workers.start(crashing.batch)
    reports = await progress(client, task_id)
    assert [done + failed for done, failed, _ in reports] == list(range(9)) and reports[-1] == (5, 3, 8)
    assert await events(client, task_id, "task.resumed")


async def test_two_branches_wait_for_approval_at_once_and_resume_separately(workers, client, until):
    worker = await workers.start(crashing.signers, linger=0)
    task_id = await client.submit("sign-off", Task.create("{}"))

    async def both():
        return len(found := await client.approvals(task_id)) == 2 and found

    requests = {each.agent: each for each in await until(both)}
    await client.approve(requests["finance"].id)
    async for event in client.events(task_id):
        if event.type == "workflow.node.completed" and event.payload["path"] == ["finance"]:
            break
    assert workers.names() == ["finance", "after finance"]
    assert [each.id for each in (await client.wait(task_id)).requests] == [requests["legal"].id]
    worker.kill()
    await workers.start(crashing.signers)
    await client.approve(requests["legal"].id)
    assert (await client.wait(task_id)).result == {"legal": "legal", "finance": "finance"}
    assert workers.names() == ["finance", "after finance", "legal", "after legal"]
