"""Child processes that do not outlive the command."""

import asyncio
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from os import PathLike
from typing import Any

# The shell becomes the program. A fork of it waits for our end of a pipe to close, which it does however we end.
_TETHER = 'exec 3<&0; (read -r _ <&3; kill 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'


@asynccontextmanager
async def child(
    *command: str | PathLike[str], grace: float = 10, **options: Any
) -> AsyncIterator["subprocess.Popen[bytes]"]:
    """Run a program, out of Ctrl-C's reach. On leaving it gets SIGTERM, and `grace` seconds later SIGKILL."""
    process = subprocess.Popen(
        ["/bin/sh", "-c", _TETHER, "sh", *command], stdin=subprocess.PIPE, start_new_session=True, **options
    )
    try:
        yield process
    finally:
        assert process.stdin
        process.stdin.close()
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(ended(process), grace)
        finally:
            process.kill()
            process.wait()


async def ended(process: "subprocess.Popen[bytes]") -> int:
    while (status := process.poll()) is None:
        await asyncio.sleep(0.02)
    return status
