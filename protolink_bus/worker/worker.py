"""A process's share of the mesh: it serves agents until it is stopped."""

import asyncio
import gc
import re
import signal
import socket
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple, Self, Unpack

import msgspec

from protolink_bus.agent import Agent
from protolink_bus.background import Background, log, on_death
from protolink_bus.data.card import AgentCard
from protolink_bus.data.ids import new_id
from protolink_bus.data.wire import Cancel, Notice
from protolink_bus.engine import hooks
from protolink_bus.engine.branches import here, inside
from protolink_bus.engine.environment import Environment, Slots
from protolink_bus.engine.execution import Execution, Exit
from protolink_bus.engine.quarantine import Quarantine
from protolink_bus.engine.sinks import EventSink, Sinks
from protolink_bus.errors import PermissionDeniedError, ProtolinkError, UsageError, WorkerError
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.limits import Line
from protolink_bus.mesh.retention import Retention
from protolink_bus.plugins import Plugin
from protolink_bus.settings import Settings, SettingsOptions
from protolink_bus.worker import old_lines
from protolink_bus.worker.dispatcher import Dispatcher
from protolink_bus.worker.endings import TAKEN
from protolink_bus.worker.presence import Presence
from protolink_bus.worker.serving import Servable, opened

REPEATABLE_GRACE = 1.0
"""How long a stopping worker waits for work that another can simply do again."""
YOUNG_OBJECTS = 20_000
"""Python's default has the garbage collector walk each task in flight many times, for a third of a worker's time."""

_notice = msgspec.json.Decoder(Notice).decode


class Load(NamedTuple):
    agent: str
    version: str
    free_slots: int
    tasks_in_memory: int
    abandoned_threads: int


class Worker:
    """Serves agents, sharing each one's queue with its other replicas. The keyword arguments are `Settings`."""

    def __init__(self, *agents: Servable, sinks: Sequence[EventSink] = (), **settings: Unpack[SettingsOptions]) -> None:
        for each in agents:
            if not hasattr(each, "served_agents"):
                raise UsageError(f"A worker serves agents and named flows, not {each!r}. Give the bus as url=.")
        self.agents = list(dict.fromkeys(agent for each in agents for agent in each.served_agents()))
        for name, count in Counter(agent.name for agent in self.agents).items():
            if count > 1:
                raise UsageError(f"Two different agents are named {name!r}.")
        self.settings = Settings.load(**settings)
        self.id = f"{re.sub(r'[^A-Za-z0-9-]', '-', socket.gethostname())[:32]}-{new_id()[-8:]}"
        self.sinks = list(sinks)
        self._running: dict[str, Execution] = {}
        self._dispatchers: list[Dispatcher] = []
        self._stack: AsyncExitStack | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._should_stop = asyncio.Event()
        self._failure: WorkerError | None = None

    @property
    def ready(self) -> bool:
        """Whether it takes tasks: started, not stopping, connected, and hearing its queues."""
        return self._stack is not None and self._failure is None and self.mesh.bus.is_working

    def _load(self) -> list[Load]:
        in_memory = Counter(each.history.agent for each in self._running.values())
        return [
            Load(
                each.agent.name,
                each.served.card.version,
                each.environment.slots.free,
                in_memory[each.agent.name],
                each.environment.abandoned.running.total(),
            )
            for each in self._dispatchers
        ]

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def serve(self) -> None:
        """Be the process's main job: start if need be, run until SIGTERM or SIGINT, then drain."""
        loop = asyncio.get_running_loop()
        with suppress(NotImplementedError):  # Windows
            for number in signal.SIGTERM, signal.SIGINT:
                loop.add_signal_handler(number, self._should_stop.set)
        await self.start()
        try:
            await self._should_stop.wait()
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
        self._failure = self._stopping = None
        # The worker may be started by a task's code, as `Flow.execute` can be, and is then no part of that code.
        tokens = here.set(None), inside.set((None, "")), on_death.set(self._on_death)
        try:
            async with AsyncExitStack() as stack:
                await self._open(stack)
                self._stack = stack.pop_all()
        finally:
            here.reset(tokens[0])
            inside.reset(tokens[1])
            on_death.reset(tokens[2])

    async def _open(self, stack: AsyncExitStack) -> None:
        stack.enter_context(hooks.installed(asyncio.get_running_loop()))
        self.mesh = mesh = await Mesh.connect(self.settings, patient=True)
        stack.push_async_callback(mesh.bus.close)
        self._work, chores, quarantine = Background(), Background(), Quarantine()
        sinks = Sinks(self.sinks) if self.sinks else None

        def environment(agent: Agent, card: AgentCard) -> Environment:
            slots = Slots(agent.max_concurrency or self.settings.max_concurrency)
            line = Line(mesh, agent.name, self.id, agent.limits) if agent.limits else None
            return Environment(mesh, self.id, card.version, slots, self._work, sinks, quarantine, line)

        self._dispatchers = []
        for agent in self.agents:
            served = await stack.enter_async_context(opened(agent, partial(environment, agent)))
            if line := served.environment.line:
                await stack.enter_async_context(line.running())
            self._dispatchers.append(Dispatcher(agent, served, self._running))
        plugins = await stack.enter_async_context(AsyncExitStack())
        stack.push_async_callback(chores.close)
        if sinks:
            chores.keep(sinks.deliver())
            stack.push_async_callback(_briefly, sinks.drained)
        stack.push_async_callback(self._work.close)
        await mesh.bus.subscribe(mesh.subjects.replica(self.id), self._on_notice)
        await mesh.cancels.follow(chores, self._on_cancel)
        self._upkeep = upkeep = Background()
        stack.push_async_callback(upkeep.close)
        upkeep.keep(self._tidy())  # before our first write, for which a full store has no room
        presence = Presence(mesh, self.id, self._dispatchers)
        for dispatcher in self._dispatchers:
            stack.push_async_callback(dispatcher.intake.close)
            await dispatcher.intake.open()
            await presence.register(dispatcher.agent.name)
        await mesh.registry.follow(chores)
        own = [each for each in self.sinks if isinstance(each, Plugin)]
        for plugin in *own, *(each for agent in self.agents for each in agent._plugins):
            await plugins.enter_async_context(plugin.attach(mesh))
        await presence.beat()
        chores.keep(self._extend_leases())
        chores.keep(self._stop_if_refused())
        upkeep.keep(presence.keep_up())
        upkeep.keep(old_lines.keep_clearing(mesh, [agent.name for agent in self.agents if not agent.limits]))
        mesh.bus.on_reconnect.add(self._extend_now)
        for dispatcher in self._dispatchers:
            dispatcher.intake.pull()

    async def stop(self) -> None:
        """Take no more tasks, let the effects under way finish, and hand what is unfinished to other replicas.

        Raises `WorkerError` if the worker has had to stop by itself.
        """
        self._should_stop.clear()
        if self._stack is not None:
            stack, self._stack = self._stack, None
            async with stack:
                await (self._stopping or self._drain())
        if failure := self._failure:
            self._failure = None
            raise failure

    def _on_death(self, name: str, error: BaseException | None) -> None:
        """Without that task we might look alive, and lose our leases or miss a cancel."""
        self._fail(f"its {name} has died: {error!r}.", error)

    async def _stop_if_refused(self) -> None:
        error = await self.mesh.bus.faults.fatal()
        self._fail(f"the bus has refused it for {self.settings.outage_timeout:g} s. {error}", error)

    def _fail(self, why: str, error: BaseException | None) -> None:
        if self._failure is None and self._stack is not None:
            self._failure = WorkerError(f"The worker has stopped, since {why}")
            self._failure.__cause__ = error
            log().critical("the worker stops", cause=why, exc_info=error)
            self._stopping = asyncio.create_task(self._drain(), context=Context())
            self._should_stop.set()

    async def _drain(self) -> None:
        stopping = [dispatcher.intake.close() for dispatcher in self._dispatchers]
        for execution in list(self._running.values()):
            execution.drain()
        await asyncio.gather(self._upkeep.close(), *stopping)
        await _briefly(lambda: self.mesh.registry.beat(self.id, None))
        began, limit = time.monotonic(), self.settings.drain_timeout
        while any(dispatcher.intake.held for dispatcher in self._dispatchers):
            waited = time.monotonic() - began
            for execution in list(self._running.values()):
                is_costly = execution.steps.effects or execution.steps.is_calling_model
                if waited >= (limit if is_costly else min(limit, REPEATABLE_GRACE)):
                    execution.close(Exit.HANDED_OVER, force=True)
            if waited > (limit if self.mesh.bus.connected else 0) + 2:  # leases will see to the rest
                break
            await asyncio.sleep(0.001 if waited < 0.1 else 0.02)
        for execution in list(self._running.values()):
            execution.close(Exit.HANDED_OVER, force=True)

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
        taken = execution is not None and execution.is_open and execution.journal.confirmed_at > 0
        if execution and taken and notice.message not in (None, execution.message.seq):
            self._work.start(self._receive(execution, notice.message or 0, reply))
            return
        if execution and taken and notice.step is not None:
            execution.steps.signal(notice.step, notice.outcome)
            # The child stores no wake-up if we take it. Only an append from now on proves that we are still the owner.
            if reply:
                execution.journal.stored().add_done_callback(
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
        for dispatcher in self._dispatchers:
            dispatcher.intake.extend_leases()

    async def _extend_leases(self) -> None:
        while True:
            await asyncio.sleep(self.settings.lease / 4)
            if self.mesh.bus.connected:
                self._extend_now()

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
                    await self.mesh.registry.forget_replicas(3600)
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
