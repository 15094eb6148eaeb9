"""Each backend as an agent's storage."""

import pytest

from protolink_bus import Agent, MockLLM, Run, Worker
from protolink_bus.storage import RedisStorage, StorageError
from tests.inference.scripts import call, seen, session
from tests.nats_server import free_port
from tests.storage.conftest import standalone_backends


@pytest.fixture
def settings(nats):
    return nats


def visit(run: Run) -> int:
    return run.state.conversation.update("visits", lambda n: n + 1, default=0)


@standalone_backends
async def test_a_conversation_and_its_state_outlive_the_worker(client, serve, storage):
    llm = MockLLM([call("visit"), lambda messages: messages[-1].content.split()[-1]])
    agent = Agent("host/ess", llm=llm, tools=[visit], storage=storage)
    first = await serve(agent)
    assert await client.ask(agent, "Hello.", **session()) == "1"
    await first.stop()
    await serve(agent)
    assert await client.ask(agent, "Again.", **session()) == "2" and seen(llm)[0] == "Hello."
    assert len(await client.export_conversation(agent, "s")) == 2
    assert not await client.mesh.bus.subjects(client.mesh.subjects.storage_stream, ">")
    await client.delete_conversation(agent, "s")
    assert await storage.keys() == []


async def test_a_store_that_is_not_there_stops_the_worker_at_its_start(nats):
    with pytest.raises(StorageError, match="Cannot use Redis"):
        await Worker(Agent("a", storage=RedisStorage(f"redis://127.0.0.1:{free_port()}")), **nats).start()
