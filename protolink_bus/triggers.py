"""Start an agent or a named flow from messages on a subject, from a stream, or from other tasks' events.

A trigger runs in the workers that serve its target. A task's id comes from the stored message that caused it, so a
redelivery, a crash or a second replica submits the same task again, and that runs once.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec

from protolink_bus.agent import Agent
from protolink_bus.background import Background, log
from protolink_bus.bus import Delivery
from protolink_bus.client import events
from protolink_bus.client.submit import prepare, submit
from protolink_bus.data.content import Message, Part
from protolink_bus.data.context import RunContext
from protolink_bus.data.events import STORED_TYPES, RunEvent
from protolink_bus.data.ids import check_name, new_id, short_hash
from protolink_bus.data.task import Task, TaskState, check_state
from protolink_bus.data.values import as_text
from protolink_bus.errors import BusError, UsageError, suggest
from protolink_bus.flows import Flow
from protolink_bus.functions import call_function
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.subjects import token

__all__ = ["Received", "on_event", "on_stream", "on_subject"]

MAX_CHAIN = 10
"""How many triggers may follow from one another."""
MAX_WAITING_BYTES = 64 * 2**20
"""What a burst of live messages may take while they wait to be stored as tasks."""
MAX_RETRY_DELAY = 300.0
_BATCH = 32

_SUBJECT = re.compile(r"((\*|[^\s.*>]+)\.)*(\*|>|[^\s.*>]+)")
_OWN_STREAM = re.compile(r"(KV_|OBJ_)?PROTOLINK_.*")
_TRIGGERED = re.compile(r"trigger-[0-9a-f]{20}((?:-[0-9a-f]{8})+)")
"""A triggered task's id ends in the marks of the triggers that led to it."""


class Received(NamedTuple):
    """A NATS message."""

    subject: str
    data: bytes

    @property
    def text(self) -> str:
        return self.data.decode()

    def json(self) -> Any:
        return msgspec.json.decode(self.data)


def on_subject(
    target: Agent | Flow, subject: str, *, task: Callable[[Received], Any] | None = None, name: str | None = None
) -> None:
    """Start a task for each message on a subject. Nothing stores these, so one sent while no worker is up is missed.

    `task(message)` gives a `Task`, a prompt, or None to pass the message over. By default its body is the prompt.
    """
    _check_subject(subject)
    if re.match(r"[*>$]|(protolink|_INBOX)\.", subject):
        raise UsageError(f"{subject!r} covers the bus's own traffic, so it would feed itself. Use on_event for tasks.")
    _Trigger(target, name or subject, task or _as_task).add(partial(_listen, subject))


def on_stream(
    target: Agent | Flow,
    stream: str,
    subject: str = ">",
    *,
    task: Callable[[Received], Any] | None = None,
    name: str | None = None,
) -> None:
    """Start one task for each message that a JetStream stream holds or gets, if it matches `subject`."""
    _check_subject(subject)
    if not isinstance(stream, str) or not re.fullmatch(r"[^\s.*>/\\]+", stream):
        raise UsageError(f"{stream!r} is no stream's name. A subject goes after it: on_stream(agent, 'ORDERS', 'a.b').")
    if _OWN_STREAM.fullmatch(stream):
        raise UsageError(f"The stream {stream} is the mesh's own, so it would feed itself. Use on_event for tasks.")
    _Trigger(target, name or f"{stream} {subject}", task or _as_task).add(partial(_pull, stream, subject))


def on_event(
    target: Agent | Flow,
    type: str = "task.status",
    *,
    agent: Agent | Flow | str | None = None,
    state: str | None = None,
    task: Callable[[RunEvent], Any] | None = None,
    name: str | None = None,
) -> None:
    """Start one task for each stored event of this `type`, which may end in `.*`, from when it is first served.

    `agent` and `state` narrow that. It never fires for a task that it caused, directly or through other triggers.
    """
    types = _types_matching(type)
    check_state(state)
    if state is not None and "task.status" not in types:
        raise UsageError(
            f"{type} events have no state, so this would never fire. Leave out state=, or use task.status."
        )
    source = agent if agent is None or isinstance(agent, str) else _agent_of(agent).name

    def wanted(event: RunEvent) -> bool:
        return (
            event.type in types and source in (None, event.agent_name) and state in (None, event.payload.get("state"))
        )

    about = " ".join(filter(None, [type, state, source]))
    _Trigger(target, name or about, task or as_text).add(partial(_follow, wanted))


class _Trigger:
    def __init__(self, target: Agent | Flow, name: str, make: Callable[[Any], Any]) -> None:
        check_name("A trigger's name", name)
        if not callable(make):
            raise UsageError(f"task= is a function that makes a task of a message or event, not {make!r}.")
        self.agent, self.name, self._make = _agent_of(target), name, make
        self.mark = short_hash(f"{self.agent.name}\n{name}".encode())[:8]
        self.consumer = f"trigger-{token(self.agent.name)[:40]}-{self.mark}"

    def add(self, source: Callable[["_Trigger", Mesh], AbstractAsyncContextManager[None]]) -> None:
        if any(isinstance(each, _Trigger) and each.mark == self.mark for each in self.agent._plugins):
            raise UsageError(f"{self.agent.name!r} has a trigger {self.name!r} already. Give this one a name=.")
        self._source = source
        self.agent._plugins.append(self)

    def attach(self, mesh: Mesh) -> AbstractAsyncContextManager[None]:
        return self._source(self, mesh)

    async def fire(self, mesh: Mesh, cause: Received | RunEvent, identity: str, chain: str = "") -> None:
        made = await call_function(self._make, cause)
        if made is None:
            return
        task, _ = prepare(made, None)
        context = task.context or RunContext()
        task = msgspec.structs.replace(
            task,
            id=f"trigger-{short_hash(identity.encode())}{chain}-{self.mark}",
            context=msgspec.structs.replace(context, metadata=context.metadata | {"trigger": self.name}),
        )
        await submit(mesh, self.agent.name, task, new=True)

    def complain(self, what: str, error: Exception, **where: Any) -> None:
        log().error(what, agent=self.agent.name, trigger=self.name, **where, exc_info=error)


@asynccontextmanager
async def _listen(subject: str, trigger: _Trigger, mesh: Mesh) -> AsyncIterator[None]:
    waiting: asyncio.Queue[Received] = asyncio.Queue()
    room, dropped = MAX_WAITING_BYTES, 0

    def hear(subject: str, data: bytes, _: str) -> None:
        nonlocal room, dropped
        if room > 0:
            room -= len(data) + 200
            waiting.put_nowait(Received(subject, data))
        elif (dropped := dropped + 1) % 1000 == 1:
            log().error("a trigger is too far behind, and drops messages", trigger=trigger.name, dropped=dropped)

    async def work() -> None:
        nonlocal room
        while True:
            message = await waiting.get()
            try:
                await trigger.fire(mesh, message, new_id())
            except Exception as error:
                trigger.complain("a message started no task", error, subject=message.subject)
            room += len(message.data) + 200
            waiting.task_done()

    unsubscribe = await mesh.bus.subscribe(subject, hear, group=f"{trigger.consumer}.{mesh.subjects.prefix}")
    await mesh.bus.bounds(mesh.subjects.tasks_stream)  # after a round trip, the server has the subscription
    async with _running(work):
        try:
            yield
        finally:
            unsubscribe()
            with suppress(TimeoutError):
                await asyncio.wait_for(waiting.join(), mesh.settings.drain_timeout if mesh.bus.connected else 0)


@asynccontextmanager
async def _pull(stream: str, subject: str, trigger: _Trigger, mesh: Mesh) -> AsyncIterator[None]:
    waiting: asyncio.Queue[Delivery] = asyncio.Queue()
    name = "-".join(filter(None, [trigger.consumer, mesh.settings.namespace]))
    try:
        consumer = await mesh.bus.consume(stream, name, subject, mesh.settings.lease, waiting.put_nowait)
    except BusError as error:
        raise type(error)(f"A trigger of {trigger.agent.name!r} cannot read the stream {stream}: {error}") from None

    async def work() -> None:
        while True:
            consumer.want(_BATCH - waiting.qsize())
            message = await waiting.get()
            try:
                # With its time, since a stream that is made anew counts from 1 again.
                identity = f"{stream} {message.seq} {message.time:.6f}"
                await trigger.fire(mesh, Received(message.subject, message.data), identity)
            except Exception as error:
                trigger.complain("a message started no task, and will be tried again", error, sequence=message.seq)
                message.nak(min(2.0 ** min(message.attempt - 2, 10), MAX_RETRY_DELAY))
            else:
                message.ack()

    try:
        async with _running(work):
            yield
    finally:
        await consumer.close()
        while not waiting.empty():
            waiting.get_nowait().nak()


@asynccontextmanager
async def _follow(wanted: Callable[[RunEvent], bool], trigger: _Trigger, mesh: Mesh) -> AsyncIterator[None]:
    async def handle(event: RunEvent) -> None:
        chain = found[1] if (found := _TRIGGERED.fullmatch(event.root_id)) else ""
        if trigger.mark in chain:
            return
        if chain.count("-") >= MAX_CHAIN:
            log().error(f"{MAX_CHAIN} triggers in a row are the limit", trigger=trigger.name, task=event.task_id)
            return
        try:
            await trigger.fire(mesh, event, f"{event.event_id} {event.timestamp.timestamp()}", chain)
        except BusError:
            raise
        except Exception as error:  # events come in order, so trying again would hold up all the rest
            trigger.complain("an event started no task", error, event_id=event.event_id)

    async def work() -> None:
        while True:
            try:
                async with aclosing(events.consume(mesh, trigger.consumer, None, follow=True)) as stored:
                    async for event in stored:
                        if wanted(event):
                            await handle(event)
            except BusError as error:
                trigger.complain("a trigger is held up, and will try again", error)
                await asyncio.sleep(mesh.settings.lease)

    if trigger.consumer not in await mesh.cursors.all():
        _, newest = await mesh.bus.bounds(mesh.subjects.journal_stream)
        await mesh.cursors.save(trigger.consumer, f"{newest + 1}.0")
    async with _running(work):
        yield


@asynccontextmanager
async def _running(work: Callable[[], Any]) -> AsyncIterator[None]:
    background = Background()
    background.keep(work())
    try:
        yield
    finally:
        await background.close()


async def _as_task(message: Received) -> Task:
    try:
        part = Part.infer(message.text)
    except UnicodeDecodeError:
        part = Part.file(message.data)
    return Task.create(Message("user", [part]), metadata={"subject": message.subject})


def _agent_of(target: Agent | Flow) -> Agent:
    if isinstance(target, Agent):
        return target
    if isinstance(target, Flow) and target.name:
        return target._agent
    raise UsageError(f"A trigger works with an agent or a named flow, not {target!r}.")


def _types_matching(type: str) -> set[str]:
    check_name("An event's type", type)
    if type == "llm.stream":
        raise UsageError("llm.stream events are not stored, so they start nothing. Use llm.call.completed.")
    if found := {each for each in STORED_TYPES if each == type or (type.endswith(".*") and each.startswith(type[:-1]))}:
        return found
    if (state := type.removeprefix("task.")) in list(TaskState):
        raise UsageError(f"There is no event type {type!r}. Write state={state!r}, for task.status.")
    raise UsageError(f"There is no event type {type!r}.{suggest(type, STORED_TYPES)}")


def _check_subject(subject: str) -> None:
    if not isinstance(subject, str) or not _SUBJECT.fullmatch(subject):
        raise UsageError(f"{subject!r} is no NATS subject. It looks like 'orders.new', 'orders.*' or 'orders.>'.")
