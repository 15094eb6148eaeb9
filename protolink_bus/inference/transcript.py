"""What a model sees: the conversation so far, and the turn that it is taking."""

from collections.abc import Collection

from msgspec.structs import replace

from protolink_bus.data.content import Message
from protolink_bus.data.ids import now
from protolink_bus.data.values import encode
from protolink_bus.inference.opening import chat_message
from protolink_bus.inference.results import without_files
from protolink_bus.inference.setup import Setup
from protolink_bus.inference.sizes import shorten, tokens
from protolink_bus.llm import ChatMessage, ToolCall
from protolink_bus.llm.chat import Extra
from protolink_bus.memory.conversations import Bookmark, Conversations, Past, Turn, recap
from protolink_bus.memory.places import Place
from protolink_bus.run.run import Run
from protolink_bus.storage.base import MAX_VALUE_BYTES

_NO_RESULT = "The turn ended before this call had a result. It may or may not have had its effect."
STEERS = "steers"
"""In the metadata of a steering message."""
_SAMPLE_CHARS = 200
_WITHHELD = "[This is withheld. If it is the result of a call, that call may have had its effect.]"
_NO_ANSWER = "[This turn ended before the answer was complete.]"


class Transcript:
    """In a conversation, it is the hook that adds its turn to the conversation before the task ends."""

    def __init__(self, run: Run, place: Place | None, opening: list[ChatMessage]) -> None:
        self._run, self._place = run, place
        self._key = ""
        self.turn = Turn(task_id=run.task_id, messages=opening)
        self.bookmark = Bookmark()
        self.past_tokens = 0
        self.results: dict[str, ChatMessage] = {}
        """Those of the newest calls, while others are under way."""
        self.streamed: list[str] = []
        """The reply that is coming in."""
        self.steering: list[ChatMessage] = []
        """The messages that the user has sent while the turn ran."""
        self.answered = self.over = self.refused = False
        self._heard = 0
        """How many of the turn's messages a model has taken or written."""
        self._past: Past | None = None
        self._added = False

    async def recall(self, setup: Setup) -> None:
        """Read the conversation, with this task's own earlier turns, and note in the setup how far it goes."""
        assert self._place is not None
        run, (storage, session) = self._run, self._place
        for earlier in list(run._before_end):
            if isinstance(earlier, Transcript) and earlier.over:
                await run._home.with_retry(earlier)
                setup.added += (earlier._key,)
        conversations = Conversations(storage)
        self.bookmark = await run._home.with_retry(lambda: conversations.bookmark(session))
        earlier_messages = await self.earlier()
        setup.known = _sent_again(self.turn.messages[:-1], earlier_messages)
        setup.conversation, setup.past_tokens = self.bookmark, tokens(earlier_messages)

    def begin(self, key: str, setup: Setup, passages: list[ChatMessage]) -> None:
        self._key = key
        *context, prompt = self.turn.messages
        if context:
            known = set(setup.known)
            context = [each for index, each in enumerate(context) if index not in known]
        self.turn.messages, self.turn.prompt_index = [*context, *passages, prompt], len(context) + len(passages)
        if setup.conversation is not None:
            self.bookmark, self.past_tokens = setup.conversation, setup.past_tokens
            hooks = self._run._before_end
            left = [each for each in hooks if not (isinstance(each, Transcript) and each._key in setup.added)]
            hooks[:] = [*left, self]

    def add_reply(self, message: ChatMessage) -> None:
        self.turn.messages.append(message)
        self._heard = len(self.turn.messages)
        self.streamed = []

    def hear(self, message: Message) -> None:
        """One that has come since the prompt, from the user or from an agent that held the conversation."""
        self.turn.messages.append(said := chat_message(message))
        if message.metadata.get(STEERS):
            self.steering.append(said)

    def withhold(self, start: int) -> None:
        """If what was rejected were kept, it would reach a model with the next prompt, or stop that too."""
        self.refused, messages = True, self.turn.messages
        for index in range(start, len(messages)):
            messages[index] = replace(messages[index], content=_WITHHELD, attachments=())

    def follow(self, pieces: list[str]) -> None:
        self.streamed = pieces

    @property
    def has_new_files(self) -> bool:
        """Whether the newest results have files, which no model has taken yet."""
        return bool(self._heard) and any(each.attachments for each in self.turn.messages[self._heard :])

    @property
    def settled(self) -> int:
        """How many of the turn's messages have had an answer, here or in the chat that came with the task."""
        roles = [each.role for each in self.turn.messages]
        return len(roles) - roles[::-1].index("assistant") if "assistant" in roles else 0

    def lighter(self, extras: Collection[Extra], new_files: bool) -> Turn:
        """The turn without these in all that has had an answer, or without the files of the newest results."""
        messages = list(self.turn.messages)
        if new_files:
            messages[self._heard :] = map(without_files, messages[self._heard :])
        return replace(self.turn, messages=messages, dropped=self.turn.dropped | dict.fromkeys(extras, self.settled))

    def adopt(self, lighter: Turn) -> None:
        self.turn.messages[:], self.turn.dropped = lighter.messages, lighter.dropped

    def sample(self) -> list[ChatMessage]:
        """What is new in the request: the prompt, or else the shape of the newest exchange."""
        messages = self.turn.messages
        if not self._heard:
            return messages[self.settled :]
        newest = [messages[self.turn.prompt_index], *messages[self._heard - 1 :]]
        return [replace(_outline(each, _SAMPLE_CHARS), native=each.native) for each in newest]

    async def past(self) -> Past:
        """It is read only for a call that really goes out, so a replay needs no storage."""
        if self._past is None:
            self._past = await self._run._home.with_retry(self._read)
        if self.turn.summary is None:
            return self._past
        turns = {n: each for n, each in self._past.turns.items() if n >= self.turn.start}
        return self._past._replace(summary=self.turn.summary, turns=turns)

    async def since(self, turn: int, unseen_by: str | None) -> list[ChatMessage]:
        return (await self.past()).since(turn, unseen_by) if turn < self.bookmark.turns else []

    async def _read(self) -> Past:
        if self._place is None:
            return Past(None, {})
        return await Conversations(self._place.storage).read(self._place.session, self.bookmark)

    @property
    def has_past(self) -> bool:
        return self.bookmark.turns > 0 or self.turn.summary is not None

    async def earlier(self, turn: Turn | None = None) -> list[ChatMessage]:
        """What comes before this turn, or before a lighter form of it."""
        dropped = (turn or self.turn).dropped
        summary, turns, _ = await self.past()
        return [*recap(summary), *(message.without(dropped) for each in turns.values() for message in each)]

    async def __call__(self) -> None:
        run, turn = self._run, self._closed()
        if self._added or turn is None or self._place is None:
            return
        await run._add_turn(self._place, turn, self.bookmark)
        self._added = True

    def _closed(self) -> Turn | None:
        """The turn in a form that any later call can carry, however it ended."""
        messages = list(self.turn.messages)
        if self.refused and not self._heard:  # it would be refused again, with every later prompt
            return None
        if not self.answered:
            messages += [self.results.get(call.id) or _unfinished(call) for call in messages[-1].tool_calls]
            messages[self._heard :] = map(without_files, messages[self._heard :])  # perhaps no model would take them
            messages.append(ChatMessage("assistant", f"{''.join(self.streamed)}\n{_NO_ANSWER}".lstrip()))
        id = self._run._unique(self._key)
        turn = replace(self.turn, id=id, timestamp=now(), messages=messages)
        if len(encode(turn)) > MAX_VALUE_BYTES:
            room = MAX_VALUE_BYTES // 16 // len(messages)
            turn.messages = [_outline(each, room) for each in messages]
        return turn


def _sent_again(context: list[ChatMessage], earlier: list[ChatMessage]) -> tuple[int, ...]:
    """Some callers send the whole chat each time. An answer of ours among their messages shows how far that goes."""
    said = {(each.role, each.own_text) for each in earlier} if context else set()
    known = [index for index, each in enumerate(context) if (each.role, each.own_text) in said]
    last = max((index for index in known if context[index].role == "assistant"), default=-1)
    return tuple(index for index in known if index <= last)


def _unfinished(call: ToolCall) -> ChatMessage:
    return ChatMessage("tool", _NO_RESULT, call_id=call.id, name=call.name, is_error=True)


def _outline(message: ChatMessage, room: int) -> ChatMessage:
    calls = [call if len(encode(call)) < room else replace(call, args={}) for call in message.tool_calls]
    message = without_files(message)
    return replace(message, content=shorten(message.content, room), tool_calls=calls, native=None)
