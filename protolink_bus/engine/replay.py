"""Plays a script: the code gets what it got before, in the same order. It begins nothing new until the end."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from protolink_bus.data.events import RunEvent
from protolink_bus.engine.blockers import Blocker
from protolink_bus.engine.branches import Branch, OpenStep
from protolink_bus.engine.keys import Keys
from protolink_bus.engine.scheduler import Scheduler
from protolink_bus.engine.script import Mark, Record, Script, split
from protolink_bus.engine.timers import Timers

ENDLESS = 100_000
"""Callbacks in a row, after which code that has not asked for a recorded step is taken to poll for a timer."""


def was_cancelled(result: RunEvent) -> bool:
    """Whether the code got a cancel in the place of this result."""
    return "interrupted" in result.payload or (result.type == "action.canceled" and "failure" not in result.payload)


class Replay:
    """`cancel` passes a recorded kind of cancel to the code, and `blockers` tells what else the code waits for."""

    def __init__(
        self,
        scheduler: Scheduler,
        script: Script,
        keys: Keys,
        timers: Timers,
        cancel: Callable[[str], None],
        blockers: Callable[[], set[Blocker]],
    ) -> None:
        self._scheduler, self._script, self._keys, self._timers = scheduler, script, keys, timers
        self._cancel, self._blockers = cancel, blockers
        self.marks = script.marks
        self.waiting: dict[str, OpenStep] = {}
        """The steps that the code has asked for, and has no result of."""
        self._new: dict[str, list[OpenStep]] = {}
        """Those of them that have no record, by what equal steps have in common."""
        self._prompts: dict[str, OpenStep] = {}
        """Those of these that may have been reworded, by branch."""
        self.names = {""}
        """Of the branches that this run has had."""
        self.deferred: list[tuple[str, Callable[[], Any]]] = []
        """The keys of new steps that take no time, each with the function that records it."""
        self.progress = 0
        self.serves_threads = False
        """Some thread has called `run`, and so may be waiting for the code."""
        self._is_unordered = False
        self._may_be_reordered = False
        """Several branches have waited outside their steps. So a prompt may have come out of turn."""
        self._surveyed: set[Blocker] | None = None
        self._recorded_names = set(script.branch_of.values())

    def add(self, step: OpenStep) -> None:
        self.waiting[step.key] = step
        if step.key not in self._script.first:
            self._new.setdefault(split(step.key)[0], []).append(step)
            if step.stands_for and step.branch:
                self._prompts[step.branch.counted.name] = step

    def advance(self) -> bool:
        """Give the code all that it can take now. True once the script is over."""
        marks, self._surveyed = self.marks, None
        while marks:
            mark = marks[0]
            if self._play(mark):
                self.progress += 1
                if mark.kind != "timer" or mark.first > mark.last:
                    marks.popleft()
            elif self._timers.unscripted and mark.kind != "timer" and self._is_stuck():
                # A timer that has no record runs on the real clock, but only while the replay cannot go on.
                self._timers.fire(self._timers.unscripted.pop(0))
            elif not (self._is_unordered and self._scheduler.quiet and self.release_out_of_order()):
                return False
        return self._scheduler.quiet

    def _is_stuck(self) -> bool:
        """Whether the code is at rest, or has run on for longer than it did before its next result."""
        scheduler = self._scheduler
        if not (scheduler.ready and scheduler.quiet):
            return scheduler.quiet
        after = next((mark.after for mark in self.marks if mark.kind != "ask"), None)
        return scheduler.ran >= (ENDLESS if after is None else after)

    def _is_due(self, mark: Mark) -> bool:
        scheduler = self._scheduler
        if mark.after is not None:
            return not scheduler.ready or scheduler.ran >= mark.after
        return scheduler.quiet or "same_round" in mark.record.event.payload

    def _play(self, mark: Mark) -> bool:
        if mark.kind == "ask":
            if not self._keys.is_unclaimed(mark.key) or mark.key in self._script.canceled:
                return True
            if not self._is_stuck():
                return False
            if self._adopt(mark.record):
                return True
            outside = (each for each in self._scheduler.branches.values() if each.step is None)
            self._may_be_reordered |= len(list(islice(outside, 2))) == 2
            return False
        if not self._is_due(mark):
            return False
        self._surveyed = None
        if mark.kind == "timer":
            return self._fire(mark)
        if mark.kind == "cancel":
            self._scheduler.hand_over()
            self._cancel(mark.key)
            return True
        event = mark.record.event
        if step := self.waiting.get(mark.key):
            assert step.turn
            if was_cancelled(event) and not (step.cancel or step.turn.done()):
                return False
            del self.waiting[mark.key]
            self._scheduler.hand_over()
            step.cancel_pending = False
            if not step.turn.done():
                step.turn.set_result(event)
        return True

    def _fire(self, mark: Mark) -> bool:
        scheduler, timer = self._scheduler, self._timers.live.get((mark.key, mark.first))
        if timer is None and not scheduler.quiet:
            return False
        if timer and timer.kind == "thread":
            if not timer.has_rung:
                if scheduler.ready and scheduler.paused is None and not self.serves_threads:
                    scheduler.paused = []
                return False
            if scheduler.paused is not None and len(scheduler.paused) < scheduler.ready:
                return False
            scheduler.unpause()
        # A recorded timer that the code has not set blocks nothing. If it is set later, it fires then.
        self._timers.passed[mark.key] = reached = mark.first if timer else mark.last
        mark.first = reached + 1
        if timer:
            self._timers.fire(timer)
        return True

    def release_cancelled(self) -> bool:
        """Let the cancels whose place has no record reach their steps. True if there were any."""
        steps = [each for each in self.waiting.values() if each.cancel and each.key not in self._script.finished]
        for step in steps:
            assert step.turn and step.cancel
            del self.waiting[step.key]
            step.turn.cancel(step.cancel.message)
        return bool(steps)

    def release_out_of_order(self) -> bool:
        """0.1.0 let code take its results in any order, as a loop over a set did. True if a step has got one."""
        steps = [each for each in self.waiting.values() if each.key in self._script.unordered]
        for step in steps:
            assert step.turn
            del self.waiting[step.key]
            step.turn.set_result(self._script.unordered[step.key])
        self._is_unordered |= bool(steps)
        self.progress += len(steps)
        return bool(steps)

    # Code that was edited

    @property
    def new_steps(self) -> list[OpenStep]:
        return [step for step in self.waiting.values() if step.key not in self._script.first]

    def _adopt(self, record: Record) -> bool:
        """Find the step whose record this is, though its branch was renamed or its prompt reworded."""
        recorded_branch = self._script.branch_of.get(record.key)
        if equal := self._new.get(split(record.key)[0]):
            found = [step for step in equal if len(equal) == 1 and self._may_move(record.key, step.branch)]
        elif self._may_be_reordered:
            return False
        else:
            if recorded_branch in self.names:
                prompts = [self._prompts[recorded_branch]] if recorded_branch in self._prompts else []
            else:
                prompts = [step for step in self._prompts.values() if self._is_gone(recorded_branch, step.branch)]
            found = [step for step in prompts if step.stands_for == record.event.type]
        if len(found) != 1 or self.waiting.get(found[0].key) is not found[0]:
            return False
        (step,) = found
        assert step.branch
        self._new[split(step.key)[0]].remove(self.waiting.pop(step.key))
        self._prompts.pop(step.branch.counted.name, None)
        self._take(record.key, step.branch.counted, reworded=not equal)
        step.key, step.place = record.key, None
        self.waiting[step.key] = step
        return True

    def adopt_value(self, base: str, branch: Branch) -> str | None:
        """The record for a step that takes no time, if it belongs at this place and its own branch is gone."""
        if not (unclaimed := self._keys.unclaimed.get(base)):
            return None
        key = min(unclaimed, key=lambda each: unclaimed[each] in self.names)
        next_given = next((mark.record.event.sequence for mark in self.marks if mark.kind != "ask"), None)
        self._surveyed = None
        if (next_given and next_given < self._script.first[key].event.sequence) or not self._may_move(key, branch):
            return None
        self._take(key, branch, reworded=False)
        return key

    def _may_move(self, key: str, to: Branch | None) -> bool:
        """Whether another branch may take this record. Equal steps of several unknown branches are never dealt out."""
        name = self._script.branch_of.get(key)
        others = set(self._keys.unclaimed[split(key)[0]].values()) - {name}
        return name is not None and others <= self.names and self._is_gone(name, to)

    def _is_gone(self, name: str | None, successor: Branch | None) -> bool:
        """Whether the branch of this name cannot be on its way.

        Behind a lock, or while others are about to run, it can, unless it was plainly renamed.
        """
        if not self._survey().isdisjoint({Blocker.IO, Blocker.SLEEP}):
            return False
        if Blocker.LOCK not in self._survey() and self._scheduler.ready <= 1:
            return True
        old, new = (name or "").split("/"), successor.counted.name.split("/") if successor else []
        if [part.rpartition(".")[2] for part in old] != [part.rpartition(".")[2] for part in new]:
            return False
        differing = [n for n, part in enumerate(old) if part != new[n]]
        return bool(differing) and "/".join(old[: differing[0] + 1]) not in self.names

    def _survey(self) -> set[Blocker]:
        if self._surveyed is None:
            self._surveyed = self._blockers()
        return self._surveyed

    def _take(self, key: str, branch: Branch, reworded: bool) -> None:
        self._keys.claim(key, reworded)
        name = self._script.branch_of.get(key)
        if name is not None and name not in self.names and branch.name not in self._recorded_names:
            branch.name = name  # so that its later steps, its timers and its own branches match as they are
            self.names.add(name)

    def lost_value(self) -> Record | None:
        """The record of a value that has lost its branch, if the code has drawn an equal one anew."""
        self._surveyed = None
        for base in {split(key)[0] for key, _ in self.deferred}:
            for key, branch in self._keys.unclaimed.get(base, {}).items():
                if branch is not None and self._is_gone(branch, None):
                    return self._script.first[key]
        return None

    def has_more(self) -> bool:
        """Whether the recorded run went on from here."""
        return self._timers.has_unreached or any(
            mark.kind != "ask" or self._keys.is_unclaimed(mark.key) for mark in self.marks
        )
