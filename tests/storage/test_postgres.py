"""The URLs that hosts of Postgres hand out, and connections that go wrong."""

import asyncio
import socket
from contextlib import aclosing

import psycopg
import pytest

from protolink_bus.storage import PostgresStorage, StorageError, postgres_pool
from tests.storage.conftest import unique_name
from tests.storage.waiting import until


@pytest.fixture
def admin(postgres_server):
    with psycopg.connect(postgres_server.url, autocommit=True) as connection:
        yield connection


def opened(url):
    return aclosing(PostgresStorage(url, table_name=unique_name()))


@pytest.mark.parametrize(
    "options",
    [
        "sslmode=require&channel_binding=require",
        "sslmode=verify-full&sslrootcert={certificate}",
        "connect_timeout=5&keepalives=1&keepalives_idle=30&keepalives_interval=10&keepalives_count=3",
        "gssencmode=disable&sslsni=1&tcp_user_timeout=9000&client_encoding=LATIN1",
        "target_session_attrs=read-write&hostaddr=127.0.0.1&fallback_application_name=shop",
    ],
)
async def test_libpqs_options_are_taken(postgres_server, options):
    async with opened(f"{postgres_server.url}?{options.format(certificate=postgres_server.certificate)}") as storage:
        revision = await storage.put("ключ", b"\0\xff")
        assert await storage.get("ключ") == (b"\0\xff", revision)


async def test_options_have_their_effect(postgres_server, admin):
    admin.execute(f"CREATE SCHEMA {(name := unique_name())}")
    async with opened(f"{postgres_server.url}?application_name={name}&options=-c%20search_path%3D{name}") as storage:
        await storage.put("key", b"value")
        assert admin.execute(f"SELECT value FROM {name}.{storage.table_name}").fetchall() == [(b"value",)]
        assert admin.execute("SELECT FROM pg_stat_activity WHERE application_name = %s", [name]).rowcount


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("sslmode=disable&channel_binding=require", "channel binding"),
        ("target_session_attrs=standby", "standby"),
        ("sslmdoe=require", 'parameter: "sslmdoe"'),
        ("connect_timeout=soon", "connect_timeout"),
        ("password=s3cret%zz", "percent-encoded"),
    ],
)
async def test_an_option_that_cannot_be_met_is_named(postgres_server, options, cause):
    with pytest.raises(StorageError, match=cause) as caught:
        await PostgresStorage(f"{postgres_server.url}?{options}").get("key")
    assert "s3cret" not in str(caught.value)


async def test_a_host_that_is_silent_is_passed_over(postgres_server):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = postgres_server.url.replace("@", f"@127.0.0.1:{silent.getsockname()[1]},")
        async with opened(f"{url}?connect_timeout=2") as storage:
            assert await storage.keys() == []


async def test_many_stores_and_calls_share_pgbouncers_few_sessions(pgbouncer):
    table = unique_name()

    async def use(name):
        async with aclosing(PostgresStorage(f"{pgbouncer.url}?connect_timeout=9", table_name=table)) as storage:
            keys = [f"{name}/{number:02}" for number in range(40)]
            revisions = await asyncio.gather(*(storage.put(key, key.encode(), expected=0) for key in keys))
            found = await asyncio.gather(*map(storage.get, keys))
            assert found == [(key.encode(), revision) for key, revision in zip(keys, revisions, strict=True)]
            assert await storage.keys(name) == keys

    await asyncio.gather(*map(use, "abcd"))


async def test_calls_that_time_out_or_are_canceled_leave_the_store_usable(postgres_server, admin, monkeypatch):
    async def all_wait():
        waiting = admin.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount
        return waiting == postgres_pool.MAX_CONNECTIONS

    async with opened(postgres_server.url) as storage:
        revision = await storage.put("key", b"old")
        with admin.transaction():
            admin.execute(f"LOCK {storage.table_name}")
            puts = [asyncio.create_task(storage.put("key", b"new")) for _ in range(20)]
            await until(all_wait)
            for put in puts:
                put.cancel()
            await asyncio.wait(puts)
            with monkeypatch.context() as patch, pytest.raises(StorageError, match="did not answer in time"):
                patch.setattr(postgres_pool, "COMMAND_SECONDS", 0.1)
                await storage.put("key", b"new")
        assert await storage.get("key") == (b"old", revision)
