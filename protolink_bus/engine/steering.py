"""Helps a replay whose branches do I/O outside steps, and then share a lock.

I/O has no record. If it ends in another order, the wrong branch gets the lock, and the replay is stuck. So on a later
attempt a branch whose I/O has ended waits until the script needs it, or one of its near relatives.
"""

import asyncio
import time
from collections.abc import Callable
from itertools import accumulate

from protolink_bus.engine.blockers import is_in_io
from protolink_bus.engine.branches import Branch
from protolink_bus.engine.scheduler import Scheduler

LONGEST_WAIT = 1.0
"""Seconds, doubled with each attempt. The branch that is needed may wait for a connection which another holds."""


class Steering:
    def __init__(self, scheduler: Scheduler, attempts: int) -> None:
        self._scheduler = scheduler
        self._patience = LONGEST_WAIT * 2 ** min(attempts - 1, 20)
        self.held: dict[Branch, Callable[[], object]] = {}
        self._under_way: set[str] = set()
        self._moved_at = time.monotonic()

    def holds(self, branch: Branch, callback: object, schedule: Callable[[], object]) -> bool:
        """Whether this callback wakes the branch from I/O. If so, `schedule` is called when its turn comes."""
        if getattr(callback, "__self__", None) is not branch.task or not is_in_io(branch):
            return False
        if asyncio.current_task() in self._scheduler.branches:  # it passes on a library's lock, which others wait for
            return False
        self.held[branch] = schedule
        self._scheduler.poke()
        return True

    def steer(self, needed: str) -> None:
        """The code is quiet, and the script waits for the branch of this name."""
        scheduler = self._scheduler
        is_patient = time.monotonic() - self._moved_at < self._patience
        branches = filter(is_in_io, [scheduler.main, *scheduler.branches.values()]) if is_patient else self.held

        self._under_way.update(wanted := _lineage(needed))

        def rank(branch: Branch) -> tuple[int, int, bool]:
            """The needed one's nearest relatives first. Then those that were let through, and may hold the lock."""
            lineage = _lineage(branch.name)
            return len(lineage & wanted), len(lineage & self._under_way), branch in self.held

        if self.held and (best := max(branches, key=rank)) in self.held:
            self._moved_at = time.monotonic()
            self._under_way.update(_lineage(best.name))
            self.held.pop(best)()

    def release(self) -> None:
        for schedule in self.held.values():
            schedule()
        self.held.clear()


def _lineage(name: str) -> set[str]:
    return set(accumulate(name.split("/"), "{}/{}".format))
