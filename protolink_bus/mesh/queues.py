"""Each agent's queues: a lane of new tasks for each priority, and one of the signals that wake the tasks that wait.

Release 0.1.0 has only the plain lane, for both. Signals go there too for as long as it serves the agent.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress

import msgspec

from protolink_bus.bus import Backlog, Bus, Consumer, Delivery, Stored
from protolink_bus.data.requests import Answer
from protolink_bus.data.values import encode, encode_checked, too_deep
from protolink_bus.data.wire import Cancel, Submission, Wake
from protolink_bus.errors import ConflictError, UsageError
from protolink_bus.mesh.objects import Objects
from protolink_bus.mesh.registry import Registry
from protolink_bus.mesh.room import Room
from protolink_bus.mesh.subjects import (
    HIGH,
    LANES,
    LOW,
    NONE,
    NORMAL,
    PLAIN,
    SIGNALS,
    Session,
    Subjects,
    agent_and_lane,
    place,
    task_at,
    token,
    topic,
)

Body = Submission | Wake | Cancel | Answer

ANSWER_KINDS = {"approve": "decisions", "edit": "decisions", "deny": "decisions", "reply": "input"}
"""Each has a subject of its own, so that permissions can tell who may answer what. The rest are `settlements`."""

_submission = msgspec.json.Decoder(Submission).decode
_answer = msgspec.json.Decoder(Answer).decode
_DECODERS: dict[str, Callable[[bytes], Body]] = {
    "submit": _submission,
    "wake": msgspec.json.Decoder(Wake).decode,
    "cancel": msgspec.json.Decoder(Cancel).decode,
    "decisions": _answer,
    "input": _answer,
    "settlements": _answer,
}


class Queued(msgspec.Struct):
    """A valid message from a queue."""

    agent: str
    task_id: str
    body: Body
    data: bytes
    seq: int
    time: float
    lane: str = PLAIN


def conversation_of(submission: Submission) -> Session | None:
    """The one of which the task is a turn. A delegated task is none."""
    context = submission.task.context
    if context is None or context.session_id is None or submission.parent:
        return None
    return Session(context.session_id, context.tenant)


def session_of(submission: Submission) -> Session | None:
    """The conversation in which the task must wait its turn. A delayed one has not joined it yet."""
    return None if submission.due else conversation_of(submission)


def lane_of(submission: Submission) -> str:
    context = submission.task.context
    if submission.due:
        return SIGNALS
    if context is None:
        return PLAIN
    if context.priority == "normal":
        return PLAIN if context.tenant is None else NORMAL
    return HIGH if context.priority == "high" else LOW


class Queues:
    def __init__(self, bus: Bus, subjects: Subjects, objects: Objects, registry: Registry, room: Room) -> None:
        self._bus, self._subjects, self._objects, self._registry, self._room = bus, subjects, objects, registry, room
        self._stream = subjects.tasks_stream

    async def submit(self, agent: str, submission: Submission, is_accepted: bool = False) -> None:
        """Queue a task, unless it is queued already. Should it get in twice, its journal's fence runs it once."""
        data = encode_checked(submission, "The task")
        try:  # a worker would have to drop what it cannot read
            if not _submission(data).is_well_formed():
                raise UsageError("The task is malformed: its id, its state and its context do not agree.")
        except (msgspec.DecodeError, RecursionError) as error:
            raise UsageError(f"The task is malformed: {error}.") from None
        if not (is_accepted or submission.parent or self._room.take(len(data))):  # a child is part of accepted work
            await self._room.require(len(data))
        task_id = submission.task.id
        subject = self._subjects.queue(agent, "submit", conversation_of(submission), task_id, lane_of(submission))
        try:  # noqa: SIM105 (the hot path)
            await self._objects.append(self._stream, subject, data, 0, task_id)
        except ConflictError:
            pass

    async def _signal(self, agent: str, kind: str, about: str | None, task_id: str) -> str:
        lane = SIGNALS if await self._registry.reads_signals(agent) else ""
        return self._subjects.queue(agent, kind, about, task_id, lane)

    async def wake(self, agent: str, task_id: str, wake: Wake) -> None:
        subject = await self._signal(agent, "wake", f"{wake.step} {wake.due}", task_id)
        with suppress(ConflictError):  # one timer is enough, however often its task parks
            await self._bus.append(self._stream, subject, encode(wake), 0 if wake.due else None)

    async def cancel(self, agent: str, cancel: Cancel) -> None:
        await self._bus.append(self._stream, await self._signal(agent, "cancel", None, cancel.cancel), encode(cancel))

    async def answer(self, agent: str, task_id: str, answer: Answer, seen: list[Stored] | None = None) -> None:
        """Store an answer. Given what was `seen` for its request, raise `ConflictError` if more has come since."""
        subject = await self._signal(agent, ANSWER_KINDS.get(answer.verdict, "settlements"), answer.request_id, task_id)
        fence = None if seen is None else max((each.seq for each in seen if each.subject == subject), default=0)
        await self._objects.append(self._stream, subject, encode_checked(answer, "The answer"), fence, task_id)

    async def answers(self, agent: str, task_id: str, request_id: str) -> list[Stored]:
        """What is stored for a request and not yet taken by a worker, junk included."""
        return await self._in_both(agent, topic(request_id), task_id)

    async def signals(self, agent: str, task_id: str) -> list[Queued]:
        """The answers and wake-ups that are stored for a task, whether or not they have been delivered."""
        stored = await self._in_both(agent, "*", task_id)
        found = [await self.read(each) for each in stored if each.subject.split(".")[-4] != "submit"]
        return [each for each in found if each and not (isinstance(each.body, Wake) and each.body.due)]

    async def _in_both(self, agent: str, about: str, task_id: str) -> list[Stored]:
        subject = f"{self._subjects.prefix}.tasks.*.*.{about}.{place(task_id)}"
        own = (token(agent), token(agent) + SIGNALS)
        return [each async for each in self._bus.scan(self._stream, subject) if each.subject.split(".")[-5] in own]

    async def read(self, message: Stored) -> Queued | None:
        """Decode a message. None for junk, and for a body that does not belong on its subject."""
        try:
            return self.decode(message, await self._objects.resolve(message.data))
        except (ValueError, RecursionError, msgspec.DecodeError):
            return None

    def decode(self, message: Stored, data: bytes) -> Queued | None:
        """`read`, given the whole body."""
        try:
            queue, kind, about, root, child = message.subject[len(self._subjects.prefix) + 7 :].split(".")
            body = _DECODERS[kind](data)
        except (ValueError, KeyError, RecursionError, msgspec.DecodeError):
            return None
        task_id = task_at(root, child)
        agent, lane = agent_and_lane(queue)
        if lane not in (LANES if isinstance(body, Submission) and not body.due else (PLAIN, SIGNALS)):
            return None
        if isinstance(body, Submission):
            session = conversation_of(body)
            valid = body.task.id == task_id and about == (session.topic if session else NONE) and body.is_well_formed()
        elif isinstance(body, Answer):
            valid = kind == ANSWER_KINDS.get(body.verdict, "settlements") and about == topic(body.request_id)
        elif isinstance(body, Cancel):
            valid = body.cancel == task_id and about == NONE
        else:
            valid = body.due is None or body.due.tzinfo is not None
        if not valid or message.relayed or too_deep(data) or place(task_id) != f"{root}.{child}":
            return None
        return Queued(agent, task_id, body, data, message.seq, message.time, lane)

    async def delayed(self, agent: str, session: Session) -> AsyncIterator[Queued]:
        """The turns that have yet to join a conversation."""
        subject = f"{self._subjects.prefix}.tasks.{token(agent)}{SIGNALS}.submit.{session.topic}.*.*"
        async for message in self._bus.scan(self._stream, subject):
            if queued := await self.read(message):
                yield queued

    async def get(self, seq: int) -> Queued | None:
        message = await self._bus.get(self._stream, seq)
        return await self.read(message) if message else None

    async def is_stored(self, message: Queued) -> bool:
        return await self._bus.get(self._stream, message.seq) is not None

    async def find(self, task_id: str) -> Queued | None:
        """The submission of a task that may have no journal yet."""
        message = await self._bus.last(self._stream, f"{self._subjects.prefix}.tasks.*.submit.*.{place(task_id)}")
        return await self.read(message) if message else None

    async def consume(self, agent: str, lease: float, deliver: Callable[[Delivery], None], lane: str) -> Consumer:
        subject = self._subjects.lane(agent, lane)
        return await self._bus.consume(self._stream, _consumer(agent, lane), subject, lease, deliver)

    async def backlog(self, agent: str, lane: str = PLAIN) -> Backlog:
        return await self._bus.backlog(self._stream, _consumer(agent, lane)) or Backlog(0, 0)

    async def lanes_in_use(self, agent: str, lanes: Sequence[str]) -> list[str]:
        """Those that hold a message."""
        found = await asyncio.gather(
            *(self._bus.last(self._stream, self._subjects.lane(agent, each)) for each in lanes)
        )
        return [lane for lane, message in zip(lanes, found, strict=True) if message]

    async def count(self, agent: str, lane: str) -> int:
        return await self._bus.count(self._stream, self._submissions(agent, lane))

    async def taken(self, agent: str, lane: str, delivered: int) -> AsyncIterator[str]:
        """The ids of the tasks that were delivered, and are still in the queue."""
        after, subject = 0, self._submissions(agent, lane)
        while (found := await self._bus.read(self._stream, subject, after, 1)) and (after := found[0].seq) <= delivered:
            yield task_at(*found[0].subject.split(".")[-2:])

    def _submissions(self, agent: str, lane: str) -> str:
        return f"{self._subjects.prefix}.tasks.{token(agent)}{lane}.submit.>"

    async def remove(self, agent: str) -> None:
        for lane in *LANES, SIGNALS:
            await self._bus.remove_consumer(self._stream, _consumer(agent, lane))


def _consumer(agent: str, lane: str) -> str:
    """The server makes a folder of this name, perhaps on a disk that ignores case."""
    return f"{token(agent)[:40]}-{topic(agent)}{lane.replace('~', '-')}"
