"""Which of a tree's live tokens are its task's answer. Every reader that streams an answer asks here."""

from typing import NamedTuple

from protolink_bus.data.events import RunEvent


class Piece(NamedTuple):
    text: str
    offset: int
    """In its reply. At 0 another reply begins, or the same one again."""
    is_draft: bool
    """Whether code comes between this reply and the task's answer: a handler, a tool, or the check of a type."""


class AnswerTokens:
    """Show it a tree's events in order, from the first."""

    def __init__(self, task_id: str) -> None:
        self.task_id = task_id
        # Its keys are the speakers: the task and, to any depth, a flow's last member or a child that `answers`.
        self._at_last_step = {task_id: False}
        self._model_calls: dict[str, str | None] = {}
        """The speakers whose model has the last word, each with the step of its newest call."""
        self._attempt: object = None
        self._length = 0

    def is_speaker(self, task_id: str) -> bool:
        return task_id in self._at_last_step

    def is_answering(self, event: RunEvent) -> bool:
        """Whether the event is of a model call whose reply, unless it calls tools, is a speaker's answer."""
        return event.step is not None and self._model_calls.get(event.task_id) == event.step

    def see(self, event: RunEvent) -> Piece | None:
        """The text that the event brings, if it is a speaker's and goes on from the last."""
        task_id, payload = event.task_id, event.payload
        if not self.is_speaker(task_id):
            return None
        if event.type == "llm.stream":
            return self._piece(event)
        if event.type == "workflow.node.started":
            self._at_last_step[task_id] = payload.get("last", False)
        elif event.type == "action.started" and (child := payload.get("child_id")):
            if payload.get("answers") or (self._at_last_step[task_id] and not _is_inside_step(event)):
                self._at_last_step.setdefault(child, False)
        elif event.type == "context.prepared" and not (_is_inside_step(event) or payload["result"].get("draft")):
            self._model_calls[task_id] = None
        elif event.type == "llm.call.started" and task_id in self._model_calls and not _is_inside_step(event):
            self._model_calls[task_id] = event.step
        return None

    def _piece(self, event: RunEvent) -> Piece | None:
        text, offset = event.payload["text"], event.payload["offset"]
        attempt = (event.task_id, event.step, event.payload["attempt"])
        if offset and (attempt, offset) != (self._attempt, self._length):  # past a gap, only the stored reply helps
            return None
        self._attempt, self._length = attempt, offset + len(text)
        return Piece(text, offset, not self.is_answering(event))


def _is_inside_step(event: RunEvent) -> bool:
    return "/" in (event.step or "")
