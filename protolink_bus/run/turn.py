"""A task's turn in its conversation, for code that talks to a model by itself."""

import msgspec

from protolink_bus.data.ids import now, short_hash
from protolink_bus.data.values import encode
from protolink_bus.engine.branches import OpenStep
from protolink_bus.llm import ChatMessage
from protolink_bus.memory.conversations import Bookmark, Conversations, Turn, recap
from protolink_bus.memory.places import Place, place_of
from protolink_bus.run.task import RunningTask
from protolink_bus.storage.base import MAX_VALUE_BYTES


class OpenTurn:
    """`past` is the conversation so far. What `messages` holds at the task's end, whatever end, is added to it."""

    def __init__(self, past: list[ChatMessage]) -> None:
        self.past = past
        self.messages: list[ChatMessage] = []


async def open_turn(task: RunningTask) -> OpenTurn:
    home = task.served.home
    if (place := place_of(home, task.context)) is None:
        return OpenTurn([])
    conversations = Conversations(place.storage)

    async def look(step: OpenStep) -> object:
        return msgspec.to_builtins(await home.with_retry(lambda: conversations.bookmark(place.session)))

    step = task.steps.ask("conversation", "conversation")
    seen = msgspec.convert(await task.steps.run(step, look, "step.completed"), Bookmark)
    # Turns never change, so the journal needs only the bookmark.
    summary, turns = await home.with_retry(lambda: conversations.read(place.session, seen))
    turn = OpenTurn([*recap(summary), *(message for each in turns.values() for message in each)])

    async def add() -> None:
        if turn.messages:
            made = Turn(
                id=unique(task, step.key), task_id=task.history.task_id, timestamp=now(), messages=turn.messages
            )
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
