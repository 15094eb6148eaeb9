import asyncio
import itertools
import signal
from collections import Counter
from contextlib import AsyncExitStack, ExitStack

import pytest

from protolink_bus import Agent, AgentClient, Budget, CapabilityPolicy, Task, Worker
from protolink_bus.errors import BusError
from tests.operations.cluster import VERSION, running

SOUND = VERSION >= (2, 10, 27)
sound = pytest.mark.skipif(not SOUND, reason="a cluster needs nats-server 2.10.27 or later")


@pytest.fixture
def cluster(tmp_path):
    with running(tmp_path) as cluster:
        yield cluster


@pytest.mark.skipif(SOUND, reason="needs a nats-server older than 2.10.27")
async def test_an_old_cluster_is_refused(cluster):
    for connection in Worker(Agent("a"), url=cluster.url), AgentClient(cluster.url):
        with pytest.raises(BusError, match=r"needs nats-server 2\.10\.27"):
            await connection.__aenter__()
    assert cluster.streams_on("a") == {}


@sound
async def test_streams_and_queues_are_replicated_by_default(cluster):
    url = cluster.servers["a"].url
    workers = [Worker(Agent("a"), url=url) for _ in range(3)]
    await asyncio.gather(*(worker.start() for worker in workers))  # they race to make the streams
    await asyncio.gather(*(worker.stop() for worker in workers))
    for name in cluster.servers:
        streams = cluster.streams_on(name)
        assert [each["config"]["num_replicas"] for each in streams.values()] == [3] * 6
        assert len(streams["PROTOLINK_TASKS"]["consumer_detail"]) == 2


def shop(effects):
    front, bank = Agent("front"), Agent("bank", policy=CapabilityPolicy({"money": "require_approval"}))

    @bank.tool(capabilities=["money"])
    async def pay(order: str) -> str:
        effects[f"pay {order}"] += 1
        await asyncio.sleep(0.05)
        return order

    async def ship(order):
        effects[f"ship {order}"] += 1
        await asyncio.sleep(0.05)

    @front.handler
    async def sell(task, run):
        paid = await run.call("bank", Task.create_tool_call("pay", {"order": task.prompt}))
        await run.step("ship", ship, task.prompt)
        return paid.result

    return front, bank


async def work_through(cluster, leader_of, how, until):
    """Callers keep ordering while a server is lost. Each server has a worker and a client connected to it."""
    effects, done, followed, numbers, stop = Counter(), [], [], itertools.count(), asyncio.Event()

    async def order(client, session=None):
        name = f"n{next(numbers)}"
        task = Task.create_infer(name, id=name if session else "", session_id=session, budget=Budget(max_steps=3))
        assert await client.ask("front", task) == name
        done.append(name)

    async def keep_ordering(client, session):
        while not stop.is_set():
            await order(client, session)

    async def follow(client):
        async for event in client.stored_events():
            followed.append(event)

    async def connect(url):
        return await stack.enter_async_context(AgentClient(url, approval_handler=lambda request: True))

    async def progress():
        goal = len(done) + 12
        await until(lambda: len(done) >= goal, 120)

    async with AsyncExitStack() as stack, asyncio.TaskGroup() as group:
        clients = {name: await connect(server.url) for name, server in cluster.servers.items()}
        for server, linger in zip(cluster.servers.values(), (0, 2, 2), strict=True):
            await stack.enter_async_context(Worker(*shop(effects), url=server.url, linger=linger))
        victim = cluster.leader(leader_of)
        follower = group.create_task(follow(clients[victim]))
        callers = [group.create_task(keep_ordering(each, talk)) for each in clients.values() for talk in ("s", None)]
        await progress()
        cluster.servers[victim].process.send_signal(how)
        await order(await connect(cluster.url))  # a newcomer, during the election
        await progress()
        stop.set()
        await asyncio.wait(callers)
        await until(lambda: sum(each.final for each in followed) == 2 * len(done))
        follower.cancel()
    assert effects == {f"{effect} {name}": 1 for name in done for effect in ("pay", "ship")}
    assert not [each for each in followed if each.type == "outcome.unknown"]
    counts = Counter()
    for event in followed:
        counts[event.task_id] += 1
        assert event.sequence == counts[event.task_id]


@sound
@pytest.mark.timeout(300)
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "fallen silent"])
async def test_work_goes_on_when_a_leader_is_lost(tmp_path, until, how):
    """A cluster for each kind of leader, side by side, since most of the time goes on waiting for elections."""
    with ExitStack() as stack:
        clusters = {of: stack.enter_context(running(tmp_path / of)) for of in ("journal", "queue", "cluster")}
        async with asyncio.TaskGroup() as group:
            for of, cluster in clusters.items():
                group.create_task(work_through(cluster, of, how, until))
