"""A process's share of the mesh: it serves agents until it is stopped."""

import asyncio
import gc
import re
import signal
import socket
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING, Any, Protocol, Self

import msgspec

from protolink_bus.background import Background, log
from protolink_bus.data.ids import new_id
from protolink_bus.data.wire import Cancel, Heartbeat, Notice
from protolink_bus.errors import PermissionDeniedError, ProtolinkError, UsageError
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.registry import card_digest
from protolink_bus.mesh.retention import Retention
from protolink_bus.runtime.departure import hand_over
from protolink_bus.runtime.endings import TAKEN
from protolink_bus.runtime.execution import Execution
from protolink_bus.runtime.host import Host, Slots
from protolink_bus.runtime.sinks import EventSink, Sinks
from protolink_bus.runtime.station import Station
from protolink_bus.settings import Settings

if TYPE_CHECKING:
    from protolink_bus.agent import Agent

REPEATABLE_GRACE = 1.0
"""How long a stopping worker waits for work that another can simply do again."""
YOUNG_OBJECTS = 20_000
"""Python's default has the garbage collector walk each task in flight many times, for a third of a worker's time."""

_notice = msgspec.json.Decoder(Notice).decode


class Servable(Protocol):
    """An agent, or something made of agents, such as a flow."""

    def served_agents(self) -> Iterable["Agent"]: ...


class Worker:
    """Serves agents, sharing each one's queue with its other replicas. The keyword arguments are `Settings`."""

    def __init__(self, *agents: Servable, sinks: Sequence[EventSink] = (), **settings: Any) -> None:
        for each in agents:
            if not hasattr(each, "served_agents"):
                raise UsageError(f"A worker serves agents and named flows, not {each!r}. Give the bus as url=.")
        self.agents = list(dict.fromkeys(agent for each in agents for agent in each.served_agents()))
        for name, count in Counter(agent.name for agent in self.agents).items():
            if count > 1:
                raise UsageError(f"Two different agents are named {name!r}.")
        self.settings = Settings.load(**settings)
        self.id = f"{re.sub(r'[^A-Za-z0-9-]', '-', socket.gethostname())[:32]}-{new_id()[-8:]}"
        self._sinks = sinks
        self._running: dict[str, Execution] = {}
        self._stations: list[Station] = []
        self._stack: AsyncExitStack | None = None

    @property
    def ready(self) -> bool:
        """Whether it takes tasks: started, not stopping, and connected."""
        return self._stack is not None and self.mesh.bus.connected

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def serve(self) -> None:
        """Be the process's main job: start if need be, run until SIGTERM or SIGINT, then drain."""
        stopping, loop = asyncio.Event(), asyncio.get_running_loop()
        with suppress(NotImplementedError):  # Windows
            for number in signal.SIGTERM, signal.SIGINT:
                loop.add_signal_handler(number, stopping.set)
        await self.start()
        try:
            await stopping.wait()
        finally:
            with suppress(NotImplementedError):  # a second signal ends the process
                for number in signal.SIGTERM, signal.SIGINT:
                    loop.remove_signal_handler(number)
            await self.stop()

    async def start(self) -> None:
        """Returns once the agents are registered, and take tasks."""
        if self._stack is not None:
            return
        if 0 < gc.get_threshold()[0] < YOUNG_OBJECTS:
            gc.set_threshold(YOUNG_OBJECTS)
        async with AsyncExitStack() as stack:
            self.mesh = mesh = await Mesh.connect(self.settings, patient=True)
            stack.push_async_callback(mesh.bus.close)
            work, chores, quarantine = Background(), Background(), asyncio.Lock()
            sinks = Sinks(self._sinks) if self._sinks else None
            for sink in self._sinks:
                if hasattr(sink, "_open"):  # the telemetry sinks, which read journals and flush at the end
                    await stack.enter_async_context(sink._open(mesh))
            self._stations = []
            for agent in self.agents:
                card, tools, resources = await stack.enter_async_context(agent._open())
                slots = Slots(agent.max_concurrency or self.settings.max_concurrency)
                host = Host(agent, card, tools, resources, mesh, self.id, slots, work, sinks, quarantine)
                self._stations.append(Station(host, self._running))
            stack.push_async_callback(chores.close)
            if sinks:
                chores.start(sinks.deliver())
                stack.push_async_callback(_briefly, sinks.drained)
            stack.push_async_callback(work.close)
            self._work = work
            await mesh.bus.subscribe(mesh.subjects.replica(self.id), self._on_notice)
            await mesh.cancels.follow(chores, self._on_cancel)
            tidying = chores.start(self._tidy())  # before our first write, for which a full store has no room
            for station in self._stations:
                await station.open()
                stack.push_async_callback(station.stop_pulling)
                await mesh.registry.register(station.host.card)
            digests = {station.host.card.name: card_digest(station.host.card) for station in self._stations}
            await mesh.registry.beat(self.id, heartbeat := Heartbeat(self.settings.lease, digests))
            await mesh.registry.follow(chores)
            chores.start(self._extend_leases())
            self._upkeep = [chores.start(self._beat(heartbeat)), tidying]
            mesh.bus.on_reconnect.add(self._extend_now)
            for station in self._stations:
                station.pull()
            for agent in self.agents:
                for companion in agent._plugins:
                    await stack.enter_async_context(companion(mesh))
            self._stack = stack.pop_all()

    async def stop(self) -> None:
        """Take no more tasks, let the effects under way finish, and hand what is unfinished to other replicas."""
        if (stack := self._stack) is None:
            return
        self._stack = None
        async with stack:
            for chore in self._upkeep:
                chore.cancel()
            stopping = [station.stop_pulling() for station in self._stations]
            for execution in list(self._running.values()):
                execution.drain()
            await asyncio.gather(*stopping)
            await _briefly(lambda: self.mesh.registry.beat(self.id, None))
            began, limit = time.monotonic(), self.settings.drain_timeout
            while any(station.busy for station in self._stations):
                waited = time.monotonic() - began
                for execution in list(self._running.values()):
                    if waited >= (limit if execution.steps.pinned else min(limit, REPEATABLE_GRACE)):
                        hand_over(execution)
                if waited > (limit if self.mesh.bus.connected else 0) + 2:  # leases will see to the rest
                    break
                await asyncio.sleep(0.001 if waited < 0.1 else 0.02)
            for execution in list(self._running.values()):
                hand_over(execution)

    def _on_cancel(self, cancel: Cancel) -> None:
        for execution in list(self._running.values()):
            if cancel.cancel in execution.history.lineage:
                execution.cancel(cancel)

    def _on_notice(self, subject: str, data: bytes, reply: str) -> None:
        try:
            notice = _notice(data)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return
        execution = self._running.get(notice.task_id)
        # Until its claim is stored, an execution may yet be beaten.
        taken = execution is not None and not execution.closed and execution.writer.confirmed_at > 0
        if execution and taken and notice.message not in (None, execution.message.seq):
            self._work.start(self._receive(execution, notice.message or 0, reply))
            return
        if execution and taken and notice.step is not None:
            execution.steps.signal(notice.step, notice.outcome)
            # The child stores no wake-up if we take it. Only an append from now on proves that we are still the owner.
            if reply:
                execution.writer.stored().add_done_callback(
                    lambda stored: self.mesh.bus.publish(reply, b"0" if stored.cancelled() else TAKEN)
                )
                return
        if reply:
            self.mesh.bus.publish(reply, TAKEN if taken else b"0")

    async def _receive(self, execution: Execution, seq: int, reply: str) -> None:
        message = await self.mesh.queues.get(seq)
        taken = (
            message is not None and message.task_id == execution.history.task_id and await execution.receive(message)
        )
        if reply:
            self.mesh.bus.publish(reply, TAKEN if taken else b"0")

    def _extend_now(self) -> None:
        for station in self._stations:
            station.extend_leases()

    async def _extend_leases(self) -> None:
        while True:
            await asyncio.sleep(self.settings.lease / 4)
            if self.mesh.bus.connected:
                self._extend_now()

    async def _beat(self, heartbeat: Heartbeat) -> None:
        while True:
            await asyncio.sleep(self.settings.lease / 4)
            with suppress(ProtolinkError):
                await self.mesh.registry.beat(self.id, heartbeat)

    async def _tidy(self) -> None:
        retention, seconds = Retention(self.mesh), self.settings.retention
        while True:
            await asyncio.sleep(min(max(seconds / 4, 0.1), 60) if seconds else 60)
            cards = await self.mesh.registry.cards()
            # One replica is enough. In a full store none can say that it is up, and then all do it.
            served = (cards[agent.name] for agent in self.agents if agent.name in cards)
            ours = {card.name for card in served if card.replicas[:1] in ([], [self.id])}
            try:
                await self.mesh.cancels.forget_expired()
                if ours:
                    await self.mesh.registry.forget_replicas(time.time() - 3600)
                if ours and seconds:
                    first = min((each for card in cards.values() for each in card.replicas), default=self.id)
                    await retention.sweep(set(cards) if first == self.id else None, ours)
            except PermissionDeniedError as error:
                log().warning("this worker may not expire tasks", cause=str(error))
                return
            except ProtolinkError as error:
                log().warning("expiring tasks failed, and will be tried again", cause=str(error))


async def _briefly(work: Any) -> None:
    with suppress(TimeoutError, ProtolinkError):
        async with asyncio.timeout(1):
            await work()
