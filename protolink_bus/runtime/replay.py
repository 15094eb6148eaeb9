"""Brings resumed code back to where it was.

Recorded results are handed out in their recorded rounds, so that concurrent branches interleave as they did before. No
new step begins until the code has asked for every recorded one; code that does not is other code.
"""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from protolink_bus.mesh.history import RESULTS, History
from protolink_bus.runtime.rounds import TICKS

PATIENCE = 2.0
"""How long code may take between steps, beyond what it took the first time."""
MAX_PATIENCE = 60.0


async def ticks(count: int) -> None:
    """Let what is ready to run get to its next real wait."""
    for _ in range(count):
        await asyncio.sleep(0)


class _Mark(NamedTuple):
    key: str
    name: str
    is_result: bool
    gap: float
    """Seconds since the event before it."""
    offset: float
    """Seconds since its worker took the task up."""
    instant: bool = False


class Replay:
    def __init__(self, history: History) -> None:
        self._steps = history.steps
        self._script: list[_Mark] = []
        self._rounds: list[list[str]] = []
        self._asked: set[str] = set()
        self._released: set[str] = set()
        self._waiting: dict[str, asyncio.Future[None]] = {}
        self._news = asyncio.Event()
        self.stalled = self._main_stalled = self._unordered = False
        seen: set[str] = set()
        began = previous = history.started_at
        for event in history.events:
            began = event.timestamp if event.type == "task.resumed" else began
            if event.step and not event.payload.get("instant"):
                key, nested, _ = event.step.partition("/")
                is_result = not nested and event.type in RESULTS
                if is_result or key not in seen:
                    seen.add(key)
                    gap, offset = ((event.timestamp - since).total_seconds() for since in (previous, began))
                    self._script.append(_Mark(key, event.payload.get("name") or event.type, is_result, gap, offset))
                if is_result and event.payload.get("same_round"):
                    self._rounds[-1].append(key)
                elif is_result:
                    self._rounds.append([key])
            elif event.type == "step.recorded" and event.step and "/" not in event.step:
                self._script.append(_Mark(event.step, event.type, False, 0, 0, instant=True))
            previous = event.timestamp

    async def reach(self, key: str, finished: bool) -> None:
        """The code asks for a step. If that has a result, wait until its turn has come."""
        self._asked.add(key)
        self._news.set()
        if finished and not self._unordered and key not in self._released:
            await self._waiting.setdefault(key, asyncio.get_running_loop().create_future())

    def note(self, key: str) -> None:
        """The code asks for a step that takes no time."""
        self._asked.add(key)

    def stall(self, main: bool) -> None:
        """The code, in its main task or in a branch, wants to do something new or to end."""
        self.stalled = True
        self._main_stalled |= main
        self._news.set()

    async def play(self) -> str | None:
        """Run to the end of the record. If the code leaves out a recorded step, say so."""
        ending_with = {keys[-1]: keys for keys in self._rounds}
        for mark in self._script:
            if mark.key not in self._asked and not await self._await_ask(mark):
                return f"It recorded the step {mark.name!r}, which this code does not take."
            if mark.is_result and mark.key in ending_with:
                await self._release(ending_with[mark.key])
        await ticks(TICKS)
        return None

    async def _release(self, keys: list[str]) -> None:
        self._released.update(keys)
        waiters = [waiter for key in keys if (waiter := self._waiting.pop(key, None)) and not waiter.done()]
        for waiter in waiters:
            waiter.set_result(None)
        if waiters:
            alone = len(keys) == 1 and not (self._waiting or self.stalled)  # so no branch can overtake it
            await ticks(3 if alone else TICKS)

    async def _await_ask(self, mark: _Mark) -> bool:
        if mark.instant:  # the branch that drew this id or time must get to it before another goes on
            for _ in range(100):
                if mark.key not in self._asked:
                    await ticks(1)
            return True
        if (record := self._steps.get(mark.key)) and record.type == "action.canceled":
            await ticks(10)  # it may be cancelled before it is asked for, this time
            return True
        while mark.key not in self._asked:
            self._news.clear()
            patience = min(PATIENCE + 2 * (mark.gap if self._main_stalled else mark.offset), MAX_PATIENCE)
            with suppress(TimeoutError):
                async with asyncio.timeout(patience if self.stalled or self._waiting else None):
                    await self._news.wait()
                continue
            if not self._waiting:
                return False
            self._unordered = True  # branches may share a lock, and have got it in another order
            while self._waiting:
                if not (waiter := self._waiting.popitem()[1]).done():
                    waiter.set_result(None)
        return True

    def abandon(self) -> None:
        for waiter in self._waiting.values():
            waiter.cancel()
