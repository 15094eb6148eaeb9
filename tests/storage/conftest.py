import tempfile
import uuid
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import pytest

from protolink_bus import AgentClient
from protolink_bus.storage import JSONStorage, MemoryStorage, PostgresStorage, RedisStorage, SQLiteStorage
from tests.storage.servers import PgBouncer, Postgres, Redis

# Each takes `request.getfixturevalue`, and gives a picklable constructor of stores in one place.
BACKENDS = {
    "memory": lambda fixture: MemoryStorage,
    "json": lambda fixture: partial(JSONStorage, fixture("tmp_path") / "state"),
    "sqlite": lambda fixture: partial(SQLiteStorage, fixture("tmp_path") / "new" / "state.db"),
    "redis": lambda fixture: partial(RedisStorage, fixture("redis_server").url),
    "postgres": lambda fixture: partial(PostgresStorage, fixture("postgres_server").url, table_name=unique_name()),
    "pgbouncer": lambda fixture: partial(PostgresStorage, fixture("pgbouncer").url, table_name=unique_name()),
}
BUSES = {
    "jetstream": lambda fixture: fixture("nats"),
    "memory-bus": lambda fixture: {"url": f"memory://{unique_name()}"},
}
# A store on the bus is its client's, and so belongs to one event loop.
standalone_backends = pytest.mark.parametrize("backend", BACKENDS, indirect=True)
# For what needs several objects or processes on the same data.
shared_backends = pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "memory"], indirect=True)


def unique_name():
    return f"t{uuid.uuid4().hex}"


def running(server_class, *more):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are closed to other users
        server = server_class(Path(folder), *more)
        server.start()
        yield server
        server.stop()


@pytest.fixture(scope="session")
def redis_server():
    yield from running(Redis)


@pytest.fixture(scope="session")
def postgres_server():
    yield from running(Postgres)


@pytest.fixture(scope="session")
def pgbouncer(postgres_server):
    yield from running(PgBouncer, postgres_server)


@pytest.fixture(params=[*BACKENDS, *BUSES])
def backend(request):
    """Makes stores in one place and namespace, new for each test. For a bus, it is the client's settings."""
    if request.param in BUSES:
        return BUSES[request.param](request.getfixturevalue)
    return partial(BACKENDS[request.param](request.getfixturevalue), namespace=unique_name())


@pytest.fixture
async def open_storage(backend):
    """Like `backend`, and closes what it made."""
    async with AsyncExitStack() as stack:
        if isinstance(backend, dict):
            client = await stack.enter_async_context(AgentClient(**backend))
            backend = partial(client.storage, namespace=unique_name())

        def make(**options):
            storage = backend(**options)
            stack.push_async_callback(storage.aclose)
            return storage

        yield make


@pytest.fixture
def storage(open_storage):
    return open_storage()
