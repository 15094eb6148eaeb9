"""Whether a task that waits can be dropped from memory, and when it must be woken."""

import math
from collections.abc import Iterable
from datetime import datetime, timedelta

from protolink_bus.data.ids import now
from protolink_bus.data.wire import Wake
from protolink_bus.engine.blockers import Blocker
from protolink_bus.engine.scope import Scope
from protolink_bus.engine.steps import Steps
from protolink_bus.engine.timers import FOR_EVER, LONG
from protolink_bus.mesh.history import RESULTS, History

NO_WAKE_UP = Wake()


def wake_up(scopes: Iterable[Scope], steps: Steps, history: History) -> Wake | None:
    """The wake-up with which it can park. None if parking would cut something short."""
    dues = [alarm.due for _, alarm in steps.waits.values() if alarm]
    for scope in scopes:
        if scope.ready or scope.due or scope.replay:
            return None
        blockers, timers = scope.survey()
        if blockers - {Blocker.LOCK}:
            return None
        if blockers:
            dues.append(_next_try(history))
        for timer in timers:
            assert timer.alarm
            left = (timer.alarm.due - now()).total_seconds()
            may_repeat = timer.kind == "sleep" or timer.id[1] > 1
            if may_repeat and left < LONG:  # a heartbeat would have it replayed at every beat
                return None
            if left < FOR_EVER / 2:
                dues.append(timer.alarm.due)
    return Wake(due=min(dues)) if dues else NO_WAKE_UP


def _next_try(history: History) -> datetime:
    """A lock may be shared with other tasks, and nobody will tell us that it is free. The pauses double."""
    results = (event.timestamp for event in history.steps.values() if event.type in RESULTS)
    since = max(results, default=history.started_at)
    idle = max((now() - since).total_seconds(), 1)
    return since + timedelta(seconds=2 ** math.ceil(math.log2(idle + 1)))
