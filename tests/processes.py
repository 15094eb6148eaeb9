"""Workers in processes of their own, and a record of their effects that no crash can touch.

A worker is given as a module-level function that builds its agents. Its tools call `record` and wait at `gate`s.
"""

import asyncio
import json
import multiprocessing
import os
import signal
import time
import uuid
from pathlib import Path

from protolink_bus import Worker

# Forked from a process that has done the imports, a worker starts in milliseconds.
_context = multiprocessing.get_context("forkserver")
_preloaded = []
_folder = None


def preload(*modules):
    """It counts only before the first worker starts."""
    _preloaded.extend(modules)
    _context.set_forkserver_preload(_preloaded)


preload("pytest", "structlog", "jsonschema", "protolink_bus.bus.nats", "tests.processes", "tests.crash.faults")


def record(name, **details):
    """In a worker: note an effect. Gives a mark that tells this run of it from every other."""
    mark = f"{name}#{uuid.uuid4().hex[:8]}"
    with open(_folder / "effects", "ab", buffering=0) as file:
        file.write(json.dumps({"name": name, "mark": mark, "pid": os.getpid(), **details}).encode() + b"\n")
    return mark


def is_open(name):
    return (_folder / f"gate-{name}").exists()


async def gate(name):
    """In a worker: wait until the test opens this gate."""
    while not is_open(name):
        await asyncio.sleep(0.02)


def blocking_gate(name):
    while not is_open(name):
        time.sleep(0.02)


def _serve(folder, build, prepare, settings):
    global _folder
    _folder = folder

    async def serve():
        built = build()
        worker = Worker(*(built if isinstance(built, list | tuple) else [built]), **settings)
        serving = asyncio.create_task(worker.serve())
        while not worker.ready and not serving.done():
            await asyncio.sleep(0.005)
        if worker.ready:
            (folder / f"ready-{os.getpid()}").touch()
        await serving

    if prepare:
        prepare()
    asyncio.run(serve())


class WorkerProcess:
    def __init__(self, target, *arguments):
        self._process = _context.Process(target=target, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid

    @property
    def exit_code(self):
        return self._process.exitcode

    def _send(self, number):
        if self.exit_code is None:
            os.kill(self.pid, number)

    def freeze(self):
        self._send(signal.SIGSTOP)

    def thaw(self):
        self._send(signal.SIGCONT)

    def terminate(self):
        self._send(signal.SIGTERM)

    def interrupt(self):
        self._send(signal.SIGINT)

    def kill(self):
        self._process.kill()
        self._process.join()

    async def exited(self):
        while self.exit_code is None:
            await asyncio.sleep(0.02)
        return self.exit_code


class Workers:
    """Starts workers with these settings, and kills those that are left when its `with` block ends."""

    def __init__(self, folder, **settings):
        self.folder, self.settings = Path(folder), settings
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "effects").touch()
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_all()

    async def start(self, build, prepare=None, **settings):
        """Returns once the worker takes tasks, or was killed. `prepare` runs first in its process."""
        worker = self.run(_serve, self.folder, build, prepare, self.settings | settings)
        while not (self.folder / f"ready-{worker.pid}").exists() and worker.exit_code != -signal.SIGKILL:
            assert worker.exit_code is None, "the worker did not start"
            await asyncio.sleep(0.01)
        return worker

    def run(self, function, *arguments):
        """Any module-level function, in a process of its own."""
        self._started.append(process := WorkerProcess(function, *arguments))
        return process

    def kill_all(self):
        for worker in self._started:
            worker.kill()

    def open(self, name):
        (self.folder / f"gate-{name}").touch()

    def effects(self, name=None):
        """What `record` has noted, in order."""
        *lines, _ = (self.folder / "effects").read_text().split("\n")
        return [each for each in map(json.loads, lines) if name in (None, each["name"])]

    def names(self):
        return [each["name"] for each in self.effects()]
