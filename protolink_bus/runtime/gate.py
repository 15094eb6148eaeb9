"""When a task may take a step, and what it gives up while it waits: first its slot, then its place in memory."""

import asyncio
from typing import TYPE_CHECKING

from protolink_bus.runtime import departure
from protolink_bus.runtime.steps import scope

if TYPE_CHECKING:
    from protolink_bus.runtime.execution import Execution

MAX_LINGERING = 500
"""Waiting tasks that a worker keeps in memory for one agent. Any more are parked at once."""


class Gate:
    """A task begins with a slot."""

    open = True
    """Whether a new step can begin at once. If not, `admit` knows why."""
    draining = ending = quarantined = resting = False
    _has_slot = True
    _slot_wanted = False
    _changed: asyncio.Event | None = None
    _next_move: asyncio.Handle | None = None

    def __init__(self, execution: "Execution") -> None:
        self._execution, self._host = execution, execution.host

    async def admit(self, resuming: bool = False) -> None:
        """Hold a step back until it may begin, or go on after a wait. For some that is never."""
        execution, inside = self._execution, scope.get()[0]
        finishing = resuming or (inside is not None and any(step.pinned for step in inside.enclosing()))
        self.on_activity()
        while not execution.closed:
            if execution.replay:
                execution.replay.stall(main=asyncio.current_task() is execution.main_task)
            elif (self.draining or self.ending) and not finishing:
                self.on_quiet()
            elif self._has_slot:
                return
            elif not self._slot_wanted:
                self._slot_wanted = True
                self._host.slots.take(self._on_slot)
                continue
            await self.changed()
        raise asyncio.CancelledError

    async def changed(self) -> None:
        self._changed = self._changed or asyncio.Event()
        await self._changed.wait()

    def update(self) -> None:
        execution = self._execution
        self.open = self._has_slot and not (execution.closed or execution.replay or self.draining or self.ending)
        if changed := self._changed:
            self._changed = None
            changed.set()

    def _on_slot(self) -> None:
        self._slot_wanted, self._has_slot = False, True
        self.update()
        if self._execution.closed:
            self.give_back()
        else:
            self.on_quiet()

    def give_back(self) -> None:
        self.end_quarantine()
        if self._has_slot:
            self._has_slot = self.open = False
            self._host.slots.give_back()

    def end_quarantine(self) -> None:
        if self.quarantined:
            self.quarantined = False
            self._host.quarantine.release()

    def on_activity(self) -> None:
        if next_move := self._next_move:
            self._next_move = None
            next_move.cancel()
        if self.resting:
            self.resting = False
            self._host.lingering -= 1

    def on_quiet(self) -> None:
        """Called when an effect, or the last working step, may have stopped."""
        execution = self._execution
        self.on_activity()
        if execution.closed:
            if not execution.stopped and not execution.steps.pinned:  # the effect that we let finish has done so
                execution.stop_code()
        elif self.ending:
            self.update()
        elif not execution.replay and not execution.steps.working and (execution.steps.waits or self.draining):
            self._next_move = self._host.loop.call_soon(self._rest)

    def _rest(self) -> None:
        host, steps, linger = self._host, self._execution.steps, 0.0
        if steps.working or self._slot_wanted:
            return
        if steps.waits and not self.draining:
            self.resting = True
            host.lingering += 1
            linger = host.mesh.settings.linger if host.lingering <= MAX_LINGERING else 0
        self._next_move = host.loop.call_later(linger, self._depart, 20)
        if self.resting:
            self.give_back()

    def _depart(self, ticks: int) -> None:
        steps = self._execution.steps
        if ticks:  # a branch may be on its way to its next step
            self._next_move = self._host.loop.call_soon(self._depart, ticks - 1)
        elif not (steps.working or steps.pinned or self.ending):
            if self.draining:
                departure.hand_over(self._execution)
            elif steps.waits:
                departure.park(self._execution)
