import tempfile
import uuid
from functools import partial
from pathlib import Path

import pytest

from protolink_bus.storage import JSONStorage, MemoryStorage, PostgresStorage, RedisStorage, SQLiteStorage
from tests.storage.servers import Postgres, Redis

# Each takes `request.getfixturevalue`, and gives a picklable constructor of stores in one place.
BACKENDS = {
    "memory": lambda fixture: MemoryStorage,
    "json": lambda fixture: partial(JSONStorage, fixture("tmp_path") / "state"),
    "sqlite": lambda fixture: partial(SQLiteStorage, fixture("tmp_path") / "new" / "state.db"),
    "redis": lambda fixture: partial(RedisStorage, fixture("redis_server").url),
    "postgres": lambda fixture: partial(PostgresStorage, fixture("postgres_server").url, table_name=unique_name()),
}
# For what needs several objects or processes on the same data.
shared_backends = pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "memory"], indirect=True)


def unique_name():
    return f"t{uuid.uuid4().hex}"


def running(server_class):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are closed to other users
        server = server_class(Path(folder))
        server.start()
        yield server
        server.stop()


@pytest.fixture(scope="session")
def redis_server():
    yield from running(Redis)


@pytest.fixture(scope="session")
def postgres_server():
    yield from running(Postgres)


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Makes stores in one place and namespace, new for each test."""
    return partial(BACKENDS[request.param](request.getfixturevalue), namespace=unique_name())


@pytest.fixture
async def open_storage(backend):
    """Like `backend`, and closes what it made."""
    made = []

    def make(**options):
        made.append(backend(**options))
        return made[-1]

    yield make
    for storage in made:
        await storage.aclose()


@pytest.fixture
def storage(open_storage):
    return open_storage()
