"""Storage in a Postgres table."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING, Any

from protolink_bus.storage.base import FORMAT, Entry, check_format
from protolink_bus.storage.connected import SWEEP_BATCH, check_table_name, prefix_range
from protolink_bus.storage.server import ServerStorage

if TYPE_CHECKING:
    from protolink_bus.storage.postgres_pool import Pool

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
    """Keeps data in a table that it creates on first use. libpq reads the URL. Needs the `postgres` extra."""

    def __init__(
        self, url: str, *, table_name: str = "protolink_storage", namespace: str = "default", ttl: float | None = None
    ) -> None:
        super().__init__("Postgres", url, ("postgresql://", "postgres://"), namespace=namespace, ttl=ttl)
        self.table_name = check_table_name(table_name)

    @asynccontextmanager
    async def _open(self) -> AsyncIterator["Pool"]:
        await self._load_driver("psycopg", "postgres")
        from protolink_bus.storage.postgres_pool import Pool

        async with aclosing(Pool(self._url)) as pool:
            await self._set_up(pool)
            yield pool

    async def _set_up(self, pool: "Pool") -> None:
        format_table = f'"{self.table_name}_format"'
        async with pool.connection() as connection, connection.transaction():
            await connection.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            await connection.execute("SELECT pg_advisory_xact_lock(hashtext($1))", [format_table])
            found = await connection.execute("SELECT 1 WHERE to_regclass($1) IS NOT NULL", [format_table])
            if not found.rowcount:
                await connection.execute(_CREATE.format(table=self.table_name, format=FORMAT))
            async for (version,) in await connection.execute(f"SELECT version FROM {format_table}"):
                check_format(version, self._place)

    async def _get(self, key: str) -> Entry | None:
        rows = await self._fetch(_GET, key.encode())
        return Entry(*rows[0]) if rows else None

    async def _put(self, key: str, value: bytes, expected: int | None, ttl: float | None) -> int | None:
        if expected:
            rows = await self._fetch(_UPDATE, key.encode(), value, ttl, expected)
        else:
            rows = await self._fetch(_UPSERT, key.encode(), value, ttl, expected is None)
        return rows[0][0] if rows else None

    async def _delete(self, key: str) -> None:
        await self._fetch(_DELETE, key.encode())

    async def _keys(self, prefix: str) -> list[str]:
        return [key.decode() for (key,) in await self._fetch(_KEYS, *prefix_range(prefix))]

    async def _sweep(self, handle: "Pool") -> int:
        return len(await self._rows(handle, _SWEEP, SWEEP_BATCH))

    async def _fetch(self, query: str, *arguments: object) -> list[Any]:
        async with self._use() as pool:
            return await self._rows(pool, query, self.namespace.encode(), *arguments)

    async def _rows(self, pool: "Pool", query: str, *arguments: object) -> list[Any]:
        async with pool.connection() as connection:
            cursor = await connection.execute(query.format(table=self.table_name), arguments, binary=True)
            return await cursor.fetchall() if cursor.description else []
