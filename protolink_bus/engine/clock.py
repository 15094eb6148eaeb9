"""Decides races against time by stored times, so that it does not matter how late a worker comes to them.

A deadline that rings may have been beaten by an answer which is still in the queue. So it first waits until the
task's code has taken in all that is stored. Then timers, answers and children's endings go out, the earliest first.
"""

import asyncio
import heapq
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from itertools import count
from typing import Literal

from protolink_bus.data.ids import now
from protolink_bus.engine.environment import Environment

LATE = timedelta(seconds=1)
"""A timer that rings this late shows that the worker was frozen, and may have missed more."""

Kind = Literal["sleep", "deadline", "signal"]
"""A signal is something that has happened already, and only waits for what was due before it."""


class Alarm:
    is_spent = False

    def __init__(
        self, clock: "Clock", due: datetime, kind: Kind, action: Callable[[], None], restored: bool, is_raced: bool
    ) -> None:
        self._clock, self._action = clock, action
        self.due, self.kind = due, kind
        self.restored = restored
        """It was set before this execution began, or is set by a step from then."""
        self.is_raced = is_raced
        """Whether a step can be in a race with it."""
        self._handle: asyncio.TimerHandle | None = None
        if (delay := (due - now()).total_seconds()) <= 0 and (restored or kind == "signal"):
            clock.ring(self)
        else:
            self._handle = clock.environment.loop.call_later(delay, self.ring, context=clock.environment.context)

    def ring(self) -> None:
        if self._handle:
            self._handle.cancel()
            self._handle = None
            self._clock.ring(self)

    def fire(self) -> None:
        if not self.is_spent:
            self.is_spent = True
            self._action()

    def cancel(self) -> None:
        self.is_spent = True
        if self._handle:
            self._handle.cancel()
            self._handle = None


class Clock:
    """`settled` tells whether the code has acted on all it was given. `look` takes in the signals that are stored.

    While it is catching up, no effect may begin: a deadline may be about to cancel it. It does not pass a deadline
    while an outcome is `unknown`, or the code would take an effect that was cut short for one that has not happened.
    """

    def __init__(
        self,
        environment: Environment,
        settled: Callable[[], bool],
        look: Callable[[], Awaitable[None]],
        unknown: Callable[[], bool],
        on_catching_up: Callable[[bool], None],
    ) -> None:
        self.environment, self._unknown = environment, unknown
        self._settled, self._look, self._on_catching_up = settled, look, on_catching_up
        self._overdue: list[tuple[datetime, int, Alarm]] = []
        self._order = count()
        self._catching_up: asyncio.Task[None] | None = None
        self._stopped = False

    def ring(self, alarm: Alarm) -> None:
        in_doubt = alarm.restored or alarm.kind != "sleep" or now() - alarm.due > LATE
        if self._stopped or not alarm.is_raced or not (in_doubt or self._catching_up):
            alarm.fire()
            return
        heapq.heappush(self._overdue, (alarm.due, next(self._order), alarm))
        if not self._catching_up:
            self._catching_up = self.environment.background.start(self._catch_up())
            self._on_catching_up(True)

    async def _catch_up(self) -> None:
        overdue, looked_at = self._overdue, None
        while True:
            await self._settle()
            while overdue and overdue[0][2].is_spent:
                heapq.heappop(overdue)
            if not overdue:
                break
            if looked_at is None or looked_at < overdue[0][0]:
                looked_at = max(now(), overdue[0][0])
                await self._look()
                continue
            if overdue[0][2].kind == "deadline" and self._unknown():
                await asyncio.sleep(0.05)
                continue
            (alarm := heapq.heappop(overdue)[2]).fire()
            while alarm.kind == "signal" and overdue and overdue[0][2].kind == "signal":
                heapq.heappop(overdue)[2].fire()
        self._catching_up = None
        self._on_catching_up(False)

    async def _settle(self) -> None:
        """Twice in a row, since a step that was just woken shows only in the next turn of the loop."""
        in_a_row = 0
        for turn in count():
            in_a_row = in_a_row + 1 if self._settled() else 0
            if in_a_row == 2:
                return
            await asyncio.sleep(0 if in_a_row or turn < 20 else min(turn / 20_000, 0.05))

    def stop(self) -> None:
        """Timers that outlive the execution are plain ones."""
        self._stopped = True
        if self._catching_up:
            self._catching_up.cancel()
        for _, _, alarm in self._overdue:
            alarm.fire()
