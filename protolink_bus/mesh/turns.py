"""Whose turn it is in a conversation.

The order is the queue's own, so a submit is one write and cannot leave a gap. A turn signs in here before it can leave
the queue; every unfinished turn is therefore in the queue, or signed in, or both.

A submission may say that it `opens` the conversation `ANYTHING/TASK_ID`, whose id nobody knew before. It is first by
its nature, so it neither signs in nor waits, and a conversation of one turn costs a single read. The form of an id
alone proves nothing, since callers choose ids.
"""

import asyncio
import heapq
import math
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from protolink_bus.bus import Bus, Stored
from protolink_bus.data.wire import Submission, Wake
from protolink_bus.errors import ConflictError
from protolink_bus.mesh.cancels import Cancels
from protolink_bus.mesh.history import History
from protolink_bus.mesh.journals import Journals
from protolink_bus.mesh.queues import Queues, session_of
from protolink_bus.mesh.subjects import LANES, ROOT, Session, Subjects, token, untoken

TURN = "turn"
"""The key of the step that waits for the turn."""
_STEERS = b'{"steers":true}'


class Place(NamedTuple):
    """A turn, with the sequence of its submission."""

    seq: int
    task_id: str


def takes_turn(history: History) -> bool:
    """Whether the task begins by waiting for its turn."""
    if (session := session_of(history.submission)) is None:
        return False
    if TURN in history.steps:
        return True
    if not session.id or _opens(history.submission, session):
        return False
    # Release 0.1.0 let any task begin whose id had this form, and its replay must take the same steps.
    return not (_opener_of(session) == history.task_id and history.steps)


def _opens(submission: Submission, session: Session) -> bool:
    return submission.opens and _opener_of(session) == submission.task.id


def _opener_of(session: Session) -> str | None:
    return session.id[-24:] if session.id[-25:-24] == "/" else None


class _Line:
    """This process's copy of who has signed in to a conversation. Some of them may have left."""

    def __init__(self, subject: str) -> None:
        self.turns: list[tuple[int, str]] = []
        self.steering: set[tuple[int, str]] = set()
        self.read_to = 0
        self.lock = asyncio.Lock()


class Turns:
    def __init__(self, bus: Bus, subjects: Subjects, queues: Queues, journals: Journals, cancels: Cancels) -> None:
        self._bus, self._subjects, self._queues = bus, subjects, queues
        self._journals, self._cancels = journals, cancels
        self._stream = subjects.records_stream
        self._line = lru_cache(1024)(_Line)
        bus.on_reconnect.add(self._line.cache_clear)

    async def sign_in(self, agent: str, session: Session, seq: int, task_id: str, steers: bool = False) -> None:
        """One that `steers` is also woken when the running turn begins to wait for a person."""
        subject = f"{self._subject(agent, session)}.{seq}.{token(task_id)}"
        with suppress(ConflictError):
            await self._bus.append(self._stream, subject, _STEERS if steers else b"{}", 0)

    async def wake_steering(self, agent: str, session: Session) -> None:
        line = self._line(stem := self._subject(agent, session))
        async with line.lock:
            await self._read(line, stem)
        for number, task in list(line.steering):
            if await self._bus.last(self._stream, f"{stem}.{number}.{task}"):
                await self._queues.wake(agent, untoken(task), Wake(TURN))
            else:
                line.steering.discard((number, task))

    async def after(self, agent: str, session: Session, seq: int) -> Place | None:
        """The first turn that was submitted after this one, and has neither ended nor been canceled."""
        if not seq and (opener := await self._opener(agent, session)) and await self._goes_on(agent, opener.task_id):
            return opener
        while place := await self._following(agent, session, seq):
            if await self._goes_on(agent, place.task_id):
                return place
            seq = place.seq
        return None

    async def ahead_of(self, agent: str, session: Session, seq: int) -> Place | None:
        """The turn that holds this one up."""
        first = await self.after(agent, session, 0)
        return first if first and first.seq < seq else None

    async def _following(self, agent: str, session: Session, seq: int) -> Place | None:
        """The queue is read first, since a turn signs in before it leaves that."""
        found = await self._queued_after(agent, session, seq)
        places = [Place(found.seq, untoken(found.subject.split(".")[-2]))] if found else []
        await self._first(agent, session, before=0 if seq else math.inf)
        line = self._line(self._subject(agent, session))
        places += (Place(number, untoken(task)) for number, task in line.turns if number > seq)
        return min(places, default=None)

    async def _goes_on(self, agent: str, task_id: str) -> bool:
        return not (await self._ended(agent, task_id) or await self._cancels.find([task_id]))

    async def is_next(self, agent: str, session: Session, seq: int) -> bool:
        """Whether every turn that was submitted before this one has ended."""
        after = 0
        while (found := await self._queued_after(agent, session, after)) and found.seq < seq:
            after = found.seq
            if (queued := await self._queues.read(found)) and not await self._ended(agent, queued.task_id):
                return False
        if await self._first(agent, session, before=seq):
            return False
        opener = await self._opener(agent, session)
        return opener is None or opener.seq >= seq

    async def _opener(self, agent: str, session: Session) -> Place | None:
        """The turn that has opened the conversation without signing in, until it ends."""
        if (opener := _opener_of(session)) is None or await self._ended(agent, opener):
            return None
        history = await self._journals.status(opener, agent)
        if history and history.events and not history.state.ended and session_of(history.submission) == session:
            return Place(history.queued_seq, opener)
        return None

    async def sign_out(self, agent: str, session: Session, seq: int, leaving: Submission) -> None:
        """Leave, and wake the first of those who wait."""
        if not _opens(leaving, session):
            await self._bus.clear(self._stream, f"{self._subject(agent, session)}.{seq}.*")
        elif not await self._bus.last(self._stream, f"{self._subject(agent, session)}.*.*"):
            return
        await self.wake_first(agent, session)

    async def wake_first(self, agent: str, session: Session) -> None:
        if task_id := await self._first(agent, session, before=math.inf):
            await self._queues.wake(agent, task_id, Wake(TURN))

    async def _ended(self, agent: str, task_id: str) -> bool:
        head = await self._journals.head(task_id, agent)
        return head is not None and head.state.ended

    async def _first(self, agent: str, session: Session, before: float) -> str | None:
        """The earliest turn that has signed in and not ended. Each record is read once, however long the line is."""
        stem = self._subject(agent, session)
        line = self._line(stem)
        async with line.lock:
            await self._read(line, stem)
            while line.turns and line.turns[0][0] < before:
                number, task = line.turns[0]
                is_signed_in = await self._bus.last(self._stream, f"{stem}.{number}.{task}")
                # A turn's journal is older than its record here, so with none the server has lost the task.
                head = await self._journals.head(untoken(task), agent) if is_signed_in else None
                if head and not head.state.ended:
                    return untoken(task)
                line.steering.discard(heapq.heappop(line.turns))
            if not line.turns:  # the server finds a subject's first message without a search
                line.read_to = 0
        return None

    async def _read(self, line: _Line, stem: str) -> None:
        async for message in self._bus.scan(self._stream, f"{stem}.*.*", line.read_to):
            seq, task = message.subject.split(".")[-2:]
            line.read_to = message.seq
            if seq.isdecimal():
                heapq.heappush(line.turns, (int(seq), task))
                if message.data == _STEERS:
                    line.steering.add((int(seq), task))

    async def _queued_after(self, agent: str, session: Session, seq: int) -> Stored | None:
        """The next submission, in whatever lane. One read finds it, unless another agent has the same session id."""

        async def first_in(queue: str) -> list[Stored]:
            subject = f"{self._subjects.prefix}.tasks.{queue}.submit.{session.topic}.*.{ROOT}"
            return await self._bus.read(self._subjects.tasks_stream, subject, seq, 1)

        own, found = [token(agent) + lane for lane in LANES], await first_in("*")
        if found and found[0].subject.split(".")[-5] not in own:
            found = [each for some in await asyncio.gather(*map(first_in, own)) for each in some]
        return min(found, key=lambda each: each.seq, default=None)

    def _subject(self, agent: str, session: Session) -> str:
        return f"{self._subjects.prefix}.turns.{token(agent)}.{session.topic}"
