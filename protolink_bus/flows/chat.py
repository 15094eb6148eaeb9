"""A flow with a router keeps its conversation's words, since each turn may go to another member."""

from protolink_bus.data.content import Message
from protolink_bus.data.task import Task
from protolink_bus.inference.opening import chat_message
from protolink_bus.inference.retelling import newest, unseen
from protolink_bus.llm import ChatMessage
from protolink_bus.run.run import OpenTurn, Run

ROUTER_TURNS, ROUTER_TOKENS = 10, 4000
"""How much of it a router's model sees."""


class Chat:
    def __init__(self, run: Run, turn: OpenTurn) -> None:
        self._run, self._turn = run, turn

    @classmethod
    async def open(cls, run: Run, task: Task) -> "Chat | None":
        if not (task.messages and run.patched("protolink-routed-conversation")):
            return None
        turn = await run._open_unread_turn()
        turn.messages.append(chat_message(task.messages[-1]))
        return cls(run, turn)

    async def recent(self) -> list[ChatMessage]:
        """Only for use inside a step."""
        past = newest(await self._turn._since(self._turn._bookmark.turns - ROUTER_TURNS), ROUTER_TOKENS)
        first = next((index for index, each in enumerate(past) if each.role == "user"), len(past))
        return [ChatMessage(each.role, each.content) for each in past[first:]]

    async def unseen_by(self, agent: str, place: str) -> list[Message]:
        bookmark = self._turn._bookmark
        return await unseen(self._run, agent, bookmark.seen.get(place, 0), self._turn._since) if bookmark.turns else []

    def was_seen_by(self, place: str) -> None:
        self._turn._seen_by[place] = self._turn._bookmark.turns

    def close(self, answer: Message) -> None:
        self._turn.messages.append(chat_message(answer))
