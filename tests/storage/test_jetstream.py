"""What can be seen only from behind the store on the bus."""

import pytest

from protolink_bus import AgentClient
from protolink_bus.errors import ConflictError, PermissionDeniedError
from protolink_bus.storage.jetstream import JetStreamStorage
from tests.nats_server import NatsServer
from tests.storage.waiting import until_gone

BIG = bytes(1_500_000)


async def held(client):
    """How many subjects of keys, and how many objects."""
    bus, subjects = client.mesh.bus, client.mesh.subjects
    keys, objects = (subjects.storage_stream, ">"), (subjects.objects_stream, "$O.*.M.>")
    return len(await bus.subjects(*keys)), len(await bus.subjects(*objects))


async def test_a_value_that_is_replaced_refused_or_deleted_leaves_nothing(client):
    storage = client.storage("files")
    await storage.put("key", BIG)
    await storage.put("key", BIG + b"!")
    with pytest.raises(ConflictError):
        await storage.put("key", BIG, expected=0)
    assert await held(client) == (1, 1) and (await storage.get("key")).value == BIG + b"!"
    await storage.delete("key")
    assert await held(client) == (0, 0)


async def test_expired_values_are_swept_though_nobody_asks_for_them(client):
    storage = client.storage("cache", ttl=0.01)
    for number in range(100):
        await storage.put(f"doomed/{number}", BIG if number == 99 else b"")
    await until_gone(storage, "doomed/99")
    await client.mesh.bus.append(client.mesh.subjects.storage_stream, storage._subject("junk"), b"not ours")
    for _ in range(50):
        await storage.put("kept", b"", ttl=3600)
    assert await held(client) == (2, 0)


async def test_a_permission_limits_writes_to_one_agents_keys(tmp_path):
    allowed = ["$KV.PROTOLINK_STORAGE.agents.ann.>", "$JS.API.STREAM.INFO.*", "$JS.API.STREAM.MSG.GET.*"]
    allowed += ["$JS.API.DIRECT.GET.*"]
    config = f"""authorization {{ users: [
        {{user: admin, password: a}}, {{user: ann, password: b, permissions: {{publish: {allowed}}}}}
    ] }}"""
    with NatsServer(tmp_path, config) as server:
        async with (
            AgentClient(server.url, user="admin", password="a"),
            AgentClient(server.url, user="ann", password="b") as client,
        ):
            own = JetStreamStorage.of_agent(client.mesh, "ann")
            await own.put("a/key", b"1")
            await own.delete("a/key")
            assert await own.keys() == []
            await own.put("a/key", b"2", expected=0)
            for other in JetStreamStorage.of_agent(client.mesh, "ann.a"), client.storage("ann"):
                with pytest.raises(PermissionDeniedError):
                    await other.put("key", b"no")
