import asyncio
import os
import uuid
from contextlib import AsyncExitStack

import pytest

from protolink_bus import AgentClient, Worker
from protolink_bus.bus import memory
from tests.nats_server import NatsServer

# Or these frameworks would call their makers.
os.environ.update(PYDANTIC_AI_NO_VERSION_CHECK="1", OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false")


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    with NatsServer(tmp_path_factory.mktemp("nats")) as server:
        yield server


@pytest.fixture
def server(tmp_path):
    """A server of the test's own, which it may kill."""
    with NatsServer(tmp_path / "nats") as server:
        yield server


@pytest.fixture
def nats(shared_server):
    """The settings of an empty mesh on the shared server."""
    return {"url": shared_server.url, "namespace": uuid.uuid4().hex[:12]}


@pytest.fixture(params=["memory", "nats"])
def settings(request):
    """The settings of an empty mesh, once on each bus."""
    if request.param == "nats":
        yield request.getfixturevalue("nats")
    else:
        yield {"url": (url := f"memory://{uuid.uuid4().hex}")}
        memory.forget(url)


@pytest.fixture
async def client(settings):
    async with AgentClient(**settings) as client:
        yield client


@pytest.fixture
async def serve(settings):
    """`await serve(*agents, **settings)` starts a worker in this process, and the test's end stops it."""
    async with AsyncExitStack() as stack:

        async def serve(*agents, **options):
            return await stack.enter_async_context(Worker(*agents, **{**settings, "drain_timeout": 0.2, **options}))

        yield serve


@pytest.fixture
def until():
    """`await until(condition)` gives the first true value of a sync or async function."""

    async def until(condition, timeout=30):
        async with asyncio.timeout(timeout):
            while True:
                value = condition()
                if value := await value if asyncio.iscoroutine(value) else value:
                    return value
                await asyncio.sleep(0.01)

    return until


@pytest.fixture
def no_proxy_variables(monkeypatch):
    for name in "http_proxy", "https_proxy", "all_proxy", "no_proxy":
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
