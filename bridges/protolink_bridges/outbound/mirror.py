"""One turn of a remote task, as its updates build it."""

from itertools import takewhile

from protolink_bridges.a2a import types as a2a
from protolink_bridges.a2a.parts import text_of
from protolink_bus import Run


class Mirror:
    """`task.history` is what the agent has said while it worked. Its text goes on live, as far as it only grows."""

    def __init__(self, id: str, run: Run, answered: a2a.Status | None) -> None:
        self.task, self.whole, self._run = a2a.Task(id, a2a.Status(a2a.State.UNSPECIFIED)), False, run
        self._question = answered and answered.message
        self._artifacts: dict[str, a2a.Artifact] = {}
        self._streaming: str | None = None
        self._streamed: list[str] = []
        self._in_step = True

    def apply(self, update: a2a.Update) -> None:
        if update.task:
            self._take_snapshot(update.task)
        elif change := update.status_update:
            self.task.status, self.task.context_id = change.status, change.context_id
            self.task.history += _while_working(change.status)
        elif update.message and update.message.role == "ROLE_AGENT":
            self.task.history.append(update.message)
        elif chunk := update.artifact_update:
            if (known := self._artifacts.get(chunk.artifact.artifact_id)) is None:
                self._artifacts[chunk.artifact.artifact_id] = chunk.artifact
                self.task.artifacts.append(chunk.artifact)
            elif chunk.append:
                known.parts += chunk.artifact.parts
            else:
                known.parts, known.name = chunk.artifact.parts, chunk.artifact.name
                known.metadata = chunk.artifact.metadata
            self._pass_on(chunk.artifact, chunk.append)

    def _take_snapshot(self, snapshot: a2a.Task) -> None:
        """It need not repeat what was streamed, and may show what we have missed."""
        task, self.whole = self.task, True
        task.status, task.context_id = snapshot.status, snapshot.context_id
        task.artifacts = snapshot.artifacts or task.artifacts
        self._artifacts = {each.artifact_id: each for each in task.artifacts}
        for artifact in snapshot.artifacts:
            self._pass_on(artifact, append=False)
        if snapshot.status.state.interrupted:  # it may not have seen our reply yet
            return
        turn = takewhile(lambda each: each.role == "ROLE_AGENT" and each != self._question, reversed(snapshot.history))
        said = list(turn)[::-1]
        if said and said[-1] == snapshot.status.message:
            said.pop()
        said += _while_working(snapshot.status)
        heard = {each.message_id for each in task.history}
        if len(said) >= len(task.history) and heard <= {each.message_id for each in said}:
            task.history = said
        else:
            task.history += [each for each in said if each.message_id not in heard]

    def _pass_on(self, artifact: a2a.Artifact, append: bool) -> None:
        if not (text := text_of(artifact.parts)) or self._streaming not in (None, artifact.artifact_id):
            return
        self._streaming = artifact.artifact_id
        if not append:
            self._in_step = text.startswith(before := "".join(self._streamed))
            text = text[len(before) :]
        if self._in_step:
            self._streamed.append(text)
            self._run.stream(text)


def _while_working(status: a2a.Status) -> list[a2a.Message]:
    said, state = status.message, status.state
    return [said] if said and said.role == "ROLE_AGENT" and not (state.ended or state.interrupted) else []
