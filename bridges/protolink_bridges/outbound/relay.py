"""One task of the mesh, carried out by a remote agent.

Each turn is two steps. The send is not idempotent, and ends as soon as the remote task's id is known. Following that
task is idempotent, so after a crash it attaches again.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from protolink_bridges.a2a import protojson
from protolink_bridges.a2a import types as a2a
from protolink_bridges.a2a.parts import text_of, to_a2a
from protolink_bridges.outbound.answer import artifacts_of, incoming, joined
from protolink_bridges.outbound.mirror import Mirror
from protolink_bridges.outbound.peer import NoAnswerError, Peer, RateLimitError, RemoteError
from protolink_bus import Artifact, Part, Run, Task
from protolink_bus.errors import ModelError, OutcomeUnknownError, RejectedError
from protolink_bus.llm import RetryPolicy

SEND = "a2a.send"
PATIENCE = 3600
"""Seconds for which a remote agent may be out of reach before its task fails here."""
_CONTEXT = "a2a.context"
_LONGEST_PAUSE = 5.0

Updates = AsyncGenerator[a2a.Update, None]
Sends = WeakValueDictionary[str, asyncio.Task[a2a.Update]]


class Relay:
    def __init__(self, peer: Peer, run: Run, sending: Sends) -> None:
        self._peer, self._run, self._sending = peer, run, sending
        self._open: Updates | None = None
        """The rest of the stream that answered the send."""
        self._first: a2a.Update | None = None
        """What answered the send, until it is read."""
        self._answered: a2a.Status | None = None
        """The question that we have answered, which a snapshot may still show."""

    async def perform(self, task: Task) -> Task:
        run, in_conversation = self._run, self._run.context.in_conversation
        context_id = await run.state.conversation.get(_CONTEXT, "") if in_conversation else ""
        parts, task_id = task.messages[-1].parts, ""
        try:
            while True:
                message = a2a.Message(str(run.uuid()), "ROLE_USER", list(map(_outgoing, parts)), context_id, task_id)
                sent, refusal = await self._deliver(message)
                remote = sent.task and await run.step("a2a.follow", self._follow, sent.task.id, idempotent=True)
                if (latest := remote or sent.message) and latest.context_id != context_id:
                    context_id = latest.context_id
                    if in_conversation:
                        await run.state.conversation.set(_CONTEXT, context_id)
                if not remote:
                    return Task(artifacts=[Artifact(incoming(sent.message.parts if sent.message else []))])
                if not remote.status.state.interrupted:
                    return _outcome(remote)
                answer = await run.ask(refusal + (_wording(remote.status) or "The remote agent needs input."))
                parts, task_id, self._answered = [Part.of(answer)], remote.id, remote.status
        finally:
            if self._open and not self._open.ag_running:  # type: ignore[attr-defined]
                await self._open.aclose()

    async def _deliver(self, message: a2a.Message) -> tuple[a2a.Update, str]:
        """An answer that the remote agent refuses does not fail the task: we look at it again, and say why."""
        try:
            result = await self._send_when_welcome(message)
        except RemoteError as error:
            if not message.task_id:
                raise
            self._answered = self._open = None
            return _settled(message.task_id), f"{error}\n\n"
        return _settled(result), ""

    async def _send_when_welcome(self, message: a2a.Message) -> Any:
        """A rate limit is waited out as a model's is. The wait lies between steps, so a crash in it leaves no doubt."""
        attempt, waited = 1, 0.0
        while True:
            try:
                return await self._run.step(SEND, self._send, message)
            except RateLimitError as error:
                limit = ModelError("", retryable=True, retry_after=error.retry_after)
                if (delay := RetryPolicy().delay(limit, attempt, waited)) is None:
                    raise
            await self._run.sleep(delay)
            attempt, waited = attempt + 1, waited + delay

    async def _send(self, message: a2a.Message) -> Any:
        # A cancel may come before the remote id does. Whoever passes it on finds the send here, and waits for the id.
        id = self._run.task_id
        self._sending[id] = sending = asyncio.create_task(self._first_update(message))
        try:
            first = await asyncio.shield(sending)
        except NoAnswerError as error:
            raise (OutcomeUnknownError(str(error)) if error.sent else error) from None
        except asyncio.CancelledError:
            asyncio.get_running_loop().call_later(30, sending.cancel)  # which also keeps it in `_sending` so long
            raise
        return task_id_of(first) or {"message": first.message}

    async def _first_update(self, message: a2a.Message) -> a2a.Update:
        if self._peer.streams:
            self._open = self._peer.stream("SendStreamingMessage", message=message)
            first = await anext(self._open, a2a.Update())
        else:
            first = await self._peer.call("SendMessage", message=message, configuration={"returnImmediately": True})
        if not (first.message or task_id_of(first)):
            raise NoAnswerError("The remote agent answered with neither a task nor a message.")
        self._first = first
        return first

    async def _follow(self, id: str) -> a2a.Task:
        """The remote task, once it has ended or asks something."""
        mirror, pause = Mirror(id, self._run, self._answered), 0.05
        give_up: float | None = None
        while True:
            asked = 0.0
            try:
                async with aclosing(self._updates(id)) as updates:
                    async for update in updates:
                        give_up = None
                        mirror.apply(update)
                        status = mirror.task.status
                        asks = status.state.interrupted and (update.status_update or status != self._answered)
                        if status.state.ended or asks:
                            return await self._complete(mirror)
                        if status.state is a2a.State.WORKING:  # so the same question is a new one
                            self._answered = None
            except NoAnswerError as error:
                give_up, asked = give_up or time.monotonic() + PATIENCE, error.retry_after or 0
                if time.monotonic() + asked > give_up:
                    raise
            await asyncio.sleep(max(pause, asked))  # a stream that ends any earlier was cut
            pause = min(pause * 1.5, _LONGEST_PAUSE)

    async def _updates(self, id: str) -> Updates:
        first, stream, self._first, self._open = self._first, self._open, None, None
        if first and stream:
            async with aclosing(stream):
                yield first
                async for update in stream:
                    yield update
            return
        if first:
            yield first
        yield await self._peer.call("GetTask", id=id)
        if self._peer.streams:
            try:
                async with aclosing(self._peer.stream("SubscribeToTask", id=id)) as stream:
                    async for update in stream:
                        yield update
            except RemoteError as error:  # such as that it has just ended; the next round tells
                if isinstance(error, NoAnswerError) and error.retry_after:
                    await asyncio.sleep(min(error.retry_after, PATIENCE))

    async def _complete(self, mirror: Mirror) -> a2a.Task:
        """A stream that began without a snapshot may lack the artifacts of earlier turns."""
        if not mirror.whole:
            mirror.apply(await self._peer.call("GetTask", id=mirror.task.id))
        task = mirror.task
        for artifact in task.artifacts:
            artifact.parts = joined(artifact.parts)
        if task.status.state is not a2a.State.COMPLETED or any(text_of(each.parts) for each in task.artifacts):
            task.history = []  # what was said on the way was only progress
        return task


def task_id_of(update: a2a.Update) -> str | None:
    event = update.status_update or update.artifact_update
    return update.task.id if update.task else event.task_id if event else None


def _settled(result: Any) -> a2a.Update:
    """The result of a send: the remote task's id, which a person may also give to settle it, or a direct answer."""
    if isinstance(result, str):
        return a2a.Update(a2a.Task(result, a2a.Status(a2a.State.UNSPECIFIED)))
    if not (isinstance(result, dict) and "message" in result):
        raise RemoteError("To settle a send with a result, give the id of the remote task as text.")
    return msgspec.convert(result, a2a.Update)


def _outcome(remote: a2a.Task) -> Task:
    if (state := remote.status.state) is not a2a.State.COMPLETED:
        kind = RejectedError if state is a2a.State.REJECTED else RemoteError
        raise kind(f"The remote task is {state.name.lower()}. {_wording(remote.status)[:2000]}".strip())
    return Task(artifacts=artifacts_of(remote))


def _outgoing(part: Part) -> a2a.Part:
    """A part's metadata is the mesh's own, such as who the user is, and stays here."""
    return msgspec.structs.replace(to_a2a(part), metadata={})


def _wording(status: a2a.Status) -> str:
    parts = status.message.parts if status.message else []
    shown = (part.text if part.data is msgspec.UNSET else protojson.encode(part.data).decode() for part in parts)
    return "\n\n".join(filter(None, shown))
