"""Storage in a Postgres table."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from protolink_bus.storage.base import FORMAT, Entry, check_format
from protolink_bus.storage.connected import (
    COMMAND_SECONDS,
    CONNECT_SECONDS,
    SWEEP_BATCH,
    check_table_name,
    prefix_range,
)
from protolink_bus.storage.server import ServerStorage

if TYPE_CHECKING:
    from asyncpg import Pool

# Keys are bytea, because text cannot hold NUL and is ordered by locale.
_CREATE = """
CREATE TABLE "{table}" (
    namespace bytea, key bytea, value bytea NOT NULL,
    revision bigint GENERATED ALWAYS AS IDENTITY,
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (namespace, key)
);
CREATE INDEX ON "{table}" (expires_at) WHERE expires_at < 'infinity';
CREATE TABLE "{table}_format" AS SELECT {format} AS version;
"""
_DEADLINE = "coalesce(now() + make_interval(secs => $4), 'infinity')"
_ASSIGN = f"SET value = $3, expires_at = {_DEADLINE}, revision = DEFAULT"
_LIVE = "namespace = $1 AND expires_at > now()"
_UPSERT = f"""
INSERT INTO "{{table}}" AS stored (namespace, key, value, expires_at) VALUES ($1, $2, $3, {_DEADLINE})
ON CONFLICT (namespace, key) DO UPDATE {_ASSIGN} WHERE $5 OR stored.expires_at <= now() RETURNING revision
"""
_UPDATE = f'UPDATE "{{table}}" {_ASSIGN} WHERE {_LIVE} AND key = $2 AND revision = $5 RETURNING revision'
_GET = f'SELECT value, revision FROM "{{table}}" WHERE {_LIVE} AND key = $2'
_DELETE = 'DELETE FROM "{table}" WHERE namespace = $1 AND key = $2'
_KEYS = f'SELECT key FROM "{{table}}" WHERE {_LIVE} AND key >= $2 AND key < $3'
_SWEEP = """
DELETE FROM "{table}" WHERE (namespace, key) IN (
    SELECT namespace, key FROM "{table}" WHERE expires_at <= now() AND expires_at < 'infinity'
    LIMIT $1 FOR UPDATE SKIP LOCKED
) RETURNING 1
"""


class PostgresStorage(ServerStorage["Pool"]):
    """Keeps data in a table that it creates on first use. Needs the `postgres` extra."""

    def __init__(
        self, url: str, *, table_name: str = "protolink_storage", namespace: str = "default", ttl: float | None = None
    ) -> None:
        super().__init__("Postgres", url, ("postgresql://", "postgres://"), namespace=namespace, ttl=ttl)
        self.table_name = check_table_name(table_name)

    @asynccontextmanager
    async def _open(self) -> AsyncIterator["Pool"]:
        await self._load_driver("asyncpg", "postgres")
        import asyncpg

        pool = await asyncpg.create_pool(
            self._url, min_size=0, max_size=8, timeout=CONNECT_SECONDS, command_timeout=COMMAND_SECONDS, reset=_no_reset
        )
        try:
            await self._set_up(pool)
            yield pool
        finally:
            with suppress(TimeoutError):  # then the pool drops its connections
                await asyncio.wait_for(pool.close(), CONNECT_SECONDS)

    async def _set_up(self, pool: "Pool") -> None:
        format_table = f'"{self.table_name}_format"'
        async with pool.acquire() as connection, connection.transaction(isolation="read_committed"):
            await connection.execute("SELECT pg_advisory_xact_lock(hashtext($1))", format_table)
            if await connection.fetchval("SELECT to_regclass($1) IS NULL", format_table):
                await connection.execute(_CREATE.format(table=self.table_name, format=FORMAT))
            check_format(await connection.fetchval(f"SELECT version FROM {format_table}"), self._place)

    async def _get(self, key: str) -> Entry | None:
        rows = await self._fetch(_GET, key.encode())
        return Entry(*rows[0]) if rows else None

    async def _put(self, key: str, value: bytes, expected: int | None, ttl: float | None) -> int | None:
        if expected:
            rows = await self._fetch(_UPDATE, key.encode(), value, ttl, expected)
        else:
            rows = await self._fetch(_UPSERT, key.encode(), value, ttl, expected is None)
        return rows[0]["revision"] if rows else None

    async def _delete(self, key: str) -> None:
        await self._fetch(_DELETE, key.encode())

    async def _keys(self, prefix: str) -> list[str]:
        return [row["key"].decode() for row in await self._fetch(_KEYS, *prefix_range(prefix))]

    async def _sweep(self, handle: "Pool") -> int:
        return len(await handle.fetch(_SWEEP.format(table=self.table_name), SWEEP_BATCH))

    async def _fetch(self, query: str, *arguments: object) -> list[Any]:
        async with self._use() as pool:
            return await pool.fetch(query.format(table=self.table_name), self.namespace.encode(), *arguments)


async def _no_reset(connection: object) -> None:
    """Nothing here changes a session's state, so the pool's reset would be a wasted round trip."""
