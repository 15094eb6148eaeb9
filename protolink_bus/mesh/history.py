"""A task's state: a pure fold over the events of its journal."""

import re
from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import dropwhile, takewhile
from typing import Any

import msgspec

from protolink_bus.bus import Stored
from protolink_bus.data.content import Artifact, Message
from protolink_bus.data.context import Usage
from protolink_bus.data.events import ActionStart, Notes, RunEvent
from protolink_bus.data.failure import Failure
from protolink_bus.data.ids import short_hash
from protolink_bus.data.requests import ApprovalRequest, Edit, InboxRequest, PossibleEffect
from protolink_bus.data.task import Task, TaskState
from protolink_bus.data.wire import Cancel, Held, JournalEntry, Outcome, Submission, Summary

SUCCESSES = frozenset({"action.completed", "llm.call.completed", "context.prepared", "step.completed", "timer.fired"})
RESULTS = SUCCESSES | {"action.failed", "action.denied", "llm.call.failed"}
"""The events that finish a step."""
ARTIFACTS = frozenset({"task.artifact", "artifact.withdrawn"})
NOTES, STEERED = "replay.noted", "conversation.steered"
REQUESTS = {"approval": "approval.required", "question": "question.asked", "outcome": "outcome.unknown"}
ANSWERS = {"approval": "approval.decided", "question": "question.answered", "outcome": "outcome.settled"}


class History:
    submission: Submission
    queued_seq: int
    """The queue message that brought the task, and so its place in its conversation."""
    started_at: datetime
    canceling: Cancel | None = None
    """The cancel that a worker has taken in, after which the task can only clean up."""
    held: Held | None = None
    admitted_at: datetime | None = None
    """When it began, if a limit held it back at first."""

    round = round_at = round_began = 0
    """How often it has continued as new; an entry at or before the newest marker; and that marker's `sequence`."""
    input: Task
    """That of a round after the first."""
    carried_effects: Sequence[PossibleEffect] = ()
    """Those of earlier rounds that may have happened."""
    unsettled: frozenset[str] = frozenset()
    """Their names, and those of children that had begun any, until a person has approved another such call."""
    size = artifacts_at = 0
    """The bytes of this round's entries, and the newest entry that adds or withdraws an artifact."""
    is_long = is_parked = is_deleted = False
    stored_at = 0.0
    replica = ""
    crashed: Sequence[str] = ()
    """The workers that the task was taken from since a step last finished."""
    stalls = 0
    """How many more such workers have turned out to live."""

    def __init__(self, task_id: str, agent: str, forgets_rounds: bool = False) -> None:
        self.forgets_rounds = forgets_rounds
        """It keeps no events or steps from before the newest marker, as a replay needs it."""
        self.task_id = task_id
        self.agent = agent
        self.events: list[RunEvent] = []
        """Those that were read from the store."""
        self.sequence = 0
        self.seq = self.holder = 0
        self.done: set[int] = set()
        self.state = TaskState.SUBMITTED
        self.updated_at: datetime
        self.steps: dict[str, RunEvent] = {}
        """Each step's newest event."""
        self.holders: dict[str, str] = {}
        """The children that it has handed its conversation to, with their agents."""
        self.started: dict[str, dict[str, Any]] = {}
        """The start of each action that has no result, even if it was cancelled."""
        self.given_up: dict[str, list[str]] = {}
        """The effects and children that their code gave up, and the steps around such, by key without its number."""
        self.repeats: dict[str, str] = {}
        """For each step that stands in for one of those, or for a step inside it, the key of that."""
        self.repeated_by: dict[str, str] = {}
        self._around_effects: set[str] = set()
        self.requests: dict[str, InboxRequest] = {}
        self._opened_at: dict[str, int] = {}
        self.had_requests = False
        self.usage = Usage()
        self.artifacts: list[Artifact] = []
        self.made_in: dict[str, dict[str, Artifact]] = {}
        """The artifacts that are steps, by the key of the step around them and their own."""
        self.ending: dict[str, Any] = {}
        self.blocked: str | None = None

    def add(self, message: Stored, entry: JournalEntry) -> None:
        self.seq, self.stored_at, self.holder, self.is_parked = message.seq, message.time, entry.holder, entry.parked
        self.done.update(entry.done)
        self.size += len(message.data)
        for count, event in enumerate(entry.events, 1):
            event.cursor = f"{message.seq}.{count}"
            self.apply(event)
            self.events.append(event)
            if event.type in ARTIFACTS:
                self.artifacts_at = message.seq

    def has_done(self, seq: int, stored_at: float) -> bool:
        """For a queue message. A server that has lost writes gives their sequences to later ones."""
        return seq in self.done and stored_at <= self.stored_at

    def summary(self) -> Summary:
        requests = next(iter(self._opened_at.values()), 0)
        return Summary(
            self.updated_at,
            self.usage,
            self.artifacts_at,
            requests,
            self.round_at,
            self.blocked,
            self.canceling,
            self.held,
            self.admitted_at,
        )

    def catch_up(self, entry: JournalEntry, summary: Summary) -> None:
        """With the newest entry, after some were left out."""
        self.state, self.updated_at, self.usage = entry.state, summary.updated_at, summary.usage
        self.blocked, self.canceling = summary.blocked, summary.canceling
        self.held, self.admitted_at = summary.held, summary.admitted_at

    def apply(self, event: RunEvent) -> None:
        if fold := _FOLDS.get(event.type):  # first, so that an event which it refuses leaves no trace
            fold(self, event)
        self.sequence = event.sequence
        self.updated_at = event.timestamp
        if event.step is not None:
            self.steps[event.step] = event

    @property
    def lineage(self) -> tuple[str, ...]:
        return lineage(self.submission.task)

    @property
    def tenant(self) -> str | None:
        return context.tenant if (context := self.submission.task.context) else None

    def idempotency_key(self, step_key: str) -> str:
        return short_hash(f"{self.task_id} {self.started_at} {step_key}".encode())

    def outcome(self) -> Outcome:
        outcome = Outcome(self.state, self.updated_at, self.usage, self.artifacts)
        if len(ending := self.ending) > 1:
            outcome.messages = msgspec.convert(ending.get("messages", []), list[Message])
            outcome.metadata = ending.get("metadata", {})
            outcome.failure = msgspec.convert(ending.get("failure"), Failure | None)
            outcome.may_have_happened = msgspec.convert(ending.get("may_have_happened", []), list[PossibleEffect])
            outcome.cleanup_failure = msgspec.convert(ending.get("cleanup_failure"), str | None)
        return outcome

    def task(self) -> Task:
        task = self.outcome().applied(self.submission.task, self.agent)
        task.status_message = self.blocked or (self.held.reason if self.held else task.status_message)
        return task

    def cleanup_steps(self) -> list[str]:
        """The names of the tools and steps that began after a cancel."""
        after = dropwhile(lambda event: event.type != "task.canceling", self.events)
        before = {event.step for event in takewhile(lambda event: event.type != "task.canceling", self.events)}
        return [each.payload["name"] for each in after if each.type == "action.started" and each.step not in before]

    def _status(self, event: RunEvent) -> None:
        payload = event.payload
        self.state = _STATES[payload["state"]]
        if self.state is TaskState.SUBMITTED:
            self.started_at, self.queued_seq = event.timestamp, payload["message"]
            if not isinstance(payload["submission"], msgspec.Raw):  # a worker that writes this has it already
                self.submission = msgspec.convert(payload["submission"], Submission)
        elif event.final:
            self.ending, self.blocked, self.held = payload, None, None
            self.requests.clear()
            self._opened_at.clear()
        elif "replica" in payload:
            self.replica = payload["replica"]

    def _resumed(self, event: RunEvent) -> None:
        if event.payload["reason"] == "crash":
            self.crashed = [*self.crashed, self.replica]
        self.blocked, self.replica = None, event.payload["replica"]

    def _returned(self, event: RunEvent) -> None:
        self.crashed = [each for each in self.crashed if each != event.payload["replica"]]
        self.stalls += 1

    def _continued(self, event: RunEvent) -> None:
        payload = event.payload
        effects = msgspec.convert(payload.get("may_have_happened", []), list[PossibleEffect])
        self.round, self.input = msgspec.convert(payload["round"], int), msgspec.convert(payload["task"], Task)
        self.carried_effects, self.round_at, self.round_began = effects, self.seq or 1, event.sequence
        self.unsettled = msgspec.convert(payload.get("unsettled", []), frozenset[str])
        self.size, self.is_long, self.crashed, self.stalls = 0, False, (), 0
        self.had_requests = True  # for all that a reader from here on can know
        if self.forgets_rounds:
            self.events, self.steps, self.started, self.made_in = [], {}, {}, {}
            self.given_up, self.repeats, self.repeated_by = {}, {}, {}

    def _grown_long(self, event: RunEvent) -> None:
        self.is_long = True

    def _blocked(self, event: RunEvent) -> None:
        self.blocked = event.payload["reason"]

    def _held(self, event: RunEvent) -> None:
        self.held = msgspec.convert(event.payload, Held)
        if self.held.begins:  # at most it has taken its turn
            self.state = TaskState.SUBMITTED

    def _admitted(self, event: RunEvent) -> None:
        if self.held and self.held.begins:
            self.admitted_at = event.timestamp
        self.held = None

    def _canceling(self, event: RunEvent) -> None:
        self.held = None
        self.canceling = Cancel(self.task_id, msgspec.convert(event.payload.get("reason"), str | None))

    def _artifact(self, event: RunEvent) -> None:
        artifact = event.payload["artifact"]
        self.artifacts.append(artifact if type(artifact) is Artifact else msgspec.convert(artifact, Artifact))
        if event.step:
            self.made_in.setdefault(event.step.rpartition("/")[0], {})[event.step] = self.artifacts[-1]

    def _artifact_withdrawn(self, event: RunEvent) -> None:
        key = event.payload["step"]
        if withdrawn := self.made_in.get(key.rpartition("/")[0], {}).pop(key, None):
            self.artifacts = [each for each in self.artifacts if each is not withdrawn]
            self.steps.pop(key, None)

    def _action_canceled(self, event: RunEvent) -> None:
        self._count_tokens(event)
        if "never_began" not in event.payload:
            self._give_up(event.step or "")

    def _give_up(self, key: str) -> None:
        if key in self._around_effects or ((start := self.started.get(key)) and _may_have_effect(start)):
            self.given_up.setdefault(re.sub(r"-\d+$", "", key), []).append(key)

    def _repeating(self, event: RunEvent) -> None:
        key, earlier = (event.step or "").removesuffix("/repeats"), msgspec.convert(event.payload["step"], str)
        if earlier == key or key in self.repeated_by:
            raise ValueError("a step repeats itself")
        self.repeats[key], self.repeated_by[earlier] = earlier, key

    def _failed(self, event: RunEvent) -> None:
        failure = event.payload["failure"]
        if (failure.code if type(failure) is Failure else failure["code"]) == "tool_timeout":
            self._give_up(event.step or "")
        self._finished(event)

    def _action_started(self, event: RunEvent) -> None:
        self.started[event.step or ""] = event.payload
        if event.payload.get("answers") and "child_id" in event.payload:
            self.holders[event.payload["child_id"]] = event.payload["name"]
        around = event.step or ""
        while "/" in around and _may_have_effect(event.payload):
            self._around_effects.add(around := around.rpartition("/")[0])
        if event.step != "handler":
            self.usage.steps += 1
        self.usage.tool_calls += event.payload["kind"] == "tool.call"

    def _finished(self, event: RunEvent) -> None:
        if "interrupted" in event.payload:  # its result came, but its caller got a cancel
            self._give_up(event.step or "")
        self.started.pop(event.step or "", None)
        self.crashed, self.stalls = (), 0

    def _model_started(self, event: RunEvent) -> None:
        self.usage.steps += 1
        self.usage.llm_calls += 1

    def _model_finished(self, event: RunEvent) -> None:
        self.crashed, self.stalls = (), 0
        self._count_tokens(event)

    def _model_failed(self, event: RunEvent) -> None:
        self._count_tokens(event)
        self._finished(event)

    def _count_tokens(self, event: RunEvent) -> None:
        used = tokens_of(event)
        self.usage.input_tokens += used.get("input_tokens", 0)
        self.usage.output_tokens += used.get("output_tokens", 0)
        self.usage.cached_tokens += used.get("cached_tokens", 0)

    def _opened(self, event: RunEvent) -> None:
        self.requests[event.step or ""] = msgspec.convert(event.payload["request"], InboxRequest)
        self._opened_at[event.step or ""] = self.seq or 1
        self.had_requests = True

    def _closed(self, event: RunEvent) -> None:
        self._opened_at.pop(event.step or "", None)
        request = self.requests.pop(event.step or "", None)
        is_decision = self.unsettled and event.type == "approval.decided"
        if is_decision and isinstance(request, ApprovalRequest) and event.payload["answer"]["verdict"] == "approve":
            self.unsettled -= {request.action.name}
        self.crashed, self.stalls = (), 0


def _may_have_effect(start: dict[str, Any]) -> bool:
    return not start["idempotent"] or "child_id" in start


def check(entry: JournalEntry, task_id: str) -> None:
    """Raise `ValueError` unless the events are this task's and can be folded, so that readers may rely on them."""
    trial = History(task_id, "")
    try:
        if entry.summary and entry.summary.updated_at.tzinfo is None:
            raise ValueError("the summary's time has no zone")
        for event in entry.events:
            trial.apply(event)
            if event.task_id != task_id or event.timestamp.tzinfo is None:
                raise ValueError("an event is another task's, or its time has no zone")
            if event.type in _PAYLOADS:
                msgspec.convert(event.payload, _PAYLOADS[event.type])
            if not isinstance(event.payload.get("after_callbacks", 0), int):
                raise ValueError("`after_callbacks` is not a number")
            if event.sequence == 1 and not (trial.submission.task.id == task_id and trial.submission.is_well_formed()):
                raise ValueError("the submission is another task's, or is malformed")
            if event.final and not (event.type == "task.status" and trial.outcome().state.ended):
                raise ValueError("a final event does not end its task")
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"an event's payload is malformed: {error!r}") from None


def tokens_of(event: RunEvent) -> dict[str, Any]:
    """What the model call that this event ends has used, with or without a reply."""
    if "reused" in event.payload:
        return {}
    used: dict[str, Any] = (
        event.payload["result"] if event.type == "llm.call.completed" else event.payload.get("usage", {})
    )
    return used


def edits_in(events: Sequence[RunEvent]) -> dict[str, Edit]:
    """The newest of each tool call, by its key."""
    edited = (each for each in events if each.type == "action.edited")
    return {(each.step or "").removesuffix("/edit"): msgspec.convert(each.payload, Edit) for each in edited}


def lineage(task: Task) -> tuple[str, ...]:
    """The ids from the root down to this task."""
    return (*task.context.ancestors, task.id) if task.context else (task.id,)


_PAYLOADS = {NOTES: Notes, "action.started": ActionStart, "action.edited": Edit}
"""Those that a worker relies on outside the task's code, where an error would not end the task."""
_STATES = {state.value: state for state in TaskState}
_FOLDS: dict[str, Callable[[History, RunEvent], None]] = {
    **dict.fromkeys(RESULTS, History._finished),
    **dict.fromkeys(REQUESTS.values(), History._opened),
    **dict.fromkeys([*ANSWERS.values(), "request.withdrawn"], History._closed),
    "task.status": History._status,
    "task.resumed": History._resumed,
    "task.continued": History._continued,
    "worker.returned": History._returned,
    "journal.long": History._grown_long,
    "task.blocked": History._blocked,
    "task.held": History._held,
    "task.admitted": History._admitted,
    "task.canceling": History._canceling,
    "task.artifact": History._artifact,
    "artifact.withdrawn": History._artifact_withdrawn,
    "action.repeating": History._repeating,
    "action.failed": History._failed,
    "action.canceled": History._action_canceled,
    "action.started": History._action_started,
    "llm.call.started": History._model_started,
    "llm.call.completed": History._model_finished,
    "llm.call.failed": History._model_failed,
}
