"""A task of the mesh as its A2A caller sees it. Whatever leaves the bridge is picked here, field by field."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

import msgspec

from protolink_bridges.a2a import types as a2a
from protolink_bridges.a2a.parts import to_a2a
from protolink_bridges.a2a.protojson import encode
from protolink_bus import ApprovalRequest, Artifact, Message, Part, Question, RunEvent, Task, TaskState, UnknownOutcome
from protolink_bus.data.failure import Failure

CALLER, CONTEXT, DOOR = "a2a_caller", "a2a_context", "door"
"""Keys of `RunContext.metadata`, which only the bridge sets."""
RESULT = "result"
"""The id of the artifact that tokens stream into, and that the task's result ends up in."""

ANSWERED = ("approval.decided", "question.answered", "outcome.settled")
"""The events that close a request with an answer."""

STATES = {state: a2a.State[state.name] for state in TaskState}
_FOR_CALLERS = {"rejected", "denied", "canceled", "budget_exceeded", "invalid_arguments", "tool_error", "timeout"}
"""Failures whose text was written to be read. That of any other may quote a prompt, a query or an address."""


def context_id(task: Task) -> str:
    return str(task.context.metadata[CONTEXT]) if task.context else ""


def describe(task: Task, history_length: int | None = None, events: Iterable[RunEvent] = ()) -> a2a.Task:
    """With its stored `events`, the history has the questions that were asked and their answers."""
    history = []
    if history_length != 0:
        first, *later = task.messages
        history = [message(task, first), *_dialogue(task, events)]
        history += [message(task, each) for each in later if _is_own(each)]
    return a2a.Task(task.id, status(task), context_id(task), artifacts(task), history[-(history_length or 0) :])


def _is_own(said: Message) -> bool:
    """Whether the agent itself said it, and not a member of its flow."""
    return said.role == "agent" and bool(said.parts) and "said_by" not in said.metadata


def message(task: Task, said: Message) -> a2a.Message:
    role: Any = "ROLE_USER" if said.role == "user" else "ROLE_AGENT"
    return a2a.Message(said.id, role, list(map(to_a2a, said.parts)), context_id(task), task.id, [], said.metadata)


def note(task: Task, id: str, *content: Any) -> a2a.Message:
    return message(task, Message("agent", list(map(Part.of, content)), id))


def _dialogue(task: Task, events: Iterable[RunEvent]) -> Iterable[a2a.Message]:
    for event in events:
        if event.type == "question.asked":
            yield note(task, event.payload["request"]["id"], event.payload["request"]["prompt"])
        elif event.type == "question.answered" and (answer := event.payload["answer"])["verdict"] == "reply":
            yield message(task, Message("user", [Part.of(answer.get("value"))], event.event_id))


def artifacts(task: Task) -> list[a2a.Artifact]:
    shown = [each for each in task.artifacts if for_callers(each) and (task.state.ended or not held_back(each))]
    last = next((each for each in reversed(shown) if held_back(each)), None)
    return [artifact(each, RESULT if each is last else each.id) for each in shown]


def for_callers(made: Artifact) -> bool:
    """A flow keeps each step's answer, which may be just what a later step has taken out or refused."""
    return bool(made.parts) and (held_back(made) or "output_of" not in made.metadata)


def held_back(made: Artifact) -> bool:
    """Whether it could turn out to be the result, so that its id is not known before the task ends."""
    return made.kind in ("result", "partial")


def artifact(made: Artifact, id: str) -> a2a.Artifact:
    return a2a.Artifact(id, list(map(to_a2a, made.parts)), made.name, made.metadata)


def status(task: Task) -> a2a.Status:
    said, at = None, task.updated_at or task.created_at
    if task.requests:
        text = "\n".join(map(wording, task.requests))
        said = note(task, f"{task.requests[-1].id}+{len(task.requests)}", text, {"requests": _requests(task)})
    elif task.failure:
        said = note(task, f"{task.id}:end", failure_text(task.failure))
    elif task.state.ended and _is_own(last := task.messages[-1]):
        said = message(task, last)
    elif task.status_message:
        said = note(task, f"{task.id}:waiting", "The task is stored, and waits until it can be run.")
    return a2a.Status(STATES[task.state], said, at)


def failure_text(failure: Failure) -> str:
    code = (failure.code == "task_failed" and failure.attributes.get("cause")) or failure.code  # a delegate's
    return failure.message if code in _FOR_CALLERS else f"The agent failed ({code})."


def working(task: Task, at: datetime, said: a2a.Message | None = None) -> a2a.Update:
    return a2a.Update(
        status_update=a2a.StatusUpdate(task.id, context_id(task), a2a.Status(a2a.State.WORKING, said, at))
    )


def wording(request: ApprovalRequest | Question | UnknownOutcome, limit: int | None = 1000) -> str:
    if isinstance(request, Question):
        return request.prompt
    action = f"{request.action.name} {encode(request.action.payload).decode()[:limit]}"
    if isinstance(request, ApprovalRequest):
        return f"{request.agent} needs approval for: {action}"
    return f"{request.agent} was interrupted, and does not know whether this took effect: {action}"


def _requests(task: Task) -> list[dict[str, Any]]:
    shown = []
    for request in task.requests:
        fields: dict[str, Any] = {"id": request.id, "kind": request.kind, "agent": request.agent}
        if isinstance(request, Question):
            fields["prompt"] = request.prompt
        else:
            action = request.action
            fields["action"] = {"kind": action.kind, "name": action.name, "args": action.payload}
            fields["previews"] = [artifact(each, each.id) for each in action.artifacts]
        shown.append(msgspec.to_builtins(fields | ({"expiresAt": request.expires_at} if request.expires_at else {})))
    return shown
