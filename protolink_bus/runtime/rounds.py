"""Hands the results of concurrent steps to the code in rounds, which a replay can repeat.

Branches that go on a turn of the loop apart race each other to their next steps, and no journal tells who won. So the
results of one round go out in the same turn, and their branches get to their next real wait before another round does.
"""

import asyncio

TICKS = 20
"""The turns of the loop between rounds. Leaving a `gather` takes two, and entering one takes one."""


class Rounds:
    pausing = False

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self.waiters: list[asyncio.Future[None]] = []

    def pause(self) -> None:
        """Results have just gone out."""
        self.pausing = True
        self._loop.call_soon(self._count_down, TICKS)

    def join(self) -> asyncio.Future[None]:
        """Done when the next round goes out."""
        self.waiters.append(waiter := self._loop.create_future())
        return waiter

    def _count_down(self, ticks: int) -> None:
        if ticks:
            self._loop.call_soon(self._count_down, ticks - 1)
            return
        waiters, self.waiters, self.pausing = self.waiters, [], False
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
        if waiters:
            self.pause()
