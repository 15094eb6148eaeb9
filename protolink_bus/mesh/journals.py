"""Reading tasks' journals. Only a task's owner writes to one: see `engine.journal`."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

import msgspec

from protolink_bus.background import log
from protolink_bus.bus import Bus, Stored
from protolink_bus.data.task import TaskState
from protolink_bus.data.wire import DELETED, JournalEntry
from protolink_bus.errors import BusError
from protolink_bus.mesh.excerpts import Read, add_outline, artifact_entries
from protolink_bus.mesh.history import History, check
from protolink_bus.mesh.objects import Objects
from protolink_bus.mesh.subjects import Subjects, task_at, untoken

Entries = AsyncIterator[tuple[Stored, JournalEntry]]

OPENING = 12
"""So many entries are read before a journal is taken for a long one."""

_JUNK = JournalEntry(TaskState.WORKING, [], replica="")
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
            yield message, await self.decode(message) or _JUNK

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
        """The fold of a whole journal. Its `events` are empty if it holds only junk, or is deleted or being expired."""
        subject = await self._subject(task_id, agent)
        found = await self._fold(self.entries(subject)) if subject else []
        return found[0] if found else None

    async def status(self, task_id: str, agent: str | None = None) -> History | None:
        """Enough for its `task`, its `outcome` and its open requests, at a cost that does not grow with its steps."""
        return await self._excerpt(task_id, agent, for_replay=False)

    async def opening(self, task_id: str, agent: str) -> History | None:
        """Enough for its submission, whatever has become of it since."""
        history, subject = History(task_id, agent), self._subjects.journal(task_id, agent)
        while not history.events and (found := await self._bus.read(self._stream, subject, history.seq, 1)):
            _add(history, found[0], await self.decode(found[0]))
        return history if history.events else None

    async def current_round(self, task_id: str, agent: str) -> History | None:
        """What a replay needs: all since the task last continued as new."""
        return await self._excerpt(task_id, agent, for_replay=True)

    async def _subject(self, task_id: str, agent: str | None) -> str | None:
        """The server finds the end of one subject at once, and that of a wildcard by searching."""
        subject = self._subjects.journal(task_id, agent)
        if agent is not None:
            return subject
        first = await self._bus.read(self._stream, subject, limit=1)
        return first[0].subject if first else None

    async def _excerpt(self, task_id: str, agent: str | None, for_replay: bool) -> History | None:
        subject = await self._subject(task_id, agent)
        if not subject or not (opening := await self._bus.read(self._stream, subject, limit=OPENING)):
            return None
        is_short = len(opening) < OPENING
        if not is_short and (history := await self._by_summary(subject, opening[0], for_replay)):
            return history
        history = History(*locate(subject), for_replay)
        for message in opening:
            _add(history, message, await self.decode(message))
        if not is_short:
            await self.read_on(history)
        return history

    async def read_on(self, history: History) -> None:
        """Add the entries that have come since it was read."""
        async for message, entry in self.entries(self._subjects.journal(history.task_id, history.agent), history.seq):
            _add(history, message, entry)

    async def _by_summary(self, subject: str, first: Stored, for_replay: bool) -> History | None:
        """None if the journal must be read whole."""
        head = await self._read(await self._bus.last(self._stream, subject))
        if not (head and (summary := head[1].summary)) or (for_replay and not summary.round):
            return None
        start = min(summary.round if for_replay else summary.requests or head[0].seq, head[0].seq)
        if start <= first.seq or not (opening := await self._read(first)):
            return None
        history = History(*locate(subject), for_replay)
        add_outline(history, *opening)
        if not (history.events and history.events[0].sequence == 1):
            return None
        linked, unlinked = await artifact_entries(head, self._get)
        while history.seq < (end := min(unlinked, start)):
            page = await self._bus.read(self._stream, subject, history.seq, 64)
            for message in (each for each in page if each.seq < end):
                add_outline(history, *await self._read(message) or (message, _JUNK))
            if not page or page[-1].seq >= end:
                break
        for message, entry in linked:
            if history.seq < message.seq < start:
                add_outline(history, message, entry)
        newest = head[1]
        if start == head[0].seq:
            history.add(*head)
        else:
            async for message, newest in self.entries(subject, start - 1):
                _add(history, message, newest)
        if newest.summary is None or (newest.state.ended and not history.ending):
            return None
        history.catch_up(newest, newest.summary)
        return history

    async def _get(self, seq: int) -> Read | None:
        return await self._read(await self._bus.get(self._stream, seq))

    async def _read(self, message: Stored | None) -> Read | None:
        entry = message and await self.decode(message)
        return (message, entry) if message and entry else None

    async def tree(self, task_id: str) -> list[History]:
        """The task's journal and those beneath it, in the order in which they began."""
        found = await self._fold(self.tree_entries(task_id))
        return [each for each in found if each.events and task_id in each.lineage]

    async def _fold(self, entries: Entries) -> list[History]:
        found: dict[str, History] = {}
        async for message, entry in entries:
            if (history := found.get(message.subject)) is None:
                history = found[message.subject] = History(*locate(message.subject))
            _add(history, message, entry)
        return list(found.values())


def _add(history: History, message: Stored, entry: JournalEntry | None) -> None:
    if entry and entry.replica == DELETED:
        history.seq, history.events, history.is_deleted = message.seq, [], True
    elif entry and entry.replica and (history.events or (entry.events and entry.events[0].sequence == 1)):
        history.add(message, entry)
    else:  # junk moves the fence all the same
        history.seq = message.seq


def locate(subject: str) -> tuple[str, str]:
    """The task and the agent of a subject that ends in their three tokens."""
    root, child, agent = subject.split(".")[-3:]
    return task_at(root, child), untoken(agent)
