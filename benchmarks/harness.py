"""What the benchmarks share: a server, processes to serve in, callers, and the peers."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.peers import drive
from tests.nats_server import BINARY, NatsServer

ROOT = Path(__file__).parents[1]
PEERS_PYTHON = os.environ.get("PEERS_PYTHON", sys.executable)


@contextmanager
def server(synced=False):
    """A fresh nats-server, with its stock sync setting or with every write synced."""
    config = "jetstream { sync_interval: always }" if synced else ""
    with tempfile.TemporaryDirectory() as folder, NatsServer(folder, config) as started:
        yield started


@contextmanager
def process(*arguments, **environment):
    """`python ARGUMENTS`, once it has printed a line."""
    child = subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    )
    try:
        if not child.stdout.readline():
            raise RuntimeError(f"{arguments} did not start")
        yield child
    finally:
        child.kill()
        child.wait()


def worker(url, *targets, **environment):
    """A worker process for agents given as "module:name"."""
    return process("-m", "benchmarks.harness", *targets, NATS_URL=url, **environment)


async def measure(call, callers, seconds, *children):
    """Tasks a second, the median latency, and the CPU time for each task of this process and its `children`."""
    return await drive(call, callers, seconds, [psutil.Process(), *(psutil.Process(each.pid) for each in children)])


def peer(name, seconds):
    """The figures of one of `peers.py`'s peers, by the number of callers."""
    command = [PEERS_PYTHON, str(ROOT / "benchmarks/peers.py"), "--seconds", str(seconds), name]
    done = subprocess.run(command, env=os.environ | {"NATS_SERVER_BIN": BINARY}, capture_output=True, text=True)
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if len(rows) != 2:
        raise RuntimeError(f"The peer {name} did not run:\n{done.stderr}")
    return {row["concurrency"]: row for row in rows}


async def _serve(targets):
    from pkgutil import resolve_name

    from protolink_bus import Worker

    async with Worker(*map(resolve_name, targets)) as serving:
        print("ready", flush=True)
        await serving.serve()


if __name__ == "__main__":
    import uvloop

    uvloop.run(_serve(sys.argv[1:]))
