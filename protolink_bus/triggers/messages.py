"""Tasks that start from messages on a subject, or in a stream."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec

from protolink_bus.agent import Agent
from protolink_bus.background import log
from protolink_bus.bus import Delivery
from protolink_bus.data.content import Message, Part
from protolink_bus.data.ids import new_id
from protolink_bus.data.task import Task
from protolink_bus.errors import BusError, UsageError
from protolink_bus.flows import Flow
from protolink_bus.mesh import Mesh
from protolink_bus.triggers.trigger import MAX_RETRY_DELAY, Trigger, running

MAX_WAITING_BYTES = 64 * 2**20
"""What a burst of live messages may take while they wait to be stored as tasks."""
_BATCH = 32

_SUBJECT = re.compile(r"((\*|[^\s.*>]+)\.)*(\*|>|[^\s.*>]+)")
_OWN_STREAM = re.compile(r"(KV_|OBJ_)?PROTOLINK_.*")


class Received(NamedTuple):
    """A NATS message."""

    subject: str
    data: bytes

    @property
    def text(self) -> str:
        return self.data.decode()

    def json(self) -> Any:
        """Parse the message's data as JSON."""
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
    Trigger(target, name or subject, task or _as_task).add(partial(_listen, subject))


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
    Trigger(target, name or f"{stream} {subject}", task or _as_task).add(partial(_pull, stream, subject))


@asynccontextmanager
async def _listen(subject: str, trigger: Trigger, mesh: Mesh) -> AsyncIterator[None]:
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
    async with running(work):
        try:
            yield
        finally:
            unsubscribe()
            with suppress(TimeoutError):
                await asyncio.wait_for(waiting.join(), mesh.settings.drain_timeout if mesh.bus.connected else 0)


@asynccontextmanager
async def _pull(stream: str, subject: str, trigger: Trigger, mesh: Mesh) -> AsyncIterator[None]:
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
        async with running(work):
            yield
    finally:
        await consumer.close()
        while not waiting.empty():
            waiting.get_nowait().nak()


async def _as_task(message: Received) -> Task:
    try:
        part = Part.infer(message.text)
    except UnicodeDecodeError:
        part = Part.file(message.data)
    return Task.create(Message("user", [part]), metadata={"subject": message.subject})


def _check_subject(subject: str) -> None:
    if not isinstance(subject, str) or not _SUBJECT.fullmatch(subject):
        raise UsageError(f"{subject!r} is no NATS subject. It looks like 'orders.new', 'orders.*' or 'orders.>'.")
