"""What a later release has stored is refused, never guessed at."""

import json

import nats
import pytest

from protolink_bus import AgentClient, Worker
from protolink_bus.data.wire import Wake
from protolink_bus.errors import BusError
from tests.contract import mixed


async def test_a_store_of_a_later_format_is_refused(server):
    async with AgentClient(server.url):
        link = await nats.connect(server.url)
    info = await link.request("$JS.API.STREAM.INFO.KV_PROTOLINK_REGISTRY", timeout=10)
    config = json.loads(info.data)["config"] | {"description": "protolink-bus, format 2"}
    await link.request("$JS.API.STREAM.UPDATE.KV_PROTOLINK_REGISTRY", json.dumps(config).encode(), timeout=10)
    await link.close()
    for connection in AgentClient(server.url), Worker(mixed.clerk(), url=server.url):
        with pytest.raises(BusError, match=r"format 2, and this release reads 1\. Upgrade"):
            await connection.__aenter__()


@pytest.mark.parametrize("entry", [b'{"format":2,"acts":[]}', b'{ "acts": [], "format": 2 }'])
async def test_a_journal_of_a_later_format_is_left_alone(server, until, caplog, entry):
    async with Worker(mixed.clerk(), url=server.url, linger=0) as worker, AgentClient(server.url) as client:
        mesh, task = client.mesh, await client.send_task("clerk", mixed.save())
        await until(lambda: not worker._running)
        stream, journal = mesh.subjects.journal_stream, mesh.subjects.journal(task.id, "clerk")
        seq = await mesh.bus.append(stream, journal, entry)
        with pytest.raises(BusError, match="format 2, and this release reads 1"):
            await client.get_task(task.id)

        await mesh.queues.wake("clerk", task.id, Wake())
        await until(lambda: "format 2" in caplog.text)
        assert await client.ask("clerk", mixed.echo("hi")) == "hi"
        assert (await mesh.bus.last(stream, journal)).seq == seq
        assert await mesh.bus.last(mesh.subjects.tasks_stream, "protolink.v1.tasks.clerk~signals.wake.>")
