"""What can be seen only from behind a backend: its files, its tables and its server."""

import asyncio
import json
import sqlite3
import ssl
import subprocess
import sys
import threading
import traceback
from contextlib import aclosing, closing

import psycopg
import pytest
import redis
from filelock import FileLock

from protolink_bus.errors import MissingExtraError, UsageError
from protolink_bus.storage import (
    JSONStorage,
    MemoryStorage,
    PostgresStorage,
    RedisStorage,
    SQLiteStorage,
    StorageError,
    connected,
    json_files,
)
from tests.storage.servers import Redis, free_port
from tests.storage.waiting import until, until_gone


def on(*names):
    return pytest.mark.parametrize("backend", names, indirect=True)


async def sql(storage, statement):
    statement = statement.format(storage.table_name)
    if isinstance(storage, SQLiteStorage):
        with closing(sqlite3.connect(storage.path, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()
    with psycopg.connect(storage._url) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


async def raw_contents(storage):
    match storage:
        case JSONStorage():
            return str(
                [*storage.folder.glob("entries/**/*"), *(f"doomed {p}" for p in storage.folder.glob("expiry/*"))]
            )
        case RedisStorage():
            with redis.from_url(storage._url) as client:
                names = client.keys(f"*{storage.namespace}*")
                return str([names, client.zrange(storage._names[1], 0, -1), client.zrange(storage._names[2], 0, -1)])
    return str(await sql(storage, "SELECT key FROM {}"))


@on("json", "sqlite", "redis", "postgres")
async def test_expired_data_is_removed_though_nobody_asks_for_it(storage, monkeypatch):
    async def swept():
        return "doomed" not in await raw_contents(storage)

    monkeypatch.setattr(connected, "SWEEP_SECONDS", 0.05)
    await storage.put("kept", b"")
    await storage.put("doomed/1", b"", ttl=3600)
    assert not await swept()
    await storage.put("doomed/1", b"", ttl=0.1)
    await until(swept)
    assert "kept" in await raw_contents(storage)


async def test_memory_lets_go_of_expired_and_replaced_data():
    storage = MemoryStorage(ttl=3600)
    for _ in range(100):
        await storage.put("kept", b"")
    await storage.put("doomed", b"", ttl=0.01)
    await until_gone(storage, "doomed")
    assert len(storage._entries) == len(storage._sorted_keys) == len(storage._deadlines) == 1


@on("json", "sqlite", "redis", "postgres")
async def test_newer_data_is_refused_and_left_alone(storage):
    await storage.put("kept", b"")
    await storage.aclose()
    match storage:
        case JSONStorage():
            (storage.folder / "protolink-storage.json").write_text('{"format": 2, "new": []}')
        case RedisStorage():
            with redis.from_url(storage._url) as client:
                client.hset(f"protolink:{{{storage.namespace}}}:meta", "format", 2)
        case _:
            await sql(storage, "UPDATE {}_format SET version = 2")
    for call in (storage.get("kept"), storage.put("kept", b""), storage.delete("kept"), storage.keys()):
        with pytest.raises(StorageError, match=r"format 2.*Upgrade"):
            await call
    assert "kept" in await raw_contents(storage)


@on("sqlite", "postgres")
async def test_a_table_of_something_else_is_left_alone(storage, open_storage):
    await storage.put("key", b"")
    other = open_storage(table_name="orders")
    await sql(other, "CREATE TABLE {} AS SELECT 7 AS id")
    with pytest.raises(StorageError, match=r"orders.* already exists"):
        await other.put("key", b"")
    assert [tuple(row) for row in await sql(other, "SELECT * FROM {}")] == [(7,)]
    assert await open_storage(table_name="select").keys() == []
    with pytest.raises(UsageError, match="table_name"):
        open_storage(table_name='x"; DROP TABLE orders; --')


@on("json")
async def test_json_files_are_readable_private_and_survive_an_editor(storage):
    revision = await storage.put("chat/1", "héllo".encode())
    [path] = storage.folder.glob("entries/*/chat.*/1.*.json")
    text = path.read_text("utf-8")
    assert json.loads(text) == {"namespace": storage.namespace, "key": "chat/1", "revision": revision, "text": "héllo"}
    assert path.stat().st_mode & 0o077 == storage.folder.stat().st_mode & 0o077 == 0

    path.write_text(text, "utf-8-sig", newline="\r\n")
    (path.parent / f"._{path.name}").write_bytes(b"\0\5")
    assert await storage.keys() == ["chat/1"]
    assert await storage.get("chat/1") == ("héllo".encode(), revision)

    path.write_text(text[:20])
    with pytest.raises(StorageError, match=f"{path.name} is damaged"):
        await storage.get("chat/1")
    await storage.delete("chat/1")
    assert await storage.keys() == []


@on("json")
async def test_json_listing_reads_only_the_files_under_the_prefix(storage, monkeypatch):
    for number in range(30):
        await storage.put(f"chat/{number % 10}/{number}", b"")
    reads, read = [], json_files._read
    monkeypatch.setattr(json_files, "_read", lambda path, kind: reads.append(path) or read(path, kind))
    assert len(await storage.keys("chat/3/")) == len(reads) == 3


@on("json", "sqlite")
async def test_waiting_for_a_lock_does_not_block_the_loop(storage):
    await storage.put("key", b"old")
    if isinstance(storage, JSONStorage):
        lock = FileLock(storage.folder / ".protolink-lock")
    else:
        lock = closing(sqlite3.connect(storage.path, isolation_level=None).execute("BEGIN IMMEDIATE").connection)
    with lock:
        put = asyncio.create_task(storage.put("key", b"new"))
        done, _ = await asyncio.wait([put], timeout=0.2)
        assert not done
    await put
    assert (await storage.get("key")).value == b"new"


@pytest.mark.parametrize(("kind", "cause"), [(SQLiteStorage, "not a database"), (JSONStorage, "Not a directory")])
async def test_a_file_of_something_else_is_named_and_left_alone(tmp_path, kind, cause):
    path = tmp_path / "notes.txt"
    path.write_text("my notes\n" * 50)
    with pytest.raises(StorageError, match=rf"notes\.txt.*{cause}"):
        await kind(path).put("key", b"")
    assert path.read_text() == "my notes\n" * 50


@pytest.mark.parametrize(("kind", "server"), [(RedisStorage, "redis_server"), (PostgresStorage, "postgres_server")])
class TestServers:
    @pytest.fixture
    def running(self, server, request):
        return request.getfixturevalue(server)

    async def test_it_carries_on_after_a_restart_with_new_revisions(self, kind, running):
        async with aclosing(kind(running.url)) as storage:
            first = await storage.put("key", b"")
            await asyncio.to_thread(running.stop)  # this Redis saves nothing
            await asyncio.to_thread(running.start)
            assert await storage.put("key", b"") > first

    async def test_it_reports_an_outage_and_recovers(self, kind, running):
        async with aclosing(kind(running.url)) as opened, aclosing(kind(running.url)) as unopened:
            await opened.keys()
            await asyncio.to_thread(running.stop)
            try:
                for storage in (opened, unopened):
                    with pytest.raises(StorageError, match=r"Cannot use \w+ at \w+://127\.0\.0\.1:\d+"):
                        await storage.get("key")
            finally:
                await asyncio.to_thread(running.start)
            revision = await opened.put("key", b"back")
            assert await unopened.get("key") == (b"back", revision)

    async def test_a_wrong_password_is_reported_but_not_shown(self, kind, running):
        storage = kind(running.url.replace("s3cret", "s3cret-typo"))
        with pytest.raises(StorageError, match="password") as caught:
            await storage.get("key")
        assert "s3cret" not in "".join(traceback.format_exception(caught.value)) + repr(storage)


@pytest.mark.parametrize(("kind", "scheme"), [(RedisStorage, "redis"), (PostgresStorage, "postgresql")])
@pytest.mark.parametrize(
    "rest",
    [
        *(f"me:{password}@127.0.0.1/0" for password in ["s3cret/x", "1/s3cret", "x@s3cret", "s3cret#x", "[s3cret"]),
        "me:s3cret",
        "127.0.0.1/0?password=x&s3cret",
    ],
)
def test_a_garbled_url_is_refused_without_its_password(kind, scheme, rest):
    with pytest.raises(UsageError, match="Percent-encode") as caught:
        kind(f"{scheme}://{rest}")
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


async def test_redis_over_tls_checks_the_certificate_and_loads_it_off_the_loop(tmp_path, monkeypatch):
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split()], cwd=tmp_path, check=True, capture_output=True)
    threads, create = set(), ssl.create_default_context
    monkeypatch.setattr(ssl, "create_default_context", lambda: threads.add(threading.current_thread()) or create())
    server = Redis(tmp_path)
    server.command[server.command.index("--port")] = "--tls-port"
    server.command += ["--port", "0", "--tls-cert-file", "cert", "--tls-key-file", "key", "--tls-auth-clients", "no"]
    server.start()
    try:
        url = server.url.replace("redis:", "rediss:")
        with pytest.raises(StorageError, match="certificate verify failed"):
            await RedisStorage(url).get("key")
        async with aclosing(RedisStorage(f"{url}?ssl_ca_certs={tmp_path}/cert")) as storage:
            revision = await storage.put("key", b"secret")
            assert await storage.get("key") == (b"secret", revision)
    finally:
        server.stop()
    assert threads
    assert threading.main_thread() not in threads


def test_a_place_that_would_be_misread_is_refused():
    with pytest.raises(UsageError, match="starts with redis://"):
        RedisStorage("localhost:6379")
    with pytest.raises(UsageError, match="database is a number"):
        RedisStorage("redis://127.0.0.1/staging")
    with pytest.raises(UsageError, match="use MemoryStorage"):
        SQLiteStorage(":memory:")


@pytest.mark.parametrize(
    ("kind", "extra", "module"), [(RedisStorage, "redis", "redis.asyncio"), (PostgresStorage, "postgres", "psycopg")]
)
async def test_a_missing_extra_says_what_to_install(kind, extra, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=rf"protolink-bus\[{extra}\]"):
        await kind(f"{extra}://127.0.0.1:{free_port()}").get("key")


def test_importing_storage_loads_no_driver():
    code = "import sys, protolink_bus.storage; print({'redis', 'psycopg', 'filelock'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
