"""Log lines with task ids, on the console, in a file or nowhere."""

import logging
import os
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

from protolink_bus.background import running
from protolink_bus.data.events import RunEvent
from protolink_bus.errors import UsageError
from protolink_bus.mesh import Mesh
from protolink_bus.scrubbing import Scrubber
from protolink_bus.telemetry import files
from protolink_bus.telemetry.exporter import agent_names

LEVELS = {"debug": 10, "info": 20, "warning": 30, "error": 40, "critical": 50, "off": 100}
_CHATTY = ("aiohttp", "anthropic", "asyncio", "filelock", "httpcore", "httpx", "mcp", "nats", "openai", "urllib3")
"""Below a warning, these tell of every request, and some show its body."""
_MILESTONES = {
    "task.status",
    "task.resumed",
    "approval.required",
    "approval.escalated",
    "approval.decided",
    "question.asked",
}


class Log:
    """Sends the process's log records, the program's own too, to `path` or else to standard error.

    It does so inside `with`, or while a worker that has it as a sink runs. As a sink it also writes a line for each
    change of a task's state and, at "debug", for each event, never with its content. With `agents`, it leaves out
    other agents' tasks.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        level: str = "info",
        format: Literal["text", "json"] = "text",
        agents: Collection[str] | None = None,
    ) -> None:
        if level.lower() not in LEVELS:
            raise UsageError(f"A log's level is one of {', '.join(LEVELS)}, not {level!r}.")
        if format not in ("text", "json"):
            raise UsageError(f"A log's format is text or json, not {format!r}.")
        self.path = None if path is None else files.absolute(path)
        self.level, self.format, self.agents = LEVELS[level.lower()], format, agent_names(agents)
        self._users = 0

    def __enter__(self) -> Self:
        if not self._users:
            self._handler = handler = self._new_handler()
            handler.setLevel(self.level)
            handler.addFilter(self._wanted)
            handler.setFormatter(_Formatter(self.format))
            root = logging.getLogger()
            self._root_level = root.level
            root.addHandler(handler)
            root.setLevel(min(root.level, self.level))
        self._users += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._users -= 1
        if not self._users:
            logging.getLogger().removeHandler(self._handler)
            logging.getLogger().setLevel(self._root_level)
            self._handler.close()

    @asynccontextmanager
    async def attach(self, mesh: Mesh) -> AsyncIterator[None]:
        """Write logs for as long as this context is open. A worker opens it."""
        with self:
            yield

    async def emit(self, event: RunEvent) -> None:
        """Log one event, if it is at or above this log's level."""
        routine = event.type not in _MILESTONES or event.sequence == 1
        level = logging.DEBUG if routine and event.severity == "info" else LEVELS[event.severity]
        if self._users and event.sequence and level >= self.level:
            fields = {"event": event.type, "task": event.task_id, "agent": event.agent_name}
            fields |= {name: event.payload[name] for name in ("state", "name", "model") if name in event.payload}
            if failure := event.payload.get("failure"):
                fields["cause"] = failure["code"]
            record = logging.LogRecord("protolink_bus", level, "", 0, event.type, None, None)
            record.created, record.__dict__["fields"] = event.timestamp.timestamp(), fields
            self._handler.handle(record)

    def _new_handler(self) -> logging.Handler:
        if self.path is None:
            return logging.StreamHandler()
        from logging.handlers import WatchedFileHandler

        class PrivateFileHandler(WatchedFileHandler):
            def _open(self) -> Any:  # also after the file was rotated away
                with suppress(UsageError):
                    files.create(Path(self.baseFilename))
                return super()._open()

        files.create(self.path)
        return PrivateFileHandler(self.path, encoding="utf-8", errors="backslashreplace")

    def _wanted(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING and record.name.partition(".")[0].rstrip("0123456789") in _CHATTY:
            return False
        agent = _fields(record).get("agent")
        if agent is not None and self.agents is not None and agent not in self.agents:
            return False
        written: set[object] = record.__dict__.setdefault("written_to", set())  # two logs may share a place
        if self.path in written:
            return False
        written.add(self.path)
        return True


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    given = getattr(record, "fields", None)
    task = dict(zip(("task", "agent"), running.get() or (), strict=False))
    return task | (given if isinstance(given, dict) else {})


class _Formatter(logging.Formatter):
    """One line a record, whatever its text holds."""

    def __init__(self, format: str) -> None:
        from structlog.processors import JSONRenderer, LogfmtRenderer

        super().__init__()
        self._render = JSONRenderer() if format == "json" else LogfmtRenderer(bool_as_flag=False)

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {"time": time, "level": record.levelname.lower(), "event": record.getMessage(), **_fields(record)}
        if record.name != "protolink_bus":
            fields["logger"] = record.name
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        line = str(self._render(None, "", Scrubber().fields(fields)))
        return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
