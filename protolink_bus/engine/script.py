"""A journal as scripts: for the handler and for each step's body, what its code asked for and got, in order."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable
from datetime import datetime
from typing import Literal, NamedTuple

from msgspec import Struct, convert

from protolink_bus.data.events import Notes, RunEvent
from protolink_bus.mesh.history import NOTES, RESULTS

ENGINE = 2
"""In a worker's claim. Records made under a claim without it name no branch and no timer."""
UNSCHEDULED = "-"
"""The branch of a step that is in no script."""
CANCEL, CANCEL_OF_TASK, CANCEL_OF_REST = "cancel", "cancel task", "cancel rest"
VALUES = frozenset({"step.recorded", "task.artifact"})
"""The steps that take no time, and still belong to their branch."""

_is_step = re.compile(r"[0-9a-f]{20}(-\d+)?|turn").fullmatch


class Record(NamedTuple):
    key: str
    event: RunEvent
    is_exact: bool
    offset: float = 0
    """Seconds since its worker took the task up."""


class Mark(Struct):
    """One line of a script."""

    kind: Literal["ask", "result", "timer", "cancel"]
    key: str
    """A step's key, a timer's series, or the kind of cancel."""
    record: Record
    after: int | None = None
    """The callbacks after which the code got it, if it was not quiet."""
    first: int = 0
    last: int = 0


def split(key: str) -> tuple[str, int]:
    """What equal steps have in common, and which of them this is."""
    base, _, occurrence = key.rpartition("-")
    return (base, int(occurrence)) if occurrence.isdecimal() and base else (key, 1)


def asker(event: RunEvent) -> tuple[str, int | None]:
    """The branch that asked for a step, and which of that branch's equal steps it is, if the key does not tell."""
    branch, mark, number = (event.branch or "").rpartition("#")
    return (branch, int(number)) if mark and number.isdecimal() else (event.branch or "", None)


class Script:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.marks: deque[Mark] = deque()
        self.first: dict[str, Record] = {}
        """The first record of each step."""
        self.places: dict[tuple[str, str, int], str] = {}
        """Keys, by what equal steps have in common, the branch, and the count of such steps in that branch."""
        self.branch_of: dict[str, str] = {}
        self.finished: set[str] = set()
        self.canceled: set[str] = set()
        """The steps that were cancelled, with no record of the place."""
        self.unordered: dict[str, RunEvent] = {}
        """The results that 0.1.0 recorded."""
        self.series: dict[str, str] = {}
        self.fired: dict[str, deque[range]] = defaultdict(deque)
        self.pending: dict[tuple[str, int], datetime] = {}
        for record in records:
            if record.event.type == NOTES:
                self._add_notes(record)
            else:
                self._add_step(record)

    def _add_step(self, record: Record) -> None:
        key, event = record.key, record.event
        is_own = event.step == key
        if key not in self.first:
            self.first[key] = record
            if record.is_exact:
                base, occurrence = split(key)
                branch, number = asker(event)
                self.places[base, branch, number or occurrence] = key
                self.branch_of[key] = branch
            if not (is_own and event.type in VALUES):
                self.marks.append(Mark("ask", key, record))
        if not is_own:
            return
        if event.type == "action.canceled" and not record.is_exact:
            self.canceled.add(key)
        elif event.type in RESULTS or (event.type == "action.canceled" and "name" in event.payload):
            self.finished.add(key)
            self.canceled.discard(key)
            if not record.is_exact:
                self.unordered[key] = event
            self.marks.append(Mark("result", key, record, event.payload.get("after_callbacks")))

    def _add_notes(self, record: Record) -> None:
        notes = convert(record.event.payload, Notes)
        self.series |= notes.series
        for series, number, due in notes.set:
            self.pending[series, number] = due
        for series, first, last, after in notes.fired:
            if series in (CANCEL, CANCEL_OF_TASK, CANCEL_OF_REST):
                self.marks.append(Mark("cancel", series, record, after))
            else:
                self.marks.append(Mark("timer", series, record, after, first, last))
                self.fired[series].append(range(first, last + 1))


class Recording:
    """Records by the scope that they belong to: "" for the handler's, or else the key of a step."""

    def __init__(self, events: Iterable[RunEvent] = ()) -> None:
        self.scopes: dict[str, list[Record]] = {}
        self._unscheduled: set[str] = set()
        is_exact, claimed_at, running = False, None, {""}
        for event in events:
            if "replica" in event.payload and event.type in ("task.status", "task.resumed"):
                is_exact, claimed_at, running = "engine" in event.payload, event.timestamp, {""}
            elif claimed_at and (found := self._locate(event)) and found[0] in running:
                # Only a body's steps are in a script, and not those of a preview, which runs before it.
                if event.type in ("action.started", "step.started"):
                    running.add(found[1])
                offset = (event.timestamp - claimed_at).total_seconds()
                self.scopes.setdefault(found[0], []).append(Record(found[1], event, is_exact, offset))

    def _locate(self, event: RunEvent) -> tuple[str, str] | None:
        """Its scope, and its step's key."""
        key = event.step or ""
        scope, _, last = key.rpartition("/")
        if event.type == NOTES:
            return scope, ""
        if not _is_step(last):  # one of its step's own events, such as KEY/approval
            key, scope = scope, scope.rpartition("/")[0]
        elif "instant" in event.payload and event.type not in VALUES:
            return None
        if event.branch == UNSCHEDULED:
            self._unscheduled.add(key)
        return (scope, key) if key and key not in self._unscheduled else None

    def add(self, event: RunEvent) -> None:
        """Take in a new event from inside a step, whose body may be run a second time in this execution."""
        if (found := self._locate(event)) and found[0]:
            self.scopes.setdefault(found[0], []).append(Record(found[1], event, is_exact=True))

    def script(self, scope: str) -> Script | None:
        return Script(self.scopes[scope]) if scope in self.scopes else None
