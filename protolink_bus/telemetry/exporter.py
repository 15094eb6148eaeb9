"""Sends each task somewhere once it has ended.

A task is read back from its journal, so it makes no difference which processes ran it, and a backlog is only ids.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from itertools import islice

from protolink_bus.background import Background, log
from protolink_bus.client import AgentClient
from protolink_bus.client.events import of_mesh
from protolink_bus.data.events import RunEvent
from protolink_bus.data.ids import check_name
from protolink_bus.errors import BusError, ProtolinkError, UsageError
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.cursors import START
from protolink_bus.mesh.history import History

BATCH = 50
MAX_BACKLOG = 100_000
GATHER_SECONDS = 0.2
LONGEST_PAUSE = 30.0
LONGEST_RETRY_AFTER = 3600.0
CLOSE_SECONDS = 3.0


class ExportError(ProtolinkError):
    """The destination did not take a batch. It is tried again, but not before `retry_after` seconds."""

    code = "export_failed"

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def agent_names(agents: Collection[str] | None) -> frozenset[str] | None:
    if isinstance(agents, str):
        raise UsageError("`agents` is a list of names, not one string.")
    return None if agents is None else frozenset(agents)


class Exporter(ABC):
    """An `EventSink` for ended tasks. With `agents`, only for theirs."""

    def __init__(self, agents: Collection[str] | None = None) -> None:
        self.agents = agent_names(agents)
        self._lane: _Lane | None = None
        self._heard_of: set[str] = set()
        self._hears_all = False

    @abstractmethod
    async def _write(self, tasks: Sequence[History]) -> None:
        """Raises `ExportError`."""

    async def _completed(self, tasks: list[History], mesh: Mesh) -> list[History]:
        """The tasks, with any others that must be written beside them."""
        return tasks

    def _covers(self, agent: str) -> bool:
        return self.agents is None or agent in self.agents

    def _is_own(self, agent: str) -> bool:
        """Whether the agent's events come here, and not just to the sinks of some other worker."""
        return self._hears_all or agent in self._heard_of

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[None]:
        yield

    async def emit(self, event: RunEvent) -> None:
        """Queue a task for export when its final event arrives."""
        if self._lane is None:
            raise UsageError(f"{type(self).__name__} is not open: give it to Worker(sinks=...) or to feed().")
        self._heard_of.add(event.agent_name)
        if event.final and self._covers(event.agent_name):
            self._lane.add(event)

    @asynccontextmanager
    async def attach(self, mesh: Mesh, whole_mesh: bool = False) -> AsyncIterator["_Lane"]:
        """Export for as long as this context is open. A worker or `feed` opens it."""
        if self._lane is not None:
            raise UsageError(f"This {type(self).__name__} is in use. Give each worker one of its own.")
        self._lane = lane = _Lane(self, mesh)
        self._hears_all = whole_mesh
        try:
            async with self._connected(), lane.running():
                yield lane
        finally:
            self._lane = None


class _Lane:
    """One exporter's backlog, so that a slow destination holds up no other."""

    def __init__(self, exporter: Exporter, mesh: Mesh) -> None:
        self._exporter, self._mesh, self._name = exporter, mesh, type(exporter).__name__
        self._backlog: deque[tuple[str, str]] = deque()
        self._filled, self._hurry, self._empty = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._empty.set()
        self._dropped = 0

    def add(self, event: RunEvent) -> None:
        if len(self._backlog) >= MAX_BACKLOG:
            self._dropped += 1
            return
        self._backlog.append((event.task_id, event.agent_name))
        self._empty.clear()
        self._filled.set()

    async def flush(self) -> None:
        if self._backlog:
            self._hurry.set()
            await self._empty.wait()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        background = Background()
        background.keep(self._deliver())
        try:
            yield
        finally:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.flush(), CLOSE_SECONDS)
            await background.close()
            if left := len(self._backlog) + self._dropped:
                log().warning("tasks were not exported", sink=self._name, tasks=left)

    async def _deliver(self) -> None:
        while True:
            await self._filled.wait()
            await self._pause(GATHER_SECONDS)
            while self._backlog:
                batch = list(islice(self._backlog, BATCH))
                await self._send(batch)
                for _ in batch:
                    self._backlog.popleft()
            self._filled.clear()
            self._empty.set()
            if self._dropped:
                log().warning("tasks were not exported", sink=self._name, tasks=self._dropped)
                self._dropped = 0

    async def _send(self, batch: list[tuple[str, str]]) -> None:
        pause = 0.5
        while True:
            try:
                loaded = await asyncio.gather(*(self._mesh.journals.load(*each) for each in batch))
                ended = [each for each in loaded if each and each.state.ended]
                return await self._exporter._write(await self._exporter._completed(ended, self._mesh))
            except (ExportError, BusError) as error:
                asked = min(getattr(error, "retry_after", None) or 0, LONGEST_RETRY_AFTER)
                log().warning("an export failed", sink=self._name, cause=str(error), retry_in=max(pause, asked))
            except Exception as error:  # a journal that no worker wrote must not take others with it
                if len(batch) == 1:
                    log().error("a task cannot be exported", sink=self._name, task=batch[0][0], cause=repr(error))
                else:
                    for each in batch:
                        await self._send([each])
                return None
            await asyncio.sleep(asked)  # which no flush cuts short
            await self._pause(max(pause - asked, 0))
            pause = min(pause * 2, LONGEST_PAUSE)

    async def _pause(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._hurry.wait(), seconds)
        self._hurry.clear()


async def feed(client: AgentClient, name: str, *exporters: Exporter, follow: bool = True) -> None:
    """Export the whole mesh as the consumer `name`, from where it left off, as `client.consume(name)` reads it.

    Its place moves only past what every exporter has delivered, so it misses nothing. A crash may repeat a few tasks.
    """
    check_name("A consumer's name", name)
    mesh = client.mesh
    if (saved := (await mesh.cursors.all()).get(name)) is None:
        await mesh.cursors.save(name, saved := "{}.{}".format(*START))
    async with AsyncExitStack() as stack:
        lanes = [await stack.enter_async_context(each.attach(mesh, whole_mesh=True)) for each in exporters]
        reached, unsaved = saved, 0
        async for event in await stack.enter_async_context(aclosing(of_mesh(mesh, saved, follow))):
            if event is not None:
                reached, unsaved = event.cursor or reached, unsaved + event.final
                for exporter in exporters:
                    await exporter.emit(event)
            if reached != saved and (event is None or unsaved >= 10 * BATCH):
                await asyncio.gather(*(lane.flush() for lane in lanes))
                await mesh.cursors.save(name, saved := reached)
                unsaved = 0
