"""Ended tasks in a SQLite file, where they outlast the bus's retention."""

import asyncio
import os
import re
import sqlite3
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from datetime import datetime
from heapq import merge
from itertools import islice
from typing import Any, TypeVar

import msgspec

from protolink_bus.client.listing import matching, title_of
from protolink_bus.data.context import RunContext
from protolink_bus.data.events import RunEvent
from protolink_bus.data.ids import root_of
from protolink_bus.data.task import Task, TaskSummary, check_state
from protolink_bus.data.values import encode
from protolink_bus.errors import NotFoundError, UsageError
from protolink_bus.mesh.history import History
from protolink_bus.storage import StorageError
from protolink_bus.storage.sqlite_file import check_tables, open_tables
from protolink_bus.telemetry import files
from protolink_bus.telemetry.exporter import Exporter, ExportError

T = TypeVar("T")

FORMAT = 1
# An id can come again once the bus has forgotten it, so a run is an id and a start. The large columns stand last.
_CREATE = (
    """CREATE TABLE {table} (
        id TEXT NOT NULL, started INTEGER NOT NULL, root TEXT NOT NULL, agent TEXT NOT NULL, state TEXT NOT NULL,
        summary TEXT NOT NULL, task TEXT NOT NULL, events TEXT NOT NULL,
        UNIQUE (id, started)
    )""",
    "CREATE INDEX {table}_time ON {table} (started)",
    "CREATE INDEX {table}_tree ON {table} (root, started)",
)
_INSERT = "INSERT OR IGNORE INTO {table} VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
_TASK = "SELECT task FROM {table} WHERE id = ? ORDER BY started DESC LIMIT 1"
_TREE = "SELECT summary, {column} FROM {table} WHERE root = ? ORDER BY started, rowid"
_LIST = """
SELECT started, rowid, summary FROM {table}
WHERE (started, rowid) < (:started, :row) AND started >= :since AND (:children OR id = root)
    AND agent = coalesce(:agent, agent) AND state = coalesce(:state, state)
ORDER BY started DESC, rowid DESC
"""


class RunStore(Exporter):
    """As a sink it archives each task that ends, with its events. It reads them back as a client does, with no bus."""

    def __init__(
        self,
        path: str | os.PathLike[str] = "runs.db",
        *,
        table_prefix: str = "protolink",
        agents: Collection[str] | None = None,
    ) -> None:
        super().__init__(agents)
        if not re.fullmatch(r"(?!(?i:sqlite)(_|$))[A-Za-z_][A-Za-z0-9_]*", table_prefix):
            raise UsageError(f"table_prefix must be letters, digits or underscores, not {table_prefix[:80]!r}.")
        self.path, self._table = files.absolute(path), f"{table_prefix}_archive"

    async def get_task(self, task_id: str) -> Task:
        """Return a stored task by its id."""
        rows = await self._use(lambda db: db.execute(self._sql(_TASK), [task_id]).fetchall())
        if not rows:
            raise self._missing(task_id)
        return msgspec.json.decode(rows[0][0], type=Task)

    async def get_tree(self, task_id: str) -> list[Task]:
        """The task, then its descendants in the order in which they began."""
        return [msgspec.json.decode(each, type=Task) for each in await self._tree(task_id, "task")]

    async def events(self, task_id: str, *, follow: bool = False) -> AsyncGenerator[RunEvent, None]:
        """Every event of a task and its descendants. They have ended, so there is nothing to `follow`."""
        journals = [msgspec.json.decode(each, type=list[RunEvent]) for each in await self._tree(task_id, "events")]
        for event in merge(*journals, key=lambda event: event.timestamp):
            yield event

    async def list_tasks(
        self,
        *,
        agent: str | None = None,
        state: str | None = None,
        session_id: str | None = None,
        tenant: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        search: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        children: bool = False,
        limit: int | None = 50,
        before: str | None = None,
    ) -> list[TaskSummary]:
        """Root tasks, or with `children` all, newest first. `search` reads ids and titles, `metadata` contexts."""
        check_state(state)
        if not (cursor := re.fullmatch(r"a(\d{1,18})\.(\d{1,18})", before or f"a{'9' * 18}.0")):
            raise UsageError(f"{str(before)[:40]!r} is no cursor. Take one from this store's task list.")
        filters = {
            "started": int(cursor[1]),
            "row": int(cursor[2]),
            "since": _microseconds(since) if since else 0,
            "children": children,
            "agent": agent,
            "state": state and str(state),
        }
        wanted = matching(session_id, since, until, search, metadata, tenant)

        def page(db: sqlite3.Connection) -> list[TaskSummary]:
            rows = (_summary(data, f"a{at}.{row}") for at, row, data in db.execute(self._sql(_LIST), filters))
            return list(islice(filter(wanted, rows), limit))

        return await self._use(page)

    async def _tree(self, task_id: str, column: str) -> list[str]:
        rows = await self._use(lambda db: db.execute(self._sql(_TREE, column), [root_of(task_id)]).fetchall())
        newest = {row.id: (row, data) for row, data in ((_summary(summary), data) for summary, data in rows)}
        if task_id not in newest:
            raise self._missing(task_id)
        top, own = newest[task_id]
        reused = len(newest) < len(rows)
        return [own] + [
            data
            for row, data in sorted(newest.values(), key=lambda found: found[0].created_at)
            if task_id in row.context.ancestors and not (reused and row.created_at < top.created_at)
        ]

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[None]:
        await asyncio.to_thread(files.create, self.path)
        await self._blocking(lambda: open_tables(self.path, self._table, _CREATE, FORMAT).close())
        yield

    async def _write(self, tasks: Sequence[History]) -> None:
        try:
            await self._use(lambda db: db.executemany(self._sql(_INSERT), map(_row, tasks)))
        except StorageError as error:
            raise ExportError(str(error)) from None

    async def _use(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def run() -> T:
            with closing(sqlite3.connect(f"{self.path.as_uri()}?mode=rw", uri=True, timeout=30)) as db, db:
                check_tables(db, self.path, self._table, FORMAT)
                return work(db)

        return await self._blocking(run)

    async def _blocking(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.to_thread(work)
        except (sqlite3.Error, OSError) as error:
            raise StorageError(f"The run store {self.path} cannot be used: {error}.") from None

    def _sql(self, statement: str, column: str = "") -> str:
        return statement.format(table=self._table, column=column)

    def _missing(self, task_id: str) -> NotFoundError:
        return NotFoundError(f"There is no task {task_id[:400]!r} in {self.path}.")


def _row(history: History) -> tuple[Any, ...]:
    task, started = history.task(), history.started_at
    context, title = task.context or RunContext(), title_of(history.submission.task)
    summary = TaskSummary(task.id, history.agent, task.state, title, started, history.updated_at, context, "")
    keys = (task.id, _microseconds(started), root_of(task.id), history.agent, task.state.value)
    return *keys, *(encode(each).decode() for each in (summary, task, history.events))


def _summary(data: str, cursor: str = "") -> TaskSummary:
    return msgspec.structs.replace(msgspec.json.decode(data, type=TaskSummary), cursor=cursor)


def _microseconds(time: datetime) -> int:
    return round(time.timestamp() * 1e6)
