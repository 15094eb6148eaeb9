"""Refuses new work while the store still has room to finish what it has accepted.

A task needs room to start, to end and to be cancelled. So a store that was filled to the brim would stay full. A submit
can only guess what its task will store, so workers look again before they begin a tree.
"""

import asyncio
import math
import time

from protolink_bus.background import log
from protolink_bus.bus import Bus
from protolink_bus.bus.base import Size
from protolink_bus.errors import PermissionDeniedError, StoreFullError
from protolink_bus.mesh.subjects import ROOT, Subjects

MARGIN = 0.1
"""The share of a store's limit that is kept for the tasks that it has accepted. Half is for those that have begun."""
BOOKKEEPING = 4096
"""The bytes that a short task's journal takes, beside its input and its result."""
TREE = 16 * BOOKKEEPING
"""What a tree that has just begun may be about to store."""
PLENTY = 2**30
SHARE = 1 / 8
"""Of the room that it has found, a process uses this much before it looks again. Others may be at it too."""
ROOM_PAUSE = 3.0
"""How long a task for which the store has no room is put back."""
SETTLING_TIME = 0.05
"""For the trees that have just begun to show what they store."""


def _cost(size: int) -> int:
    return BOOKKEEPING + 3 * size  # in the queue, in the journal, and a result as large


class _Credit:
    """The bytes that may be used with no round trip."""

    def __init__(self) -> None:
        self._left = self._expires = 0.0
        self.looking = asyncio.Lock()

    def take(self, cost: int) -> bool:
        if cost > self._left or time.monotonic() > self._expires:
            return False
        self._left -= cost
        return True

    def renew(self, room: float) -> None:
        self._left = min(room, PLENTY) * SHARE
        self._expires = time.monotonic() + (10 if room >= PLENTY else 1)


class Room:
    def __init__(self, bus: Bus, subjects: Subjects, is_patient: bool) -> None:
        self._bus, self._subjects, self._is_patient = bus, subjects, is_patient
        self._to_submit, self._to_begin = _Credit(), _Credit()
        self._begun_at = self._refused_at = -math.inf

    def take(self, size: int) -> bool:
        """Whether a task of this size is known to fit."""
        return self._to_submit.take(_cost(size))

    async def require(self, size: int) -> None:
        """Raise `StoreFullError` unless it fits. A worker waits until it does."""
        async with self._to_submit.looking:
            while not self.take(size):
                self._to_submit.renew(left := await self.left_after(size))
                if left >= 0:
                    return
                if not self._is_patient:
                    raise StoreFullError(
                        "JetStream has no room for new work: what is left is kept for the tasks that it has accepted."
                        " Nothing was stored or dropped."
                    )
                log().warning("the store is nearly full; new tasks wait for room")
                await asyncio.sleep(1)

    async def left_after(self, size: int) -> float:
        """The bytes that would be left before the margin, once all that is queued and such a task have run."""
        bus, subjects = self._bus, self._subjects
        try:
            queue, journal = await self._sizes()
            owed = queue.messages * BOOKKEEPING + 2 * queue.bytes
            left = min(_free(queue, MARGIN), _free(journal, MARGIN) - owed)
            if size > bus.max_payload:  # the queue holds only references to such bodies
                objects = await bus.size(subjects.objects_stream)
                copies = 2 * min(objects.bytes, queue.messages * size)
                owed, left = owed + copies, _free(objects, MARGIN) - copies
        except PermissionDeniedError:
            return math.inf
        return min(left, await bus.spare(owed + 2 * PLENTY, MARGIN) - owed) - _cost(size)

    def begin(self, size: int) -> bool:
        """Whether there is known to be room for a queued tree to begin."""
        return self._to_begin.take(TREE + _cost(size))

    @property
    def holds_tasks_back(self) -> bool:
        return time.monotonic() < self._refused_at + 2 * ROOM_PAUSE

    async def may_begin(self, size: int) -> bool:
        """`begin`, after a look. Trees that have begun can then end and expire, whatever they turn out to store."""
        async with self._to_begin.looking:
            if self.begin(size):
                return True
            if time.monotonic() < self._refused_at + 1:
                return False
            await asyncio.sleep(self._begun_at + SETTLING_TIME - time.monotonic())
            self._to_begin.renew(left := await self._left_for_trees())
            if left < 0:
                log().warning("the store is nearly full; queued tasks wait until others have ended and expired")
                self._refused_at = time.monotonic()
            elif left < PLENTY:
                self._begun_at = time.monotonic()
            return left >= 0

    async def _left_for_trees(self) -> float:
        bus, subjects = self._bus, self._subjects
        try:
            queue, journal = await self._sizes()
            most = queue.messages * BOOKKEEPING
            left = min(_free(journal, MARGIN / 2), await bus.spare(most + 2 * PLENTY, MARGIN / 2))
            if left - most >= PLENTY:
                return left - most
            roots = await bus.count(subjects.tasks_stream, f"{subjects.prefix}.tasks.*.submit.*.*.{ROOT}")
        except PermissionDeniedError:
            return math.inf
        left -= max(queue.messages - roots, 0) * BOOKKEEPING
        # A store that is full of nothing but queued tasks gets room only by running some.
        return max(left, 0) if journal.bytes < queue.bytes * MARGIN / 4 else left

    async def _sizes(self) -> tuple[Size, Size]:
        bus, subjects = self._bus, self._subjects
        return await asyncio.gather(bus.size(subjects.tasks_stream), bus.size(subjects.journal_stream))


def _free(stream: Size, margin: float) -> float:
    return stream.limit * (1 - margin) - stream.bytes
