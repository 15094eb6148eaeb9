"""Watches a replay that cannot go on, gives it up, and says why."""

import random
from typing import NamedTuple

from protolink_bus.engine.blockers import Blocker
from protolink_bus.engine.branches import OpenStep
from protolink_bus.engine.replay import Replay
from protolink_bus.engine.script import Record, asker, split

FIRST_LOOK = 0.02
PATIENCE, LONG_PATIENCE = 2.0, 60.0
"""Seconds for code that waits outside its steps. They decide only when a replay is dropped, to be tried again."""


class Mismatch(NamedTuple):
    reason: str
    is_certain: bool = True
    """If not, the code waits for something that may come another time."""

    @property
    def status(self) -> str:
        if self.is_certain:
            return f"It waits for a worker whose code matches its journal. {self.reason}"
        return f"Its replay was given up, and will be tried again. {self.reason}"


class Watchdog:
    def __init__(self, replay: Replay, attempts: int) -> None:
        self._replay = replay
        self._scale = 2 ** min(attempts, 20) * random.uniform(0.5, 1)  # two that block each other must not both give up
        self._progress, self._waited = -1, 0.0
        self.blockers: set[Blocker] = set()

    @property
    def pause(self) -> float:
        return min(FIRST_LOOK + self._waited / 10, 1)

    def look(self, blockers: set[Blocker], ending: str | None) -> Mismatch | None:
        """`ending` is how the code has ended, if it has."""
        replay, self.blockers = self._replay, blockers
        mark = replay.marks[0]
        # Pauses are added up, so that time at a breakpoint does not count.
        self._waited = self._waited + self.pause if replay.progress == self._progress else 0
        self._progress = replay.progress
        if not (blockers and mark.record.is_exact) and replay.release_cancelled():
            return None
        new_steps = replay.new_steps
        if blockers and self._waited < self._patience(mark.record, deviates=bool(new_steps or ending)) * self._scale:
            return None
        if not mark.record.is_exact and replay.release_out_of_order():
            return None
        if mark.kind == "ask":
            reason = _other_path(replay, mark.record, new_steps, ending)
        elif mark.kind == "result":
            reason = f"It recorded that {describe(mark.record, replay)} was cancelled, and this code waits for it."
        else:
            reason = "It recorded the end of a thread, which has not ended this time."
        if blockers:
            return Mismatch(f"{reason} The replay is stuck behind {', and '.join(sorted(blockers))}.", is_certain=False)
        return Mismatch(reason)

    def _patience(self, record: Record, deviates: bool) -> float:
        if self.blockers == {Blocker.LOCK}:
            return PATIENCE
        if deviates:
            return min(2 * PATIENCE + 4 * record.offset, LONG_PATIENCE)
        return max(LONG_PATIENCE, 4 * record.offset)


def _other_path(replay: Replay, record: Record, new_steps: list[OpenStep], ending: str | None) -> str:
    recorded = describe(record, replay)
    if any(split(step.key)[0] == split(record.key)[0] for step in new_steps):
        return ambiguous(recorded)
    branch, _ = asker(record.event)
    own = [each for each in replay.waiting.values() if each.branch and each.branch.counted.name == branch]
    if not (own or new_steps):
        return f"It recorded {recorded}, and this code {ending or 'does not ask for it'}."
    step = (own or new_steps)[0]
    asked = title(step.name, step.question)
    return f"It recorded {recorded}, and this code asks for {asked}{' with other input' if asked == recorded else ''}."


def ambiguous(step: str) -> str:
    return f"It recorded {step} in a branch that this code does not have, and cannot tell which of its own that was."


def title(name: str, question: str | None = None) -> str:
    return f"the step {name!r}" if question is None else f"the question {question[:200]!r}"


def describe(record: Record, replay: Replay) -> str:
    payload = record.event.payload
    if record.event.type == "question.asked":
        return title("ask", payload["request"]["prompt"])
    later = (mark.record.event.payload.get("name") for mark in replay.marks if mark.key == record.key)
    return title(payload.get("name") or next(filter(None, later), record.event.type))
