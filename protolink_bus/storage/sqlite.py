"""Storage in a SQLite file."""

import asyncio
import os
import sqlite3
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

from protolink_bus.errors import UsageError
from protolink_bus.storage.base import FORMAT, Entry
from protolink_bus.storage.connected import SWEEP_BATCH, ConnectedStorage, check_table_name, prefix_range
from protolink_bus.storage.sqlite_file import open_tables

T = TypeVar("T")

# A put replaces the row, and AUTOINCREMENT never gives a row id twice: that is the revision.
_CREATE = (
    """CREATE TABLE "{table}" (
        revision INTEGER PRIMARY KEY AUTOINCREMENT,
        namespace BLOB NOT NULL, key BLOB NOT NULL, expires_at REAL, value BLOB NOT NULL,
        UNIQUE (namespace, key)
    )""",
    'CREATE INDEX "{table}_expiry" ON "{table}" (expires_at) WHERE expires_at IS NOT NULL',
)
_LIVE = 'FROM "{table}" WHERE namespace = :namespace AND (expires_at IS NULL OR expires_at > :now)'
_GET = f"SELECT value, revision {_LIVE} AND key = :key"
_PUT = f"""
REPLACE INTO "{{table}}" (namespace, key, expires_at, value) SELECT :namespace, :key, :now + :ttl, :value
WHERE :expected IS NULL OR :expected = coalesce((SELECT revision {_LIVE} AND key = :key), 0)
"""
_DELETE = 'DELETE FROM "{table}" WHERE namespace = :namespace AND key = :key'
_KEYS = f"SELECT key {_LIVE} AND key >= :start AND key < :end"
_SWEEP = 'DELETE FROM "{table}" WHERE revision IN (SELECT revision FROM "{table}" WHERE expires_at <= :now LIMIT :most)'


class _Database:
    """A connection, and the one thread that uses it."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="sqlite-storage")
        self.connection: sqlite3.Connection

    async def call(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self.thread, function, *arguments)

    def open(self, path: Path, table: str) -> None:
        self.connection = open_tables(path, table, _CREATE, FORMAT)

    def close(self) -> None:
        if hasattr(self, "connection"):
            self.connection.close()


class SQLiteStorage(ConnectedStorage[_Database]):
    """Keeps data in a table of a SQLite file, which processes on one machine can share."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        table_name: str = "protolink_storage",
        namespace: str = "default",
        ttl: float | None = None,
    ) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise UsageError("SQLiteStorage needs the path of a file. To keep data in memory, use MemoryStorage.")
        self.path = Path(path).expanduser().absolute()
        self.table_name = check_table_name(table_name)
        super().__init__(f"the SQLite file {self.path}", namespace=namespace, ttl=ttl)

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[_Database]:
        database = _Database()
        try:
            await database.call(database.open, self.path, self.table_name)
            yield database
        finally:
            await database.call(database.close)
            database.thread.shutdown(wait=False)

    async def _get(self, key: str) -> Entry | None:
        async with self._use() as database:
            rows = await database.call(self._read, database, _GET, {"key": key.encode()})
            return Entry(*rows[0]) if rows else None

    async def _put(self, key: str, value: bytes, expected: int | None, ttl: float | None) -> int | None:
        values = {"key": key.encode(), "value": value, "expected": expected, "ttl": ttl}
        async with self._use() as database:
            count, revision = await database.call(self._write, database, _PUT, values)
            return revision if count else None

    async def _delete(self, key: str) -> None:
        async with self._use() as database:
            await database.call(self._write, database, _DELETE, {"key": key.encode()})

    async def _keys(self, prefix: str) -> list[str]:
        start, end = prefix_range(prefix)
        async with self._use() as database:
            rows = await database.call(self._read, database, _KEYS, {"start": start, "end": end})
            return [key.decode() for (key,) in rows]

    async def _sweep(self, handle: _Database) -> int:
        count, _ = await handle.call(self._write, handle, _SWEEP, {"most": SWEEP_BATCH})
        return count

    def _read(self, database: _Database, query: str, values: dict[str, object]) -> list[Any]:
        return self._execute(database, query, values).fetchall()

    def _write(self, database: _Database, query: str, values: dict[str, object]) -> tuple[int, int | None]:
        """The number of rows changed, and the last new row's id."""
        with database.connection:
            database.connection.execute("BEGIN IMMEDIATE")  # so that the clock is read after any wait for the lock
            cursor = self._execute(database, query, values)
            return cursor.rowcount, cursor.lastrowid

    def _execute(self, database: _Database, query: str, values: dict[str, object]) -> sqlite3.Cursor:
        common = {"namespace": self.namespace.encode(), "now": time.time()}
        return database.connection.execute(query.format(table=self.table_name), common | values)
