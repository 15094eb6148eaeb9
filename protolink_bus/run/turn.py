"""A task's turn in its conversation, for code that talks to a model by itself."""

import msgspec

from protolink_bus.data.ids import now, short_hash
from protolink_bus.data.values import encode
from protolink_bus.engine.branches import OpenStep
from protolink_bus.llm import ChatMessage
from protolink_bus.memory.conversations import Bookmark, Conversations, Turn
from protolink_bus.memory.home import Home
from protolink_bus.memory.places import Place, place_of
from protolink_bus.run.task import RunningTask
from protolink_bus.storage.base import MAX_VALUE_BYTES


class OpenTurn:
    """A task's turn in a conversation. `past` is the history, and `messages` is added to it however the task ends."""

    def __init__(self, home: Home | None = None, place: Place | None = None, bookmark: Bookmark | None = None) -> None:
        self.past: list[ChatMessage] = []
        self.messages: list[ChatMessage] = []
        self._home, self._place, self._bookmark = home, place, bookmark or Bookmark()
        self._seen_by: dict[str, int] = {}

    async def _since(self, turn: int, unseen_by: str | None = None) -> list[ChatMessage]:
        """Turns never change, so the journal needs only the bookmark."""
        if self._home is None or (place := self._place) is None:
            return []
        past = await self._home.with_retry(
            lambda: Conversations(place.storage).read(place.session, self._bookmark, turn)
        )
        return past.since(turn, unseen_by)


async def open_turn(task: RunningTask, reads_past: bool = True) -> OpenTurn:
    home = task.served.home
    if (place := place_of(home, task.context)) is None:
        return OpenTurn()

    async def look(step: OpenStep) -> object:
        return msgspec.to_builtins(await home.with_retry(lambda: Conversations(place.storage).bookmark(place.session)))

    step = task.steps.ask("conversation", "conversation")
    seen = msgspec.convert(await task.steps.run(step, look, "step.completed"), Bookmark)
    turn = OpenTurn(home, place, seen)
    if reads_past:
        turn.past = await turn._since(0)

    async def add() -> None:
        if turn.messages:
            id, task_id = unique(task, step.key), task.history.task_id
            made = Turn(id=id, task_id=task_id, timestamp=now(), messages=turn.messages, seen_by=turn._seen_by)
            await add_turn(task, place, _within_limit(made), seen)

    task.before_end.append(add)
    return turn


def unique(task: RunningTask, key: str) -> str:
    """An id that no other task has, even one that is given this task's id later."""
    return short_hash(f"{task.idempotency_key('')} {key}".encode())


async def add_turn(task: RunningTask, place: Place, turn: Turn, seen: Bookmark) -> None:
    # What the conversation keeps must be in the journal first, and a worker that was replaced must add nothing.
    await task.journal.stored()
    async with task.served.home.lock("turns", task.context.memory, place.session):
        await Conversations(place.storage).add(place.session, turn, seen)


def _within_limit(turn: Turn) -> Turn:
    """A turn that the store would refuse keeps only its words."""
    if len(encode(turn)) > MAX_VALUE_BYTES:
        room = MAX_VALUE_BYTES // 8 // len(turn.messages)
        said = (each for each in turn.messages if each.role != "tool" and each.content)
        turn.messages = [ChatMessage(each.role, each.content[:room]) for each in said]
    return turn
