"""A retry: a new task that takes the results of an earlier one's steps, up to where that went wrong."""

from typing import Any, Self

from protolink_bus.data.events import RunEvent
from protolink_bus.data.values import canonical
from protolink_bus.data.wire import Retry, Submission
from protolink_bus.engine.script import Recording
from protolink_bus.errors import RejectedError
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.cursors import parse_cursor
from protolink_bus.mesh.history import RESULTS, SUCCESSES, History
from protolink_bus.mesh.turns import TURN

_OF_ITS_PLACE = ("same_round", "after_callbacks", "interrupted")


class EarlierTask:
    def __init__(self, retry: Retry, earlier: History, own: History) -> None:
        self._retry, self._own = retry, own
        self.recording = Recording(earlier.events)
        self._results: dict[str, RunEvent] = {}
        self._starts: dict[str, dict[str, Any]] = {}
        cut = parse_cursor(retry.before) if retry.before else None
        failures: list[str] = []
        for event in earlier.events:
            key = event.step or ""
            if event.type in ("action.started", "llm.call.started", "question.asked"):
                failures.clear()  # the code went on after these, so they are part of its story
            if event.type == "action.started":
                self._starts[key] = event.payload
            elif event.type in RESULTS | {"step.recorded"} and (not cut or parse_cursor(event.cursor) < cut):
                if "start" in event.payload:  # an earlier retry took it over
                    self._starts[key] = event.payload["start"]
                if key != TURN and event.type != "context.prepared":  # a retry is told the new prompt
                    self._results[key] = event
                    failures += [key] if self._went_wrong(key, event) else []
        for key in [] if cut else failures:
            del self._results[key]

    @classmethod
    async def load(cls, mesh: Mesh, own: History) -> Self:
        """The worker reads the results from the journal itself, so a caller cannot make any up."""
        submission: Submission = own.submission
        assert submission.retry is not None
        earlier = await mesh.journals.load(submission.retry.task_id, own.agent) or History("", "")
        if not earlier.events and submission.parent is None:
            raise RejectedError(f"The task to retry, {submission.retry.task_id}, has no journal. It may have expired.")
        if not submission.parent and canonical(earlier.submission.task.identity()) != canonical(
            submission.task.identity()
        ):
            raise RejectedError("A retry must ask the same as the task that it retries.")
        return cls(submission.retry, earlier, own)

    def _went_wrong(self, key: str, event: RunEvent) -> bool:
        if event.type in SUCCESSES and "child_id" in self._starts.get(key, ()):
            return bool(event.payload["result"]["state"] != "completed")
        return "failure" in event.payload

    def result(self, key: str) -> tuple[str, dict[str, Any]] | None:
        """The type and payload of the event that finishes this step, if it need not be done again."""
        if (event := self._results.get(key)) is None:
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

    def repeats_effect(self, key: str, kind: str, name: str) -> bool:
        start = self._earlier(key, kind, name)
        return start is not None and not start["idempotent"] and not self._retry.repeat_effects

    def for_child(self, key: str, agent: str) -> Retry | None:
        start = self._earlier(key, "agent.call", agent)
        return Retry(start["child_id"], self._retry.before, self._retry.repeat_effects) if start else None
