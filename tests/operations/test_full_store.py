import asyncio
import itertools
from contextlib import AsyncExitStack, ExitStack, suppress

import pytest

from protolink_bus import Agent, AgentClient, Task, Worker
from protolink_bus.doctor import diagnose
from protolink_bus.errors import NotFoundError, StoreFullError
from tests.contract.mixed import clerk, echo
from tests.nats_server import NatsServer
from tests.operations.cluster import VERSION, Cluster


@pytest.fixture
def small(tmp_path):
    with NatsServer(tmp_path, "jetstream { max_file_store: 1MB }") as server:
        yield server


async def fill(client):
    """Submit until not even a small task fits, as a client that keeps no margin. Gives the tasks' texts by id."""
    accepted, room = {}, client.mesh.room
    room.take = lambda size: True
    for size in 20_000, 1:
        with pytest.raises(StoreFullError, match="no room"):
            for number in range(10_000):
                task = echo(text := f"{number} " + "x" * size)
                accepted[await client.submit("clerk", task)] = text
        with pytest.raises(NotFoundError):
            await client.get_task(task.id)
    del room.take
    return accepted


async def test_a_full_store_refuses_new_work_and_keeps_the_old_until_it_has_room(small):
    async with AgentClient(small.url) as client:
        async with Worker(clerk(), url=small.url):
            pass
        accepted = await fill(client)
        assert len(accepted) > 20
        assert {(await client.get_task(id)).state for id in accepted} == {"submitted"}

        (small.folder / "nats.conf").write_text("jetstream { max_file_store: 100MB }")
        small.restart()
        async with Worker(clerk(), url=small.url):
            assert {id: (await client.wait(id)).result for id in accepted} == accepted
            assert await client.ask("clerk", echo("new")) == "new"


LIMITED = "accounts { A { jetstream { max_file: 4MB %s }, users: [{user: a, password: secret-a}] } }\nno_auth_user: a"


@pytest.mark.parametrize(
    ("config", "settings", "size"),
    [
        ("jetstream { max_file_store: 4MB }", {}, 20_000),
        ("jetstream { max_file_store: 2MB }", {}, 1),
        ("jetstream { max_file_store: 4MB }\nmax_payload: 16KB", {}, 60_000),
        (LIMITED % "", {}, 20_000),
        (LIMITED % ", max_bytes_required: true", {}, 5000),
        ("", {"max_bytes": 4_000_000}, 20_000),
    ],
    ids=["server", "small tasks", "large bodies", "account", "required sizes", "max_bytes"],
)
async def test_all_that_a_store_has_accepted_can_finish(tmp_path, config, settings, size):
    with NatsServer(tmp_path, config) as server:
        await fill_and_drain({"url": server.url, **settings}, size)


@pytest.mark.skipif(VERSION < (2, 10, 27), reason="no cluster on this server")
async def test_all_that_a_cluster_has_accepted_can_finish(tmp_path):
    cluster = Cluster(tmp_path, "jetstream { max_file_store: 8MB }")
    with ExitStack() as stack:
        for server in cluster.servers.values():
            stack.enter_context(server)
        await asyncio.to_thread(cluster.wait_until_whole)
        await fill_and_drain({"url": cluster.url}, 20_000)


async def test_trees_that_store_far_more_than_was_guessed_drain_too(tmp_path, until):
    agent, ended = Agent("fan"), []

    @agent.handler
    async def handle(task, run):
        if task.prompt == "root":
            await asyncio.gather(*(run.call("fan", f"child {number}") for number in range(5)))
            await run.step("note", ended.append, task.id)

    with NatsServer(tmp_path, "jetstream { max_file_store: 1MB }") as server:
        async with Worker(agent, url=server.url):
            pass
        async with AgentClient(server.url) as client:
            accepted = []
            with pytest.raises(StoreFullError):
                for _ in range(10_000):
                    accepted.append(await client.submit("fan", "root"))
            assert "problem" in {each.status for each in await diagnose(url=server.url) if each.check == "limits"}

            async def all_are_done_or_counted():
                return ended and await client.queue_depth("fan") == len(accepted) - len(ended) > 0

            async with Worker(agent, url=server.url, lease=2):
                await until(all_are_done_or_counted)
            async with Worker(agent, url=server.url, retention=0.5):
                await until(lambda: len(ended) == len(accepted), 100)
    assert sorted(ended) == sorted(accepted)


async def fill_and_drain(settings, size):
    """Nothing expires meanwhile."""
    async with Worker(clerk(), **settings):
        pass
    async with AgentClient(**settings) as client:
        accepted = []
        with pytest.raises(StoreFullError, match="kept for the tasks that it has accepted"):
            for _ in range(10_000):
                accepted.append(await client.submit("clerk", Task.create_tool_call("count", {"text": "x" * size})))
        assert len(accepted) >= 10
        assert (await client.cancel_task(accepted.pop())).state == "canceled"
        (counter := Agent("clerk")).tool(lambda text: len(text), name="count")
        async with Worker(counter, **settings), asyncio.timeout(60):
            assert {(await client.wait(id)).result for id in accepted} == {size}
        assert [event async for event in client.consume("audit", follow=False)]
        assert await client.consumers() != {"audit": "0.0"}


@pytest.mark.parametrize("worker", ["running", "started later"])
async def test_expiry_makes_room_in_a_full_store(small, until, worker):
    """Though a worker can then store neither its card nor its heartbeat."""
    settings = {"url": small.url, "lease": 1, "drain_timeout": 0.1}
    async with AgentClient(small.url) as client, AsyncExitStack() as stack:
        first = await stack.enter_async_context(Worker(clerk(), **settings, retention=0.2))
        mesh = client.mesh
        await mesh.cursors.save("slow", "0.0")  # a named consumer that is behind holds every tree back
        for _ in range(8):
            await client.ask("clerk", echo("x" * 20_000))
        if worker == "started later":
            await first.stop()
        with pytest.raises(StoreFullError):
            for number in itertools.count():
                await client.storage("ballast").put(str(number), b"x" * 5000)
        with pytest.raises(StoreFullError):
            for number in itertools.count():
                await client.storage("crumbs").put(str(number), b"x")

        async def unheard():
            return not await client.discover()

        async def accepted():
            with suppress(StoreFullError):
                return await client.submit("clerk", echo("new"))

        await until(unheard)
        await client.remove_consumer("slow")
        if worker == "started later":
            async with asyncio.timeout(15):
                await stack.enter_async_context(Worker(clerk(), **settings, retention=0.2))
        assert await until(accepted, 15)
