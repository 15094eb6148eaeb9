"""Refuses new work while the store still has room to finish what it has accepted.

A task needs room to start, to end and to be cancelled. So a store that was filled to the brim would stay full.
"""

import asyncio
import math
import time

from protolink_bus.background import log
from protolink_bus.bus import Bus
from protolink_bus.bus.base import MARGIN
from protolink_bus.errors import PermissionDeniedError, StoreFullError
from protolink_bus.mesh.subjects import Subjects

BOOKKEEPING = 4096
"""The bytes that a short task's journal takes, beside its input and its result."""
PLENTY = 2**30
SHARE = 1 / 8
"""Of the room that it has found, a client uses this much before it looks again. Others may be submitting too."""


class Room:
    def __init__(self, bus: Bus, subjects: Subjects, is_patient: bool) -> None:
        self._bus, self._subjects, self._is_patient = bus, subjects, is_patient
        self._credit = self._expires = 0.0
        self._looking = asyncio.Lock()

    def take(self, size: int) -> bool:
        """Whether a task of this size is known to fit, which takes no round trip."""
        cost = BOOKKEEPING + 3 * size  # in the queue, in the journal, and a result as large
        if cost > self._credit or time.monotonic() > self._expires:
            return False
        self._credit -= cost
        return True

    async def require(self, size: int) -> None:
        """Raise `StoreFullError` unless it fits. A worker waits until it does."""
        async with self._looking:
            while not self.take(size):
                if (left := await self._spare(size) - BOOKKEEPING - 3 * size) >= 0:
                    self._credit = min(left, PLENTY) * SHARE
                    self._expires = time.monotonic() + (10 if left >= PLENTY else 1)
                    return
                self._credit = 0
                if not self._is_patient:
                    raise StoreFullError(
                        "JetStream has no room for new work: what is left is kept for the tasks that it has accepted."
                        " Nothing was stored or dropped."
                    )
                log().warning("the store is nearly full; new tasks wait for room")
                await asyncio.sleep(1)

    async def _spare(self, size: int) -> float:
        bus, subjects = self._bus, self._subjects
        try:
            queue, journal = await asyncio.gather(bus.size(subjects.tasks_stream), bus.size(subjects.journal_stream))
            owed = queue.messages * BOOKKEEPING + 2 * queue.bytes
            limits = [queue.limit * (1 - MARGIN) - queue.bytes, journal.limit * (1 - MARGIN) - journal.bytes - owed]
            if size > bus.max_payload:  # the queue holds only references to such bodies
                objects = await bus.size(subjects.objects_stream)
                copies = 2 * min(objects.bytes, queue.messages * size)
                owed, limits = owed + copies, [objects.limit * (1 - MARGIN) - objects.bytes - copies]
        except PermissionDeniedError:
            return math.inf
        return min(*limits, await bus.spare(owed + 2 * PLENTY) - owed)
