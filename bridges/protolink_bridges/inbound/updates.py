"""A task's events as an A2A stream: a snapshot, then whatever the client does not have yet."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing

import msgspec

from protolink_bridges.a2a import types as a2a
from protolink_bridges.inbound import views
from protolink_bus import AgentClient, Artifact, RunEvent, Task
from protolink_bus.client.answer import AnswerTokens, Piece

_REQUEST_CHANGES = {*views.ANSWERED, "request.withdrawn"}


async def stored_events(
    client: AgentClient, task_id: str, speakers: AnswerTokens | None = None
) -> tuple[list[RunEvent], str | None]:
    """The events that a task's history is made of, and the cursor after all that are stored."""
    dialogue, cursor = [], None
    async with aclosing(client.events(task_id, follow=False)) as events:
        async for event in events:
            cursor = event.cursor or cursor
            if speakers:
                speakers.see(event)
            if event.type.startswith("question."):
                dialogue.append(event)
    return dialogue, cursor


async def follow(
    client: AgentClient,
    task_id: str,
    begin: Callable[[], Awaitable[Task]],
    *,
    new: bool = False,
    history_length: int | None = None,
    until_end: bool = True,
    tokens: bool = True,
) -> AsyncGenerator[a2a.Update, None]:
    """`begin` gives the snapshot. It runs once we listen, so that it may set the task going and no token is missed."""
    speakers = AnswerTokens(task_id)
    dialogue, cursor = ([], None) if new else await stored_events(client, task_id, speakers)
    async with client.watch(task_id, after=cursor) as events:
        task = await begin()
        snapshot = views.describe(task, history_length, dialogue)
        yield a2a.Update(snapshot)
        if task.state.ended or (task.requests and not until_end):
            return
        async with aclosing(_Reader(task, snapshot).changes(client, events, speakers if tokens else None)) as changes:
            async for update in changes:
                yield update
                if not until_end and update.status_update and update.status_update.status.state.interrupted:
                    return


class _Reader:
    """What one client has been told."""

    def __init__(self, task: Task, snapshot: a2a.Task) -> None:
        self._task, self._context = task, snapshot.context_id
        self._state = snapshot.status.state
        self._requests = [each.id for each in task.requests]
        self._artifacts = {each.artifact_id for each in snapshot.artifacts}
        self._chunks: list[str] = []

    async def changes(
        self, client: AgentClient, events: AsyncIterator[RunEvent], speakers: AnswerTokens | None
    ) -> AsyncGenerator[a2a.Update, None]:
        id = self._task.id
        async for event in events:
            if speakers and (piece := speakers.see(event)):
                yield self._chunk(piece)
            if event.task_id == id:
                if event.final:
                    break
                for update in self._own(event):
                    yield update
            # Requests come from any depth, and only the whole tree tells whether any is still open.
            asks = event.type == "task.status" and event.payload["state"] == "input-required"
            if asks or (self._requests and (event.final or event.type in _REQUEST_CHANGES)):
                task = await client.get_task(id)
                if not task.state.ended and [each.id for each in task.requests] != self._requests:
                    for update in self._catch_up(task):
                        yield update
        for update in self._catch_up(await client.get_task(id)):
            yield update

    def _chunk(self, piece: Piece) -> a2a.Update:
        """Drafts too, since A2A can replace them."""
        if not piece.offset:
            self._chunks = []
        self._chunks.append(piece.text)
        return self._update(self._result(piece.text), append=bool(piece.offset), last=False)

    def _own(self, event: RunEvent) -> Iterator[a2a.Update]:
        payload = event.payload
        if event.type == "task.artifact":
            made = msgspec.convert(payload["artifact"], Artifact)
            if views.for_callers(made) and not views.held_back(made) and made.id not in self._artifacts:
                yield self._whole(views.artifact(made, made.id))
        elif event.type == "artifact.withdrawn":  # A2A cannot take one back, but it can replace one
            self._artifacts.discard(payload["artifact_id"])
        elif event.type == "task.status" and payload["state"] == "working" and self._state is a2a.State.SUBMITTED:
            self._state = a2a.State.WORKING
            yield views.working(self._task, event.timestamp)
        elif event.type == "task.progress" and not self._requests:
            yield views.working(self._task, event.timestamp, views.note(self._task, event.event_id, payload["message"]))

    def _catch_up(self, task: Task) -> Iterator[a2a.Update]:
        for each in views.artifacts(task):
            if each.artifact_id == views.RESULT and self._chunks and each == self._result("".join(self._chunks)):
                yield self._update(self._result(""), append=True, last=True)
                self._artifacts.add(views.RESULT)
            elif each.artifact_id not in self._artifacts:
                yield self._whole(each)
        if task.state.ended and self._chunks and views.RESULT not in self._artifacts:
            yield self._whole(self._result(""))  # what was streamed did not become part of the task
        status = views.status(task)
        self._state, self._requests = status.state, [each.id for each in task.requests]
        yield a2a.Update(status_update=a2a.StatusUpdate(task.id, self._context, status))

    def _whole(self, artifact: a2a.Artifact) -> a2a.Update:
        self._artifacts.add(artifact.artifact_id)
        return self._update(artifact, append=False, last=True)

    def _update(self, artifact: a2a.Artifact, append: bool, last: bool) -> a2a.Update:
        return a2a.Update(artifact_update=a2a.ArtifactUpdate(self._task.id, self._context, artifact, append, last))

    @staticmethod
    def _result(text: str) -> a2a.Artifact:
        return a2a.Artifact(views.RESULT, [a2a.Part(text)])
