"""The child: `python -m protolink_cli.reloading.worker SOCKET TARGET...`. It serves one version of the code.

It imports the library, waits for a line on the socket, and only then loads the user's code. It writes JSON lines:
["file", path, stamp] for each of the user's modules, and ["serving", names] or ["failed", why].
"""

import asyncio
import json
import os
import site
import socket
import sys
import sysconfig
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

import protolink_bus
import protolink_cli
from protolink_bus import ProtolinkError, Worker
from protolink_bus.telemetry import Log
from protolink_cli.loading import load_agents, load_sinks, starting_agents
from protolink_cli.running import run_async


def stamp(path: str) -> str:
    """Changes whenever the file does, even if it is replaced by an older one."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_mtime_ns} {status.st_ctime_ns} {status.st_size}"


def _tell(parent: socket.socket, *message: Any) -> None:
    parent.sendall(f"{json.dumps(message)}\n".encode())


def _report_imports(parent: socket.socket) -> None:
    """The user's modules also skip the bytecode cache, which misses a second save of one size within a second."""
    cached = SourceFileLoader.get_code
    folders = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
    libraries = tuple(each + os.sep for each in (*folders, *protolink_bus.__path__, *protolink_cli.__path__))

    def get_code(self: SourceFileLoader, fullname: str) -> CodeType | None:
        if (path := str(self.path)).startswith(libraries):
            return cached(self, fullname)
        _tell(parent, "file", path, stamp(path))
        return self.source_to_code(self.get_data(path), path)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


async def _serve(parent: socket.socket, worker: Worker) -> None:
    with starting_agents():
        await worker.start()
    serving = asyncio.create_task(worker.serve())
    await asyncio.sleep(0)  # from here on, a signal drains
    _tell(parent, "serving", [agent.name for agent in worker.agents])
    await serving


def main(descriptor: str, *targets: str) -> None:
    parent = socket.socket(fileno=int(descriptor))
    parent.set_inheritable(False)
    if not parent.recv(1):
        return
    _report_imports(parent)
    try:
        agents, sinks = load_agents(targets), load_sinks(targets)
        if not any(isinstance(each, Log) for each in sinks):
            sinks.append(Log(level="info"))
        run_async(_serve(parent, Worker(*agents, sinks=sinks)))
    except ProtolinkError as error:
        _tell(parent, "failed", str(error))
    except asyncio.CancelledError:  # replaced before it had started
        pass


if __name__ == "__main__":
    main(*sys.argv[1:])
