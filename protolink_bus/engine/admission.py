"""An execution's state, and what that means for a step that wants to begin."""

import asyncio
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import Any, Literal, Protocol

from msgspec import Struct

from protolink_bus.engine.branches import OpenStep
from protolink_bus.engine.environment import Environment


class State(Enum):
    REPLAYING = auto()  # The code is given its recorded results. No step begins.
    RUNNING = auto()  # It has a slot.
    WAITING = auto()  # No step is at work, so it has given its slot back.
    CLEANING_UP = auto()  # The code has had the task's cancel, and may take steps for a limited time.
    DRAINING = auto()  # Its worker stops. Steps at work may finish, and no other begins.
    CLOSING = auto()  # The code can begin nothing more, and an effect under way is finishing.
    CLOSED = auto()  # The code is stopped. What is left is to store why.


class Limited(Protocol):
    def give_up(self) -> None: ...
    def take_again(self, then: Callable[[], None]) -> None: ...


class Admission(Struct, eq=False):
    """It holds the execution's slot, which it has at the start."""

    _environment: Environment
    state: State
    is_open: bool = True
    """It is neither closing nor closed."""
    is_catching_up: bool = False
    """A deadline may be about to fire, so no effect begins."""
    awaits_threads: bool = False
    """Sync code that the cancel found at work has not ended, so no clean-up begins."""
    slot: Literal["held", "wanted"] | None = "held"
    place: Limited | None = None
    """Once it has had a place under its agent's limits, it needs one for any work."""
    quarantine_places: int = 0
    on_running: Callable[[], None] | None = None
    """Called when it has got a slot again, which the step that asked may no longer need."""
    _changed: asyncio.Event | None = None

    def enter(self, state: State) -> None:
        if self.state is State.WAITING:
            self._environment.waiting -= 1
        if state is State.WAITING:
            self._environment.waiting += 1
        self.state, self.is_open = state, state is not State.CLOSING and state is not State.CLOSED
        self.notify()

    def admits(self, step: OpenStep) -> bool:
        """Whether a step may begin, or go on after a wait. If not, it asks again once something has `changed`."""
        if step.is_late:
            return False
        if self.state is State.WAITING and self.slot is None:
            self.slot = "wanted"
            if self.place:  # the place first, so that no slot is held while it waits for one
                self.place.take_again(self._ask_for_slot)
            else:
                self._ask_for_slot()
        if self.state is State.CLEANING_UP:
            return not (step.is_cleanup and self.awaits_threads)
        if self.state is State.DRAINING:
            return step.admitted or any(each.is_effect for each in step.enclosing())
        return self.state is State.RUNNING

    def changed(self) -> Awaitable[Any]:
        self._changed = self._changed or asyncio.Event()
        return self._changed.wait()

    def notify(self) -> None:
        if changed := self._changed:
            self._changed = None
            changed.set()

    def on_catching_up(self, is_catching_up: bool) -> None:
        self.is_catching_up = is_catching_up
        self.notify()

    async def take_slot(self) -> None:
        """For an execution that has given its slot back while it asked for a place."""
        if self.slot is None:
            self.slot = "wanted"
            self._ask_for_slot()
        while self.slot == "wanted" and self.is_open:
            await self.changed()

    def _ask_for_slot(self) -> None:
        self._environment.slots.take(self._on_slot)

    def _on_slot(self) -> None:
        self.slot = "held"
        if self.state is State.WAITING:
            self.enter(State.RUNNING)
            if self.on_running:
                self.on_running()
            return
        if self.state not in (State.RUNNING, State.REPLAYING):
            self.give_slot_back()
        self.notify()

    def give_place_up(self) -> None:
        if self.place and self.slot is None:
            self.place.give_up()

    def give_slot_back(self) -> None:
        self.end_quarantine()
        if self.slot == "held":
            self.slot = None
            self._environment.slots.give_back()

    async def begin_quarantine(self, places: int) -> None:
        await self._environment.quarantine.enter(places)
        self.quarantine_places = places

    def end_quarantine(self) -> None:
        if places := self.quarantine_places:
            self.quarantine_places = 0
            self._environment.quarantine.leave(places)
