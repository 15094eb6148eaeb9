"""Stored cancels. One record reaches a whole tree, whichever of its workers are up."""

from collections.abc import Callable, Sequence

import msgspec

from protolink_bus.background import Background
from protolink_bus.bus import Bus, Stored
from protolink_bus.bus.watch import Mirror
from protolink_bus.data.ids import root_of
from protolink_bus.data.values import encode
from protolink_bus.data.wire import Cancel
from protolink_bus.mesh.queues import Queues
from protolink_bus.mesh.subjects import Subjects, place, untoken


class Cancels:
    def __init__(self, bus: Bus, subjects: Subjects, queues: Queues) -> None:
        self._bus, self._subjects, self._queues = bus, subjects, queues
        self._stream = subjects.records_stream
        self._mirror = Mirror(bus, self._stream, f"{subjects.prefix}.cancel.>", self._apply, lambda: None)
        self._trees: set[str] = set()

    async def send(self, agent: str, cancel: Cancel) -> None:
        """The queue message goes first: it wakes a parked task, and its worker stores the record if we cannot."""
        await self._queues.cancel(agent, cancel)
        await self.store(cancel)

    async def store(self, cancel: Cancel) -> None:
        await self._bus.append(self._stream, self._subject(cancel.cancel), encode(cancel))

    async def find(self, lineage: Sequence[str]) -> Cancel | None:
        """The cancel that covers the last task of this lineage, as the store has it now."""
        if await self.any_in_tree(lineage[0]):
            for task_id in lineage:
                async for message in self._bus.scan(self._stream, self._subject(task_id)):
                    if cancel := self._decode(message):
                        return cancel
        return None

    async def any_in_tree(self, task_id: str) -> bool:
        return await self._bus.last(self._stream, f"{self._subjects.tree('cancel', task_id)}.*") is not None

    async def follow(self, owner: Background, listener: Callable[[Cancel], None]) -> None:
        self._listener = listener
        await self._mirror.follow(f"{self._subjects.cancel_notices}.>", owner)

    def possible(self, task_id: str) -> bool:
        """For a follower: False if `find` would find nothing, which it can tell without a round trip."""
        return self._mirror.behind or root_of(task_id) in self._trees

    @property
    def behind(self) -> bool:
        """For a follower: a cancel has been announced that its listener has not had yet."""
        return self._mirror.behind

    async def catch_up(self) -> None:
        await self._mirror.catch_up()

    async def forget_expired(self) -> None:
        """Let go of the trees whose records are gone."""
        known = set(self._trees)
        stored = await self._bus.subjects(self._stream, f"{self._subjects.prefix}.cancel.*.*") if known else []
        self._trees -= known - {untoken(subject.split(".")[-2]) for subject in stored}

    def _subject(self, task_id: str) -> str:
        return f"{self._subjects.prefix}.cancel.{place(task_id)}"

    def _decode(self, message: Stored) -> Cancel | None:
        try:
            cancel = msgspec.json.decode(message.data, type=Cancel)
        except (msgspec.DecodeError, ValueError):
            return None
        return cancel if message.subject == self._subject(cancel.cancel) and not message.relayed else None

    def _apply(self, message: Stored) -> None:
        if cancel := self._decode(message):
            self._trees.add(root_of(cancel.cancel))
            self._listener(cancel)
