"""A nats-server of our own, with JetStream, on loopback."""

import asyncio
import fcntl
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from protolink_bus.errors import BusUnavailableError, UsageError
from protolink_cli.processes import child

OLDEST = (2, 9, 10)
HOW_TO_INSTALL = (
    "Get it with `apt install nats-server` or `brew install nats-server`, or from "
    "https://github.com/nats-io/nats-server/releases. Put it on PATH, or name it in NATS_SERVER_BIN."
)


@dataclass(frozen=True)
class LocalServer:
    url: str
    version: str
    store: Path
    log: Path
    synced: bool
    """Whether each write is on disk before it is acknowledged."""
    process: "subprocess.Popen[bytes]"


def find_server() -> str | None:
    if named := os.environ.get("NATS_SERVER_BIN"):
        return shutil.which(os.path.expanduser(named))
    return shutil.which("nats-server") or shutil.which("/usr/sbin/nats-server")  # Debian's is off a user's PATH


def why_no_server() -> str:
    named = os.environ.get("NATS_SERVER_BIN")
    cause = f"NATS_SERVER_BIN names {named!r}, which is no program" if named else "nats-server is not installed"
    return f"{cause}. {HOW_TO_INSTALL}"


@asynccontextmanager
async def local_server(store: Path | None = None, port: int = 0) -> AsyncIterator[LocalServer]:
    """With no `store`, its data is temporary and is not synced. Port 0 is any free one."""
    if not (program := find_server()):
        raise BusUnavailableError(why_no_server())
    version = await asyncio.to_thread(_version, program)
    synced = store is not None and version >= (2, 10)
    async with AsyncExitStack() as stack:
        store = (store or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="protolink-")))).absolute()
        lock = stack.enter_context(_locked(store))
        config, log = store / "protolink-server.conf", store / "protolink-server.log"
        config.write_text("jetstream { sync_interval: always }\n" if synced else "jetstream {}\n")
        command = [program, "-a", "127.0.0.1", "-p", str(port or -1), "-c", str(config), "-sd", str(store)]
        with log.open("wb") as output:
            started = child(*command, stdout=output, stderr=output, pass_fds=[lock])
            process = await stack.enter_async_context(started)
        url = await _ready(process, log, port)
        yield LocalServer(url, ".".join(map(str, version)), store, log, synced, process)


def _version(program: str) -> tuple[int, ...]:
    said = subprocess.run([program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=30).stdout
    found = re.search(rb"nats-server: v?(\d+)\.(\d+)\.(\d+)", said)
    if not found or (version := tuple(map(int, found.groups()))) < OLDEST:
        raise BusUnavailableError(f"{program} is not nats-server 2.9.10 or later. {HOW_TO_INSTALL}")
    return version


@contextmanager
def _locked(store: Path) -> Iterator[int]:
    """nats-server would let two servers write to one store. It inherits this lock, which so lasts as long as it."""
    try:
        store.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = (store / "protolink-server.lock").open("ab")
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"Cannot keep a store in {store}: {cause}.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another server uses the store {store}. Stop it, or give another --store.") from None
        try:
            yield file.fileno()
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)


async def _ready(process: "subprocess.Popen[bytes]", log: Path, port: int) -> str:
    while True:
        running, said = process.poll() is None, log.read_text(errors="replace")
        if "Server is ready" in said and (address := re.search(r"client connections on (\S+)", said)):
            return f"nats://{address[1]}"
        if "address already in use" in said:
            raise UsageError(f"Port {port} is taken, perhaps by another nats-server. Give another --port.")
        if not running:
            raise BusUnavailableError(f"nats-server did not start: {said.strip().rpartition(chr(10))[2]}")
        await asyncio.sleep(0.01)
