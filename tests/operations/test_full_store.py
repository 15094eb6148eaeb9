import asyncio
import itertools
from contextlib import AsyncExitStack, suppress

import pytest

from protolink_bus import AgentClient, Worker
from protolink_bus.errors import NotFoundError, StoreFullError
from tests.contract.mixed import clerk, echo
from tests.nats_server import NatsServer


@pytest.fixture
def small(tmp_path):
    with NatsServer(tmp_path, "jetstream { max_file_store: 1MB }") as server:
        yield server


async def fill(client):
    """Submit until not even a small task fits. Gives the accepted tasks' texts by id."""
    accepted = {}
    for size in 20_000, 1:
        with pytest.raises(StoreFullError, match="no room"):
            for number in range(10_000):
                task = echo(text := f"{number} " + "x" * size)
                accepted[await client.submit("clerk", task)] = text
        with pytest.raises(NotFoundError):
            await client.get_task(task.id)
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
