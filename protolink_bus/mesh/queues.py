"""Each agent's queue. It holds new tasks, and the signals that wake the tasks that wait."""

from collections.abc import Callable
from contextlib import suppress

import msgspec

from protolink_bus.bus import Backlog, Bus, Consumer, Delivery, Stored
from protolink_bus.data.requests import Answer
from protolink_bus.data.values import encode, encode_checked, too_deep
from protolink_bus.data.wire import Cancel, Submission, Wake
from protolink_bus.errors import ConflictError, UsageError
from protolink_bus.mesh.objects import Objects
from protolink_bus.mesh.subjects import NONE, Subjects, place, task_at, token, topic, untoken

Body = Submission | Wake | Cancel | Answer

ANSWER_KINDS = {"approve": "decisions", "deny": "decisions", "reply": "input"}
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


def session_of(submission: Submission) -> str | None:
    """The conversation in which the task must wait its turn. A delegated task never does."""
    context = submission.task.context
    return context.session_id if context and submission.parent is None else None


class Queues:
    def __init__(self, bus: Bus, subjects: Subjects, objects: Objects) -> None:
        self._bus, self._subjects, self._objects = bus, subjects, objects
        self._stream = subjects.tasks_stream

    async def submit(self, agent: str, submission: Submission) -> None:
        """Queue a task, unless it is queued already. Should it get in twice, its journal's fence runs it once."""
        data = encode_checked(submission, "The task")
        try:  # a worker would have to drop what it cannot read
            _submission(data)
        except (msgspec.DecodeError, RecursionError) as error:
            raise UsageError(f"The task is malformed: {error}.") from None
        task_id = submission.task.id
        subject = self._subjects.queue(agent, "submit", session_of(submission), task_id)
        try:  # noqa: SIM105 (the hot path)
            await self._objects.append(self._stream, subject, data, 0, task_id)
        except ConflictError:
            pass

    async def wake(self, agent: str, task_id: str, wake: Wake) -> None:
        subject = self._subjects.queue(agent, "wake", f"{wake.step} {wake.due}", task_id)
        with suppress(ConflictError):  # one timer is enough, however often its task parks
            await self._bus.append(self._stream, subject, encode(wake), 0 if wake.due else None)

    async def cancel(self, agent: str, cancel: Cancel) -> None:
        await self._bus.append(self._stream, self._subjects.queue(agent, "cancel", None, cancel.cancel), encode(cancel))

    async def answer(self, agent: str, task_id: str, answer: Answer, seen: list[Stored] | None = None) -> None:
        """Store an answer. Given what was `seen` for its request, raise `ConflictError` if more has come since."""
        subject = self._subjects.queue(
            agent, ANSWER_KINDS.get(answer.verdict, "settlements"), answer.request_id, task_id
        )
        fence = None if seen is None else max((each.seq for each in seen if each.subject == subject), default=0)
        await self._objects.append(self._stream, subject, encode_checked(answer, "The answer"), fence, task_id)

    async def answers(self, agent: str, task_id: str, request_id: str) -> list[Stored]:
        """What is stored for a request and not yet taken by a worker, junk included."""
        subject = self._subjects.queue(agent, "*", request_id, task_id)
        return [each async for each in self._bus.scan(self._stream, subject)]

    async def signals(self, agent: str, task_id: str) -> list[Queued]:
        """The answers and wake-ups that are stored for a task, whether or not they have been delivered."""
        subject = f"{self._subjects.prefix}.tasks.{token(agent)}.*.*.{place(task_id)}"
        stored = [
            each async for each in self._bus.scan(self._stream, subject) if each.subject.split(".")[-4] != "submit"
        ]
        found = [await self.read(each) for each in stored]
        return [each for each in found if each and not (isinstance(each.body, Wake) and each.body.due)]

    async def read(self, message: Stored) -> Queued | None:
        """Decode a message. None for junk, and for a body that does not belong on its subject."""
        try:
            return self.decode(message, await self._objects.resolve(message.data))
        except (ValueError, RecursionError, msgspec.DecodeError):
            return None

    def decode(self, message: Stored, data: bytes) -> Queued | None:
        """`read`, given the whole body."""
        try:
            agent, kind, about, root, child = message.subject[len(self._subjects.prefix) + 7 :].split(".")
            body = _DECODERS[kind](data)
        except (ValueError, KeyError, RecursionError, msgspec.DecodeError):
            return None
        task_id = task_at(root, child)
        if isinstance(body, Submission):
            task = body.task
            valid = task.id == task_id and about == topic(session_of(body)) and body.is_well_formed()
        elif isinstance(body, Answer):
            valid = kind == ANSWER_KINDS.get(body.verdict, "settlements") and about == topic(body.request_id)
        elif isinstance(body, Cancel):
            valid = body.cancel == task_id and about == NONE
        else:
            valid = body.due is None or body.due.tzinfo is not None
        if not valid or message.relayed or too_deep(data) or place(task_id) != f"{root}.{child}":
            return None
        return Queued(untoken(agent), task_id, body, data, message.seq, message.time)

    async def get(self, seq: int) -> Queued | None:
        message = await self._bus.get(self._stream, seq)
        return await self.read(message) if message else None

    async def find(self, task_id: str) -> Queued | None:
        """The submission of a task that may have no journal yet."""
        message = await self._bus.last(self._stream, f"{self._subjects.prefix}.tasks.*.submit.*.{place(task_id)}")
        return await self.read(message) if message else None

    async def consume(self, agent: str, lease: float, deliver: Callable[[Delivery], None]) -> Consumer:
        subject = f"{self._subjects.prefix}.tasks.{token(agent)}.>"
        return await self._bus.consume(self._stream, _consumer(agent), subject, lease, deliver)

    async def backlog(self, agent: str) -> Backlog:
        return await self._bus.backlog(self._stream, _consumer(agent)) or Backlog(0, 0)

    async def remove(self, agent: str) -> None:
        await self._bus.remove_consumer(self._stream, _consumer(agent))


def _consumer(agent: str) -> str:
    """The server makes a folder of this name, perhaps on a disk that ignores case."""
    return f"{token(agent)[:40]}-{topic(agent)}"
