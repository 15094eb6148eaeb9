"""The one project that the Studio runs, as a child process."""

import asyncio
import os
import signal
import sys
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from protolink_bus.errors import ConflictError

from ..blueprint.key_shapes import mask_keys
from . import tether

MAX_LINES = 2_000
MAX_LINE_BYTES = 2_000


class _Log:
    """The last lines of output, each cut to length, with secrets blanked before the cut can split one."""

    def __init__(self, secrets: Iterable[str] = (), count: int = 0) -> None:
        self.lines: deque[str] = deque(maxlen=MAX_LINES)
        self.count = count
        parts = {part for secret in secrets for part in os.fsencode(secret).splitlines() if len(part) >= 4}
        self._secrets = sorted(parts, key=len, reverse=True)
        self._partial = b""

    def feed(self, data: bytes) -> None:
        *lines, rest = (self._partial + data).split(b"\n")
        self._partial = rest[: MAX_LINE_BYTES + max(map(len, self._secrets), default=1)]
        for line in lines:
            for secret in self._secrets:
                line = line.replace(secret, b"*" * len(secret))
            cut = "…" if len(line) > MAX_LINE_BYTES else ""
            self.lines.append(mask_keys(line[:MAX_LINE_BYTES].decode(errors="replace")).rstrip("\r") + cut)
            self.count += 1

    def close(self) -> None:
        if self._partial:
            self.feed(b"\n")


class _Watcher(asyncio.SubprocessProtocol):
    """Tells the exit apart from the end of output, which a child of the child can hold open."""

    def __init__(self, log: _Log) -> None:
        self.log, self.exited, self.drained = log, asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.log.feed(data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.drained.set()

    def process_exited(self) -> None:
        self.exited.set()


class ProjectProcess:
    """Runs one Python script at a time. The script, and all that it starts, ends on `stop` or with this process."""

    def __init__(self, grace: float = tether.GRACE_SECONDS) -> None:
        self.state: Literal["idle", "running", "stopping", "stopped", "finished", "failed"] = "idle"
        self._grace = grace
        self._lock = asyncio.Lock()
        self._log = _Log()
        self._run_id: str | None = None
        self._child: asyncio.SubprocessTransport | None = None
        self._supervisor: asyncio.Task[None] | None = None

    @property
    def active(self) -> bool:
        return self.state in ("running", "stopping")

    async def start(
        self, source: str, filename: str, *, environment: Mapping[str, str] | None = None, secrets: Iterable[str] = ()
    ) -> str:
        """Run `source` in the working directory, and give the run's id. The logs never show `secrets`."""
        async with self._lock:
            if self.active:
                raise ConflictError("A project is already running. Stop it first.")
            folder = TemporaryDirectory(prefix="protolink-studio-")
            script = Path(folder.name, Path(filename).name)
            script.write_text(source, "utf-8")
            watcher = _Watcher(_Log(secrets, self._log.count))
            self._child, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: watcher,
                *(sys.executable, "-u", "-P", tether.__file__, str(script)),
                stderr=asyncio.subprocess.STDOUT,
                env={**os.environ, "PYTHONIOENCODING": "utf-8", "NO_COLOR": "1", **(environment or {})},
                start_new_session=True,
            )
            self.state, self._log, self._run_id = "running", watcher.log, uuid.uuid4().hex
            self._supervisor = asyncio.create_task(self._supervise(self._child, watcher, folder), name="project")
            return self._run_id

    async def stop(self, run_id: str | None = None, first: Callable[[], Awaitable[None]] | None = None) -> None:
        """Ask the project to end, and kill it after the grace. With `run_id`, only if that run is the latest.

        `first` is what must be done while the project still runs.
        """
        async with self._lock:
            if run_id not in (None, self._run_id):
                raise ConflictError("That run is not the current one.")
            if self._supervisor is None or self._supervisor.done():
                return
            self.state = "stopping"
            if first:
                await first()
            self._signal(signal.SIGTERM)
            await asyncio.wait([self._supervisor], timeout=self._grace)
            if not self._supervisor.done():
                self._signal(signal.SIGKILL)
                await asyncio.wait([self._supervisor])

    async def wait(self) -> None:
        """Until the project has ended."""
        if self._supervisor:
            await asyncio.wait([self._supervisor])

    def status(self, after: int = 0) -> dict[str, Any]:
        """The state, and the lines logged since an earlier status gave the cursor `after`."""
        lines = list(self._log.lines)
        return {
            "state": self.state,
            "run_id": self._run_id,
            "pid": self._child and self._child.get_pid(),
            "exit_code": self._child and self._child.get_returncode(),
            "logs": lines[max(0, len(lines) - (self._log.count - after)) :],
            "cursor": self._log.count,
        }

    async def _supervise(
        self, child: asyncio.SubprocessTransport, watcher: _Watcher, folder: "TemporaryDirectory[str]"
    ) -> None:
        with folder:
            await watcher.exited.wait()
            self._signal(signal.SIGKILL)  # whatever it left behind
            with suppress(TimeoutError):
                await asyncio.wait_for(watcher.drained.wait(), 1)
            child.close()
        watcher.log.close()
        self.state = "stopped" if self.state == "stopping" else "failed" if child.get_returncode() else "finished"

    def _signal(self, number: int) -> None:
        assert self._child is not None
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.get_pid(), number)
