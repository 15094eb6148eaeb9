"""An agent's conversations in its storage: for each a small head, and numbered turns that are written once."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from msgspec import Struct, field, structs

from protolink_bus.concurrency import AT_ONCE, for_each
from protolink_bus.data.ids import new_id, now
from protolink_bus.data.values import encode
from protolink_bus.errors import ConflictError, NotFoundError
from protolink_bus.llm import ChatMessage
from protolink_bus.llm.chat import Extra
from protolink_bus.memory.home import Stamped, load
from protolink_bus.mesh.subjects import topic
from protolink_bus.storage import Storage

REMEMBERS = "remembers"
"""The capability on the card of an agent that keeps each turn that it is given."""


class Turn(Struct, omit_defaults=True, repr_omit_defaults=True, kw_only=True):
    """A prompt, and all that the model said and was told until it answered."""

    id: str = ""
    task_id: str
    agent: str | None = None
    """In an export, the delegate whose turn it is."""
    timestamp: datetime | None = None
    messages: list[ChatMessage]
    prompt_index: int = 0
    """Which message is the prompt. Those before it are context that came with it."""
    summary: str | None = None
    """If the conversation was compacted here, this stands for the turns before `start` and the `skipped` messages."""
    start: int = 0
    skipped: int = 0
    dropped: dict[Extra, int] = {}
    """What the model's server refused here. It is not sent again with earlier turns, or this many first messages."""
    holder: str | None = None
    """The agent that it was handed to, which has the conversation from here on."""
    seen_by: dict[str, int] = {}
    """The delegates that were told this turn, each with the number of earlier turns that it had been told."""

    def shown(self) -> list[ChatMessage]:
        """The messages that a model still sees. The prompt is always among them."""
        messages = self.messages
        for extra, count in self.dropped.items():
            messages = [each.without([extra]) for each in messages[:count]] + messages[count:]
        rest = messages[self.skipped :]
        return [messages[self.prompt_index], *rest] if self.skipped > self.prompt_index else rest


class Conversation(Struct):
    """A summary of one conversation, as returned by `client.list_conversations`."""

    session_id: str
    turns: int
    """The agent's own, without its delegates'."""
    updated_at: datetime


class Bookmark(Struct, omit_defaults=True):
    """A conversation as it was at one time. Turns never change, so this is all that a journal needs to record."""

    edition: str = ""
    """A conversation that was deleted begins again as another edition."""
    turns: int = 0
    summarized: int | None = None
    """The turn that holds the newest summary."""
    holder: str | None = None
    seen: dict[str, int] = {}
    """How many of the turns each delegate has been told."""

    def after(self, turn: Turn) -> "Bookmark":
        seen = {name: count + 1 if count == self.turns else count for name, count in turn.seen_by.items()}
        summarized = self.summarized if turn.summary is None else self.turns
        return Bookmark(self.edition, self.turns + 1, summarized, turn.holder or self.holder, self.seen | seen)


class _Head(Stamped):
    session_id: str
    bookmark: Bookmark
    updated_at: datetime = field(default_factory=now)


class Past(NamedTuple):
    """What a model sees of the turns up to a bookmark."""

    summary: str | None
    turns: dict[int, list[ChatMessage]]
    seen_by: Mapping[int, Collection[str]] = {}

    def since(self, turn: int, unseen_by: str | None = None) -> list[ChatMessage]:
        """With the summary, if that stands for any of them."""
        summary = self.summary if turn < min(self.turns, default=turn + 1) else None
        wanted = (n for n in self.turns if n >= turn and unseen_by not in self.seen_by.get(n, ()))
        return [*recap(summary), *(each for number in wanted for each in self.turns[number])]


def recap(summary: str | None) -> list[ChatMessage]:
    return [] if summary is None else [ChatMessage("user", f"A summary of the conversation so far:\n{summary}")]


def state_prefix(session: str) -> str:
    return f"state/conversation/{topic(session)}/"


class Conversations:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    async def bookmark(self, session: str) -> Bookmark:
        head, _ = await self._head(_head_key(session))
        return head.bookmark if head else Bookmark()

    async def read(self, session: str, bookmark: Bookmark, since: int = 0) -> Past:
        summary, start = None, 0
        if (number := bookmark.summarized) is not None:
            turn = await self._turn(_turn_key(session, bookmark, number))
            summary, start = (turn.summary, turn.start) if turn else (None, number + 1)  # it has expired
        start = max(start, since)
        turns: dict[int, Turn] = {}
        for end in range(bookmark.turns, start, -AT_ONCE):  # newest first, so as to stop at those that have expired
            page = await self._turns(session, structs.replace(bookmark, turns=end), max(start, end - AT_ONCE))
            if not page:
                break
            turns |= page
        shown, dropped = {}, set[Extra]()
        for number in sorted(turns, reverse=True):
            shown[number] = [each.without(dropped) for each in turns[number].shown()]
            dropped.update(turns[number].dropped)
        return Past(summary, dict(reversed(shown.items())), {n: each.seen_by for n, each in turns.items()})

    async def add(self, session: str, turn: Turn, seen: Bookmark) -> None:
        """Put a turn at the end, once. `seen` is what its task read, so any other attempt put it after that."""
        while True:
            head, revision = await self._head(_head_key(session))
            with suppress(ConflictError):
                if head is None:
                    await self._storage.put(_head_key(session), encode(_Head(session, Bookmark(new_id()))), expected=0)
                    continue
                mark = head.bookmark
                same = seen.edition == mark.edition
                if seen.edition and not same:  # it was deleted, and must not live on in a summary
                    turn = structs.replace(turn, summary=None, start=0, skipped=0, holder=None, seen_by={})
                # Even a first attempt looks: its worker may have been frozen here, and replaced.
                since = await self._turns(session, mark, seen.turns if same else 0)
                if any(each.id == turn.id for each in since.values()):
                    return
                key, last = _turn_key(session, mark, mark.turns), turn
                try:
                    await self._storage.put(key, encode(turn), expected=0)
                except ConflictError:  # its writer has not moved the head yet, and may be dead
                    last = await self._turn(key) or Turn(task_id="", messages=[])
                moved = mark.after(last)
                await self._storage.put(_head_key(session), encode(_Head(session, moved)), expected=revision)
                if last.id == turn.id:
                    return

    async def all(self) -> list[Conversation]:
        heads = await for_each(self._head, await self._storage.keys("conversations/"))
        found = [Conversation(head.session_id, head.bookmark.turns, head.updated_at) for head, _ in heads if head]
        return sorted(found, key=lambda each: each.updated_at, reverse=True)

    async def export(self, session: str) -> list[Turn]:
        if not (bookmark := await self.bookmark(session)).edition:
            raise NotFoundError(f"The agent has no conversation {session[:200]!r}.")
        return list((await self._turns(session, bookmark, 0)).values())

    async def delete(self, session: str) -> None:
        await self._storage.delete(_head_key(session))
        for prefix in f"turns/{topic(session)}/", state_prefix(session):
            await for_each(self._storage.delete, await self._storage.keys(prefix))

    async def _head(self, key: str) -> tuple[_Head | None, int]:
        return await load(self._storage, key, _Head)

    async def _turn(self, key: str) -> Turn | None:
        return (await load(self._storage, key, Turn))[0]

    async def _turns(self, session: str, bookmark: Bookmark, start: int) -> dict[int, Turn]:
        keys = [_turn_key(session, bookmark, number) for number in range(start, bookmark.turns)]
        return {number: turn for number, turn in enumerate(await for_each(self._turn, keys), start) if turn}


def _head_key(session: str) -> str:
    return f"conversations/{topic(session)}"


def _turn_key(session: str, bookmark: Bookmark, number: int) -> str:
    return f"turns/{topic(session)}/{bookmark.edition}-{number}"
