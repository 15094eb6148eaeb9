"""What a task gives up while it waits: first its slot and its place, then its memory."""

import asyncio
import math
from collections.abc import Callable
from datetime import datetime, timedelta

from protolink_bus.data.ids import now
from protolink_bus.data.wire import Wake
from protolink_bus.engine.admission import Admission, State
from protolink_bus.engine.blockers import Blocker
from protolink_bus.engine.environment import Environment
from protolink_bus.engine.steps import Steps
from protolink_bus.engine.timers import FOR_EVER, LONG
from protolink_bus.mesh.history import RESULTS, History

MAX_WAITING = 500
"""Waiting tasks that a worker keeps in memory for one agent. Any more are parked as soon as they can be."""
EVENTS_PER_LINGER, MAX_LINGERS = 100, 150
WAKING_TIME = 0.25
"""A task that is about to go on keeps its slot this long, or a new task would take it from under the signal."""


class Parking:
    """`leave` is given the wake-up with which the task can park, or None to hand it over."""

    _next_look: asyncio.Handle | None = None

    def __init__(
        self,
        environment: Environment,
        admission: Admission,
        steps: Steps,
        history: History,
        leave: Callable[[Wake | None], None],
    ) -> None:
        self._environment, self._admission, self._steps = environment, admission, steps
        self._history, self._leave = history, leave
        admission.on_running = self.review

    def review(self) -> None:
        """It may be that no step is at work."""
        self.stop()
        self._next_look = self._environment.loop.call_soon(self._rest, context=self._environment.context)

    def stop(self) -> None:
        if self._next_look:
            self._next_look.cancel()
            self._next_look = None

    def _rest(self, pause: float = 0) -> None:
        environment, admission = self._environment, self._admission
        if admission.state is State.DRAINING:
            self._try_to_leave(0)
        elif self._steps.waits and not self._steps.working and admission.state in (State.RUNNING, State.WAITING):
            if admission.slot == "wanted":
                return
            if admission.slot and pause < WAKING_TIME and (admission.is_catching_up or not self._is_quiet()):
                self._next_look = environment.loop.call_later(pause + 0.001, self._rest, 2 * pause + 0.001)
                return
            admission.enter(State.WAITING)
            linger = self._linger() if environment.waiting <= MAX_WAITING else 0
            self._next_look = environment.loop.call_later(linger, self._try_to_leave, 0)
            admission.give_slot_back()
            admission.give_place_up()

    def _linger(self) -> float:
        """The longer its replay would take, the longer it stays. Or each of many children's endings would cost one."""
        events = self._history.sequence - self._history.round_began
        return self._environment.mesh.settings.linger * min(max(events / EVENTS_PER_LINGER, 1), MAX_LINGERS)

    def _try_to_leave(self, pause: float) -> None:
        steps, admission = self._steps, self._admission
        if steps.working or steps.effects:
            return
        is_quiet = self._is_quiet()
        if admission.state is State.DRAINING:
            if is_quiet:
                self._leave(None)
                return
        elif admission.state is not State.WAITING or not steps.waits:
            return
        elif is_quiet and not (admission.slot or admission.is_catching_up) and (wake_up := self._wake_up()):
            self._leave(wake_up)
            return
        admission.give_place_up()
        pause = min(2 * pause + 0.001, 1)
        self._next_look = self._environment.loop.call_later(pause, self._try_to_leave, pause)

    def _is_quiet(self) -> bool:
        is_waking = any(signalled.done() for signalled, _ in self._steps.waits.values())
        return not (is_waking or any(scope.ready or scope.due for scope in self._steps.scopes))

    def _wake_up(self) -> Wake | None:
        """None if parking would cut something short."""
        if any(not each.end.done() for each in self._environment.abandoned.of(self._history.task_id).values()):
            return None  # no other worker would know that the thread still runs
        dues = [alarm.due for _, alarm in self._steps.waits.values() if alarm]
        for scope in self._steps.scopes:
            blockers, timers = scope.survey()
            if scope.replay or blockers - {Blocker.LOCK}:
                return None
            if blockers:
                dues.append(self._next_try())
            for timer in timers:
                assert timer.alarm
                left = (timer.alarm.due - now()).total_seconds()
                may_repeat = timer.kind == "sleep" or timer.id[1] > 1
                if may_repeat and left < LONG:  # a heartbeat would have it replayed at every beat
                    return None
                if left < FOR_EVER / 2:
                    dues.append(timer.alarm.due)
        return Wake(due=min(dues, default=None))

    def _next_try(self) -> datetime:
        """A lock may be shared with other tasks, and nobody will tell us that it is free. The pauses double."""
        results = (event.timestamp for event in self._history.steps.values() if event.type in RESULTS)
        since = max(results, default=self._history.started_at)
        idle = max((now() - since).total_seconds(), 1)
        return since + timedelta(seconds=2 ** math.ceil(math.log2(idle + 1)))
