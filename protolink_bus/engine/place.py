"""An execution's place under its agent's limits. It has one while it works, and gives it up when it waits."""

from collections.abc import Callable

from protolink_bus.background import log
from protolink_bus.bus.watch import Notifier
from protolink_bus.data.context import RunContext
from protolink_bus.data.ids import tenant_mark
from protolink_bus.data.wire import Stage, Ticket
from protolink_bus.engine import claims
from protolink_bus.engine.admission import Admission, State
from protolink_bus.engine.environment import Environment
from protolink_bus.engine.journal import Journal
from protolink_bus.errors import BusError
from protolink_bus.mesh.history import History
from protolink_bus.mesh.limits import Line
from protolink_bus.mesh.turns import TURN, takes_turn

MAX_ASKING = 512
"""So many tasks may ask without a slot, which lets a worker take a flood out of the way of other tenants."""


def waits_for_turn(history: History) -> bool:
    """Such a task has no need of a place yet, and with one it would keep out the turn before it."""
    has_had_turn = TURN in history.steps and history.steps[TURN].type == "step.completed"
    return not (history.round or has_had_turn) and takes_turn(history)


def has_begun(history: History) -> bool:
    if history.held:
        return not history.held.begins
    return bool(history.round or history.steps.keys() - {TURN})


class Place:
    is_taken = False
    begins = False
    """The task's code has yet to begin, which a rate counts."""

    def __init__(self, environment: Environment, line: Line, admission: Admission, journal: Journal) -> None:
        self._environment, self._line, self._admission, self._journal = environment, line, admission, journal
        self._history = journal.history
        self._woken = Notifier()

    async def take(self, begins: bool) -> str | None:
        """For an execution that has a slot. None if it has its place too, or else why not."""
        environment, admission, self.begins = self._environment, self._admission, begins
        ticket = self._ticket("asks")
        if environment.asking < MAX_ASKING and self._line.is_crowded(ticket):
            admission.give_slot_back()
        environment.asking += 1
        try:
            if reason := await self._line.ask(ticket):
                return reason
        finally:
            environment.asking -= 1
        self.is_taken, admission.place = True, self
        await admission.take_slot()
        if begins and self._line.has_rate:
            began_at = await self._line.now()
            self._line.tell(self._ticket("works", began_at))
        self.begins = False
        return None

    def give_up(self) -> None:
        """A worker that has lost the race for this task may have left a ticket in its name too."""
        if self.is_taken or self._line.knows(self._history.task_id):
            self.is_taken = False
            self._line.tell(self._ticket("left"))

    def take_again(self, then: Callable[[], None]) -> None:
        self._environment.background.start(self._wait_in_memory(then))

    async def _wait_in_memory(self, then: Callable[[], None]) -> None:
        admission, is_held = self._admission, False
        while admission.state is State.WAITING:
            try:
                reason = await self._line.ask(self._ticket("waits" if is_held else "asks"))
            except BusError as error:
                log().error("a task cannot ask for its place", task=self._history.task_id, cause=str(error))
                continue
            if admission.state is not State.WAITING:
                break
            if reason is None:
                self.is_taken = True
                claims.admit(self._environment, self._journal)
                break
            if is_held:
                await self._woken.wait()
            else:
                claims.hold(self._journal, reason, begins=False)
                is_held = True
        then()

    def wake(self) -> None:
        self._woken.notify()

    def leave(self, is_held_back: bool, goes_on: bool) -> None:
        """Once the execution's exit is stored. A task that `goes_on` in another keeps its place."""
        if self._history.state.ended:
            self._line.tell(self._ticket("ended"))
        elif is_held_back:
            self._line.tell(self._ticket("waits"))
        elif not goes_on:
            self.give_up()

    def _ticket(self, stage: Stage, began_at: float | None = None) -> Ticket:
        history = self._history
        if stage in ("left", "ended"):
            return Ticket(history.task_id, stage, history.seq)
        context = history.submission.task.context or RunContext()
        tenant = tenant_mark(context.tenant) if context.tenant else ""
        return Ticket(
            history.task_id, stage, history.seq, tenant, context.priority, self.begins, history.queued_seq, began_at
        )
