"""Telling an agent what was said in a conversation that another keeps."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import msgspec

from protolink_bus.data.content import Message, Part
from protolink_bus.data.values import as_text, to_json
from protolink_bus.inference.sizes import tokens
from protolink_bus.llm import ChatMessage, ToolCall
from protolink_bus.llm.chat import AGENT_HANDOFF
from protolink_bus.memory.conversations import REMEMBERS
from protolink_bus.run.run import Run

MAX_TOKENS = 100_000
"""Of the newest messages. An agent that keeps no conversation is told them again with every turn."""


def retold(messages: Iterable[ChatMessage]) -> list[Message]:
    """Another agent's calls become words, since this one's model may not have those tools."""
    told, calls = [], dict[str, ToolCall]()
    for each in (each for each in messages if each.name != AGENT_HANDOFF):
        calls |= {call.id: call for call in each.tool_calls}
        files = [
            Part.uri(file.url, file.media_type, file.filename)
            if file.url
            else Part.file(file.data or b"", file.media_type, file.filename)
            for file in each.attachments
        ]
        if each.role == "tool":
            call = calls.get(each.call_id or "")
            source = f"{call.name} {as_text(call.args)}" if call else each.name or "tool"
            told.append(Message("user", [Part.text(each.content), *files], metadata={"output_of": source}))
        elif each.content or files:
            told.append(Message("user" if each.role == "user" else "agent", [Part.text(each.content), *files]))
    return told


async def unseen(
    run: Run, agent: str, seen: int, since: Callable[[int, str | None], Awaitable[list[ChatMessage]]]
) -> list[Message]:
    """The turns after the first `seen`, or all if the agent keeps none. They are recorded, as a turn may expire."""

    async def work() -> Any:
        card = (await run._cards()).get(agent)
        messages = await (since(seen, agent) if card and card.capabilities.get(REMEMBERS) else since(0, None))
        return to_json(retold(newest(messages, MAX_TOKENS)), "The conversation")

    return msgspec.convert(await run._record("catch up", work, agent), list[Message])


def newest(messages: list[ChatMessage], room: int) -> list[ChatMessage]:
    start = len(messages)
    while start and (room := room - tokens([messages[start - 1]])) >= 0:
        start -= 1
    return messages[start:]
