"""Traces in a local file."""

import asyncio
import os
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager

from protolink_bus.data.values import encode
from protolink_bus.errors import UsageError
from protolink_bus.mesh.history import History
from protolink_bus.telemetry import files
from protolink_bus.telemetry.exporter import Exporter, ExportError
from protolink_bus.telemetry.spans import Span, spans_of


class TraceFile(Exporter):
    """Appends one span a line, as JSON. `traces` also keeps the newest `max_traces` in memory, by trace id."""

    def __init__(
        self,
        path: str | os.PathLike[str] = "traces.jsonl",
        *,
        capture_payloads: bool = False,
        max_traces: int = 0,
        agents: Collection[str] | None = None,
    ) -> None:
        super().__init__(agents)
        self.path = files.absolute(path)
        self.capture_payloads, self.max_traces = capture_payloads, max_traces
        self.traces: dict[str, list[Span]] = {}

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[None]:
        await asyncio.to_thread(files.create, self.path)
        yield

    async def _write(self, tasks: Sequence[History]) -> None:
        for span in await asyncio.to_thread(self._append, tasks):
            self.traces.setdefault(span.trace_id, []).append(span)
            if len(self.traces) > self.max_traces:
                del self.traces[next(iter(self.traces))]

    def _append(self, tasks: Sequence[History]) -> list[Span]:
        spans = [span for task in tasks for span in spans_of(task, self.capture_payloads)]
        try:
            files.create(self.path)  # it may have been rotated away
            with self.path.open("ab") as file:  # one write, so that processes can share the file
                file.write(b"".join(encode(span) + b"\n" for span in spans))
        except (OSError, UsageError) as error:
            raise ExportError(str(error)) from None
        return spans
