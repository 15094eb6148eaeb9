"""The random programs pass, and they would not if any part of the scheduler were missing."""

import asyncio

import pytest
import uvloop

from protolink_bus.engine import hooks
from protolink_bus.engine.branches import BranchTask
from protolink_bus.engine.keys import Keys
from protolink_bus.engine.replay import Replay
from protolink_bus.engine.scheduler import Scheduler
from protolink_bus.engine.scope import Scope
from protolink_bus.engine.script import Recording
from protolink_bus.engine.timers import Timers
from tests.replay import oracle

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


@pytest.mark.parametrize(
    ("run", "seeds"), [(asyncio.run, range(150)), (uvloop.run, range(150, 300))], ids=["asyncio", "uvloop"]
)
def test_random_programs_see_the_same_again_and_repeat_no_effect(run, seeds):
    problems, counts = run(oracle.run(seeds))
    assert problems == {}
    assert min(counts["crashes"], counts["task.resumed"]) > len(seeds) and counts["task.canceling"] > 5


def without_hook(name, make=hooks._hooks):
    return hooks, "_hooks", lambda loop: {its: hook for its, hook in make(loop).items() if its != name}


def unnumbered(scheduler, hand_over=Scheduler.hand_over):
    hand_over(scheduler)


def only_the_handlers(recording, event, locate=Recording._locate):
    return found if (found := locate(recording, event)) and not found[0] else None


def unless_a_cancel(timers, series, *rest, note=Timers.note):
    if not series.startswith("cancel"):
        note(timers, series, *rest)


SWITCHED_OFF = {
    "counting callbacks": without_hook("call_soon"),
    "waiting for quiet in a replay": (Replay, "_is_due", lambda *_: True),
    "waiting for quiet in a first run": (Scope, "arrive", lambda scope, give: give()),
    "the count for code that polls": (Scheduler, "hand_over", unnumbered),
    "branches": without_hook("create_task"),
    "records by branch": (Keys, "assign", lambda keys, base, _, assign=Keys.assign: assign(keys, base, None)),
    "hashes by name": (BranchTask, "__hash__", object.__hash__),
    "ordered sets": (hooks, "_set", set),
    "timers": (hooks, "_TIMERS", {}),
    "threads": without_hook("run_in_executor"),
    "scripts for bodies": (Recording, "_locate", only_the_handlers),
    "the place of a cancel": (Timers, "note", unless_a_cancel),
}


@pytest.mark.timeout(300)
@pytest.mark.parametrize("part", SWITCHED_OFF)
def test_the_programs_fail_without_each_part_of_the_scheduler(monkeypatch, part):
    monkeypatch.setattr(*SWITCHED_OFF[part])
    problems, _ = asyncio.run(oracle.run(range(3000), stop_at_first=True))
    assert problems
