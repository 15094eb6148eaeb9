"""The parent: watches the files that the child loaded, and keeps the last version that started."""

import asyncio
import json
import os
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any

from protolink_bus.errors import UsageError
from protolink_cli.processes import child, ended
from protolink_cli.reloading.worker import stamp
from protolink_cli.running import first

POLL = 0.05

Listener = Callable[[str, Any], None]
"""Told ("serving", the agents' names), ("failed", why) if the version before goes on, or ("down", why) if none does."""


class Reloader:
    def __init__(self, targets: Sequence[str], listener: Listener) -> None:
        self._targets, self._listener = targets, listener
        self._stamps: dict[str, str] = {}
        self._serving: asyncio.Task[Any] | None = None

    async def run(self) -> None:
        """Until it is cancelled. The next process is always started ahead, so a save waits only for the user's code."""
        try:
            await self._replace_versions()
        except* UsageError as errors:
            raise errors.exceptions[0] from None

    async def _replace_versions(self) -> None:
        async with asyncio.TaskGroup() as versions:
            newest: asyncio.Task[None] | None = None
            while True:
                spare = versions.create_task(self._version(go := asyncio.Event()))
                if newest:
                    await self._saved()
                    if newest is not self._serving:  # it may hang as it loads
                        newest.cancel()
                newest = spare
                go.set()

    async def _saved(self) -> None:
        """Return once a file has changed, and has been still for a moment: an editor may write it in pieces."""
        seen: dict[str, str] = {}
        while True:
            await asyncio.sleep(POLL)
            before, seen = seen, {path: stamp(path) for path in self._stamps}
            if seen != self._stamps and seen == before:
                # A folder is watched only while a module may be missing from it.
                self._stamps = {path: each for path, each in seen.items() if not os.path.isdir(path)}
                return

    async def _version(self, go: asyncio.Event) -> None:
        ours, theirs = socket.socketpair()
        command = sys.executable, "-P", "-u", "-m", "protolink_cli.reloading.worker", str(theirs.fileno())
        with ours, theirs:
            started = child(*command, *self._targets, grace=30, pass_fds=[theirs.fileno()], stdout=sys.stderr)
            async with started as process:
                await go.wait()
                why = await first(self._listen(ours, version := asyncio.current_task()), ended(process))
                if self._serving is version:
                    self._serving = None
                why = why if isinstance(why, str) else f"The worker's process ended with status {why}."
                if not self._stamps:  # there is no file whose save could help
                    raise UsageError(why)
                self._listener("failed" if self._serving else "down", why)

    async def _listen(self, connection: socket.socket, version: "asyncio.Task[Any] | None") -> str:
        """Let a child load the code. Returns only if that fails, with the reason."""
        reader, writer = await asyncio.open_connection(sock=connection.dup(), limit=2**24)
        try:
            writer.write(b"\n")
            while True:
                kind, value, *more = json.loads(await reader.readline())
                if kind == "file":
                    self._stamps[value] = more[0]
                elif kind == "serving":
                    before, self._serving = self._serving, version
                    if before:  # it takes no more tasks, but may go on to finish an effect
                        before.cancel()
                        await asyncio.wait([before], timeout=0.25)
                    self._listener(kind, value)
                else:
                    if "ModuleNotFoundError" in value:
                        self._stamps |= {each: stamp(each) for each in map(os.path.dirname, list(self._stamps))}
                    return str(value)
        finally:
            writer.close()
