"""How every SQLite file of ours is opened: a store's, the run store's and a knowledge index's."""

import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path

from protolink_bus.storage.base import check_format
from protolink_bus.storage.connected import COMMAND_SECONDS


def open_tables(path: Path | None, name: str, statements: Sequence[str], format: int) -> sqlite3.Connection:
    """Connect, in memory if there is no path, and make the tables unless `NAME_format` says that they are there.

    `{table}` in the statements stands for `name`. The connection begins no transaction by itself.
    """
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
    db = sqlite3.connect(path or ":memory:", timeout=COMMAND_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        if path and path.stat().st_size == 0:
            path.chmod(0o600)
        with db:
            db.execute("BEGIN IMMEDIATE")
            if not db.execute("SELECT 1 FROM pragma_table_info(?)", [f"{name}_format"]).fetchall():
                for statement in *statements, f'CREATE TABLE "{{table}}_format" AS SELECT {format} AS version':
                    db.execute(statement.format(table=name))
            check_tables(db, path, name, format)
        _switch_to_wal(db)
    except BaseException:
        db.close()
        raise
    return db


def check_tables(db: sqlite3.Connection, path: Path | None, name: str, format: int) -> None:
    [(found,)] = db.execute(f'SELECT version FROM "{name}_format"')
    check_format(found, f"the SQLite file {path}", format)


def _switch_to_wal(db: sqlite3.Connection) -> None:
    """Of two processes that switch at once, SQLite fails one without waiting."""
    deadline = time.monotonic() + COMMAND_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
