"""A retry: a new task that takes the results of an earlier one's steps, up to where that went wrong."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

from protolink_bus.data.events import RunEvent
from protolink_bus.data.requests import Edit
from protolink_bus.data.results import Typed
from protolink_bus.data.values import canonical
from protolink_bus.data.wire import Retry, Submission
from protolink_bus.engine.branches import OpenStep
from protolink_bus.engine.script import Recording
from protolink_bus.errors import RejectedError
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.cursors import parse_cursor
from protolink_bus.mesh.history import RESULTS, STEERED, SUCCESSES, History, edits_in
from protolink_bus.mesh.turns import TURN

MAX_ATTEMPTS = 1000
"""How far back a retry of retries looks."""
_OF_ITS_PLACE = ("same_round", "after_callbacks", "interrupted")
_NOT_BEGUN = ("action.requested", "action.canceled")
_GOING_ON = ("action.started", "llm.call.started", "question.asked")
_TIMEOUTS = ("timeout", "tool_timeout")
_is_redoing: ContextVar[bool] = ContextVar("is_redoing", default=False)


class EarlierTask:
    carry_over: Callable[[OpenStep], Awaitable[None]]

    def __init__(self, retry: Retry, earlier: History, own: History, older: "EarlierTask | None") -> None:
        """`older` is what `earlier` knew, if that was a retry too. It may have ended before it came to all of that."""
        self._retry, self._own, self._earlier_steps = retry, own, earlier.steps
        self.traces: dict[str, dict[str, list[RunEvent]]] = {}
        """By task and step: the artifacts, writes and children that lie inside the step."""
        self.recording = Recording(earlier.events)
        self.task_ids: list[str] = [*(older.task_ids if older else ()), earlier.task_id]
        self._is_whole: bool = bool(older and older._is_whole) or not (earlier.events and earlier.submission.retry)
        self._starts: dict[str, dict[str, Any]] = dict(older._starts) if older else {}
        self._results: dict[str, RunEvent] = {}
        self.sources: dict[str, History] = {}
        """For each result, the task that did the step's work."""
        self.unsettled: dict[str, History] = {}
        """For each action that has begun and has no result, the task that first began it."""
        for key, first in (dict.fromkeys(earlier.started, earlier) | (older.unsettled if older else {})).items():
            if key not in earlier.steps or earlier.steps[key].type not in RESULTS:
                self.unsettled[key] = first
        inherited = {key: each for key, each in older.edits.items() if key not in earlier.started} if older else {}
        self.edits: dict[str, Edit] = inherited | edits_in(earlier.events)
        """What approvers have changed in the newest attempt at each tool call."""
        if older:
            self._results, self.sources = self._left_from(older, earlier), dict(older.sources)
        self.rounds: list[tuple[History, RunEvent]] = [] if older is None else list(older.rounds)
        """For each attempt that has continued as new, its last marker. The retry begins at the newest."""
        self.last_round: int = max(earlier.round, older.last_round if older else 0)
        if retry.before:
            self.rounds = [found for history, _ in self.rounds if (found := _last_round(history, retry.before))]
        self.rounds += filter(None, [_last_round(earlier, retry.before)])
        self._read(earlier, older)

    def _left_from(self, older: "EarlierTask", earlier: History) -> dict[str, RunEvent]:
        """The results of older attempts that still count."""
        if not (cut := self._retry.before):
            return {key: event for key, event in older._results.items() if not _came_to(earlier, key)}
        if _is_before(cut, earlier.events[0].cursor):  # a step of an older attempt was named
            return {key: event for key, event in older._results.items() if _is_before(event.cursor, cut)}
        return {}

    def _read(self, earlier: History, older: "EarlierTask | None") -> None:
        cut = self._retry.before
        failures: list[str] = []
        for event in earlier.events:
            key = event.step or ""
            if event.type in _GOING_ON or "start" in event.payload:
                failures.clear()  # the code went on after these, so they are part of its story
            if event.type == "action.started":
                self._starts[key] = event.payload
            elif event.type in RESULTS | {"step.recorded", STEERED} and (not cut or _is_before(event.cursor, cut)):
                if "start" in event.payload:  # an earlier retry took it over
                    self._starts[key] = event.payload["start"]
                if key != TURN and event.type != "context.prepared":  # a retry is told the new prompt
                    self._results[key] = event
                    self.sources[key] = (
                        older.sources.get(key, earlier) if older and "reused" in event.payload else earlier
                    )
                    failures += [key] if self._went_wrong(key, event) else []
        for key in [] if cut else failures:
            del self._results[key]

    @classmethod
    async def load(cls, mesh: Mesh, own: History) -> Self:
        """The worker reads the results from the journals itself, so a caller cannot make any up."""
        submission: Submission = own.submission
        assert submission.retry is not None
        earlier = await mesh.journals.load(submission.retry.task_id, own.agent) or History("", "")
        if not earlier.events and submission.parent is None:
            raise RejectedError(f"The task to retry, {submission.retry.task_id}, has no journal. It may have expired.")
        if not submission.parent and canonical(earlier.submission.task.identity()) != canonical(
            submission.task.identity()
        ):
            raise RejectedError("A retry must ask the same as the task that it retries.")
        chain, known = [(submission.retry, earlier)], None
        while earlier.events and (retry := earlier.submission.retry) and len(chain) < MAX_ATTEMPTS:
            earlier = await mesh.journals.load(retry.task_id, own.agent) or History("", "")
            if earlier.is_deleted:
                raise RejectedError(f"An earlier attempt, {retry.task_id}, was deleted, with what it knew of effects.")
            if earlier.events:
                chain.append((retry, earlier))
        for retry, history in reversed(chain):
            known = cls(retry, history, own, known)
        assert known
        return known

    def _went_wrong(self, key: str, event: RunEvent) -> bool:
        if event.type in SUCCESSES and "child_id" in self._starts.get(key, ()):
            return bool(event.payload["result"]["state"] != "completed")
        return "failure" in event.payload

    @contextmanager
    def redoing(self, if_recorded: str) -> Iterator[None]:
        token = _is_redoing.set(if_recorded in self._earlier_steps)
        try:
            yield
        finally:
            _is_redoing.reset(token)

    def result(self, key: str) -> tuple[str, dict[str, Any]] | None:
        """The type and payload of the event that finishes this step, if it need not be done again."""
        if (event := self._results.get(key)) is None:
            return None
        if _is_redoing.get() and self._went_wrong(key, event):
            return None
        if _is_withheld(event) and (start := self._starts.get(key)) and start["idempotent"] and "child_id" not in start:
            return None  # the hook may have been mended, and to run it again does no harm
        if event.payload.get("failure", {}).get("code") in _TIMEOUTS:
            return None
        start = {"start": self._starts[key]} if key in self._starts else {}
        payload = {name: value for name, value in event.payload.items() if name not in _OF_ITS_PLACE}
        return event.type, {**payload, **start, "reused": True}

    def _earlier(self, key: str, kind: str, name: str) -> dict[str, Any] | None:
        """The start of the action that this one stands in for, even if a fix has changed its arguments."""
        if key in self._starts:
            return self._starts[key]
        untaken = (start for each, start in self._starts.items() if each not in self._own.steps)
        return next((start for start in untaken if (start["kind"], start["name"]) == (kind, name)), None)

    def repeats_effect(self, key: str, kind: str, name: str, idempotent: bool) -> bool:
        if self._retry.repeat_effects:
            return False
        if start := self._earlier(key, kind, name):
            return not start["idempotent"]
        return not (idempotent or self._is_whole)  # an attempt whose journal has expired may have run it

    def for_child(self, key: str, agent: str) -> Retry | None:
        start = self._earlier(key, "agent.call", agent)
        return Retry(start["child_id"], self._retry.before, self._retry.repeat_effects) if start else None


def _is_withheld(event: RunEvent) -> bool:
    return "typed" in event.payload and Typed(None, event.payload["typed"]).is_withheld


def _last_round(history: History, before: str | None) -> tuple[History, RunEvent] | None:
    markers = [each for each in history.events if each.type == "task.continued"]
    markers = [each for each in markers if before is None or _is_before(each.cursor, before)]
    return (history, markers[-1]) if markers else None


def _is_before(cursor: str | None, other: str | None) -> bool:
    return parse_cursor(cursor) < parse_cursor(other)


def _came_to(history: History, key: str) -> bool:
    """Whether it did the step itself. Asking for leave to do so is not that."""
    return key in history.started or (key in history.steps and history.steps[key].type not in _NOT_BEGUN)
