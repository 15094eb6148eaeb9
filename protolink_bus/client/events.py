"""Reading events: a tree's from its journals, the mesh's live, and the mesh's for a named consumer."""

import asyncio
import sys
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import aclosing, asynccontextmanager, suppress
from typing import cast

import msgspec

from protolink_bus.bus.base import EVERYTHING
from protolink_bus.bus.watch import POLL, Notifier
from protolink_bus.data.events import RunEvent
from protolink_bus.data.ids import check_name, child_id
from protolink_bus.data.wire import DELETED
from protolink_bus.errors import DeletedError, NotFoundError, ProtolinkError, StoreFullError, UsageError
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.cursors import START, Position, parse_cursor
from protolink_bus.mesh.journals import Entries
from protolink_bus.mesh.status import get_task, is_over
from protolink_bus.mesh.subjects import place, token

MAX_LIVE_BYTES = 16 * 2**20
"""What a slow reader may fall behind by on live messages, before the oldest are dropped."""

_event = msgspec.json.Decoder(RunEvent).decode


class _Buffer:
    def __init__(self, limit: int) -> None:
        self._items: deque[bytes] = deque()
        self._room = limit

    def add(self, data: bytes) -> None:
        self._items.append(data)
        self._room -= len(data)
        while self._room < 0:
            self._room += len(self._items.popleft())

    def __bool__(self) -> bool:
        return bool(self._items)

    def take(self) -> list[RunEvent]:
        events = []
        while self._items:
            self._room += len(data := self._items.popleft())
            with suppress(msgspec.DecodeError, ValueError, RecursionError):
                events.append(_event(data))
        return events


async def _stored(entries: Entries) -> AsyncIterator[tuple[Position, RunEvent]]:
    async for message, entry in entries:
        for count, event in enumerate(entry.events, 1):
            event.cursor = f"{message.seq}.{count}"
            yield (message.seq, count), event


async def of_tree(mesh: Mesh, task_id: str, after: str | None, follow: bool) -> AsyncGenerator[RunEvent, None]:
    async with watch(mesh, task_id, after, follow) as events:
        async for event in events:
            yield event


@asynccontextmanager
async def watch(mesh: Mesh, task_id: str, after: str | None, follow: bool) -> AsyncIterator[AsyncIterator[RunEvent]]:
    async with aclosing(_tree(mesh, task_id, after, follow)) as events:
        await anext(events)
        yield cast(AsyncIterator[RunEvent], events)


async def _tree(mesh: Mesh, task_id: str, after: str | None, follow: bool) -> AsyncGenerator[RunEvent | None, None]:
    """None once it listens. Stored events always come from the journals, in order, so none is missed or doubled."""
    start, seq, pause = parse_cursor(after), 0, 0.25
    notifier, tokens, stale = Notifier(), _Buffer(2**20), True
    members, unfinished = {task_id}, {task_id}
    streaming: dict[tuple[str, str | None], int] = {}

    def hear(subject: str, data: bytes, _: str) -> None:
        nonlocal stale
        if subject.endswith(".llm.stream"):
            tokens.add(data)
        else:
            stale = True
        notifier.notify()

    def current(live: list[RunEvent]) -> list[RunEvent]:
        return [each for each in live if streaming.get((each.task_id, each.step)) == each.payload.get("attempt", -1)]

    root = place(task_id).partition(".")[0]
    async with notifier.on(mesh.bus, f"{mesh.subjects.prefix}.events.*.{root}.>", listener=hear):
        yield None
        heard: list[RunEvent] = []
        while True:
            heard += tokens.take()
            if stale:
                stale = False
                async for position, event in _stored(mesh.journals.tree_entries(task_id, seq)):
                    seq = position[0]
                    if event.task_id not in members:
                        continue
                    step = (event.task_id, event.step)
                    if step in streaming:  # its tokens go before its end
                        heard += tokens.take()
                        for live in current([each for each in heard if (each.task_id, each.step) == step]):
                            yield live
                        heard = [each for each in heard if (each.task_id, each.step) != step or not current([each])]
                        del streaming[step]
                    if event.type in ("llm.call.started", "action.started"):
                        streaming[step] = event.sequence
                    if child := event.type == "action.started" and event.payload.get("child_id"):
                        members.add(child)
                        unfinished.add(child)
                    elif event.type == "action.failed":  # it could not be submitted
                        unfinished.discard(child_id(event.task_id, event.step or ""))
                    elif event.final:
                        unfinished.discard(event.task_id)
                    if position > start:
                        yield event
            for live in current(heard):
                yield live
            # Tokens of a call whose start we have not read yet are kept for the next round.
            heard = [each for each in heard if not current([each])] if stale else []
            if not seq and pause == 0.25:
                await get_task(mesh, task_id)  # raises if there is no such task
            if not unfinished or not follow:
                return
            if not await notifier.wait(pause):
                if await _only_cancelled_remain(mesh, unfinished):
                    follow = False
                stale, pause = await mesh.journals.tree_has_grown(task_id, seq) or stale, min(pause * 2, POLL)
                if stale and (head := await mesh.journals.head(task_id)) and head.replica == DELETED:
                    raise DeletedError(f"Task {task_id} was deleted.")
            elif not tokens:
                stale = True


async def _only_cancelled_remain(mesh: Mesh, unfinished: set[str]) -> bool:
    """Tasks that were cancelled while their agents were down have ended, though no worker has recorded it."""
    if not await mesh.cancels.any_in_tree(next(iter(unfinished))):
        return False
    for task_id in list(unfinished):
        with suppress(NotFoundError):
            task = await get_task(mesh, task_id)
            if not (is_over(task) and task.status_message) or mesh.registry.may_be_out_of_sight(task.agent or ""):
                return False
    return True


async def live(mesh: Mesh, agent: str | None, type: str | None) -> AsyncGenerator[RunEvent, None]:
    types = ">" if type is None else ".".join(map(token, type.split(".")))
    if type is not None and type.endswith(".*"):
        types = f"{types.rpartition('.')[0]}.>"
    notifier, buffer = Notifier(), _Buffer(MAX_LIVE_BYTES)

    def hear(subject: str, data: bytes, _: str) -> None:
        buffer.add(data)
        notifier.notify()

    subject = f"{mesh.subjects.prefix}.events.{'*' if agent is None else token(agent)}.*.*.{types}"
    async with notifier.on(mesh.bus, subject, listener=hear):
        await mesh.bus.confirm(subject)
        while True:
            await notifier.wait()
            for event in buffer.take():
                yield event


async def of_mesh(mesh: Mesh, after: str | None, follow: bool) -> AsyncGenerator[RunEvent | None, None]:
    """Every stored event of the mesh, with a None each time that it has caught up."""
    position, notifier, checked = parse_cursor(after), Notifier(), -1
    async with notifier.on(mesh.bus, *([f"{mesh.subjects.prefix}.events.>"] if follow else [])):
        while True:
            if checked != notifier.reconnects and position > START:  # the places of lost writes go to new events
                checked = notifier.reconnects
                last = (await mesh.bus.bounds(mesh.subjects.journal_stream))[1]
                position = min(position, (last, sys.maxsize))
            async for reached, event in _stored(mesh.journals.entries(EVERYTHING, max(position[0] - 1, 0))):
                if reached > position:
                    position = reached
                    yield event
            yield None
            if not follow:
                return
            await notifier.wait()


async def consume(mesh: Mesh, name: str, types: Collection[str] | None, follow: bool) -> AsyncGenerator[RunEvent, None]:
    check_name("A consumer's name", name)
    if isinstance(types, str):
        raise UsageError("`types` is a list of event types, not one string.")
    saved = (await mesh.cursors.all()).get(name)
    handled, unsaved = saved or "{}.{}".format(*START), 0
    try:
        async for event in of_mesh(mesh, handled, follow):
            if saved is None or (handled != saved and (event is None or unsaved >= 500)):
                with suppress(StoreFullError):  # it is saved with the next, and until then holds expiry back
                    await mesh.cursors.save(name, handled)
                    saved = handled
                unsaved = 0
            if event is not None:
                if types is None or event.type in types:
                    yield event
                handled, unsaved = event.cursor or handled, unsaved + 1
    finally:
        if handled != saved:
            with suppress(ProtolinkError, TimeoutError):
                async with asyncio.timeout(1):
                    await mesh.cursors.save(name, handled)
