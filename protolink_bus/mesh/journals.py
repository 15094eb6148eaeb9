"""Reading tasks' journals. Only a task's owner writes to one: see `engine.journal`."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

import msgspec

from protolink_bus.background import log
from protolink_bus.bus import Bus, Stored
from protolink_bus.data.task import TaskState
from protolink_bus.data.wire import JournalEntry
from protolink_bus.errors import BusError
from protolink_bus.mesh.history import History, check
from protolink_bus.mesh.objects import Objects
from protolink_bus.mesh.subjects import Subjects, task_at, untoken

Entries = AsyncIterator[tuple[Stored, JournalEntry]]

_decode = msgspec.json.Decoder(JournalEntry).decode


class _Stamp(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(le=1000)]


class Journals:
    def __init__(self, bus: Bus, subjects: Subjects, objects: Objects) -> None:
        self._bus, self._subjects, self._objects = bus, subjects, objects
        self._stream = subjects.journal_stream

    async def decode(self, message: Stored) -> JournalEntry | None:
        """None for junk. An entry of a later format is refused, since skipping it could repeat an effect."""
        if message.relayed:
            return None
        data = message.data
        try:
            entry = _decode(data := await self._objects.resolve(data))
            check(entry, locate(message.subject)[0])
            return entry
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            with suppress(msgspec.DecodeError, ValueError, RecursionError):
                if (format := msgspec.json.decode(data, type=_Stamp).format) > 1:
                    raise BusError(f"A journal has format {format}, and this release reads 1. Upgrade.") from None
            log().warning("skipped junk in a journal", subject=message.subject, cause=str(error))
            return None

    def entries(self, subject: str, after: int = 0) -> Entries:
        return self._decoded(self._bus.scan(self._stream, subject, after))

    def tree_entries(self, task_id: str, after: int = 0) -> Entries:
        """Those of the task's whole tree."""
        subject = self._tree(task_id)
        return self.entries(subject, after) if after else self._decoded(self._bus.scan_sparse(self._stream, subject))

    async def tree_has_grown(self, task_id: str, after: int) -> bool:
        """Cheap, where `tree_entries` would search all that the mesh has stored since."""
        last = await self._bus.last(self._stream, self._tree(task_id))
        return last is not None and last.seq > after

    def _tree(self, task_id: str) -> str:
        return f"{self._subjects.tree('journal', task_id)}.*.*"

    async def _decoded(self, messages: AsyncIterator[Stored]) -> Entries:
        """Junk comes as an entry from no replica, since it still moves the fence."""
        async for message in messages:
            yield message, await self.decode(message) or JournalEntry(TaskState.WORKING, [], replica="")

    async def head(self, task_id: str, agent: str | None = None) -> JournalEntry | None:
        """The newest entry, which tells the task's state and who runs it."""
        subject = self._subjects.journal(task_id, agent)
        message = await self._bus.last(self._stream, subject)
        if message is None:
            return None
        if entry := await self.decode(message):
            return entry
        valid = [entry async for _, entry in self.entries(subject) if entry.replica]
        return valid[-1] if valid else None

    async def load(self, task_id: str, agent: str | None = None) -> History | None:
        """The fold of a whole journal. Its `events` are empty if it holds only junk, or is being expired."""
        subject = self._subjects.journal(task_id, agent)
        if agent is None:  # the server finds the end of one subject at once, and that of a wildcard by searching
            if not (first := await self._bus.read(self._stream, subject, limit=1)):
                return None
            subject = first[0].subject
        found = await self._fold(self.entries(subject))
        return found[0] if found else None

    async def tree(self, task_id: str) -> list[History]:
        """The task's journal and those beneath it, in the order in which they began."""
        found = await self._fold(self.tree_entries(task_id))
        return [each for each in found if each.events and task_id in each.lineage]

    async def _fold(self, entries: Entries) -> list[History]:
        found: dict[str, History] = {}
        async for message, entry in entries:
            if (history := found.get(message.subject)) is None:
                history = found[message.subject] = History(*locate(message.subject))
            if entry.replica and (history.events or (entry.events and entry.events[0].sequence == 1)):
                history.add(message.seq, entry)
            else:
                history.seq = message.seq
        return list(found.values())


def locate(subject: str) -> tuple[str, str]:
    """The task and the agent of a subject that ends in their three tokens."""
    root, child, agent = subject.split(".")[-3:]
    return task_at(root, child), untoken(agent)
