"""A scripted model, for tests and demos."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

from protolink_bus.errors import UsageError
from protolink_bus.llm.actions import as_text
from protolink_bus.llm.base import LLM, OnToken, Options, estimate_tokens
from protolink_bus.llm.chat import ChatMessage, Reply, Request
from protolink_bus.llm.lenient_json import dump
from protolink_bus.llm.parser import parse_reply

Script = Callable[[list[ChatMessage]], Any]
ScriptedReply = str | Mapping[str, Any] | Sequence[Any] | Script

_CALLS_KEPT = 1000
# What the runtime adds to a system prompt about other agents and routes. A keyword that names one is always in there.
_ABOUT_OTHERS = re.compile(
    r"^You can (give work to these agents|hand the conversation to) .*?(\n\n|\Z)"
    r"|^(You are one step of a flow|You are one of a committee"
    r"|Your output is the flow.s final answer|The keys of the routes are).*",
    re.MULTILINE | re.DOTALL,
)
_STEP_HEADING = re.compile(r'\AOutput of the step ".*":\n')


class MockLLM(LLM):
    """A scripted model for tests. Entry n of `replies` answers a task's nth model call, and the last entry repeats.

    An entry is the raw text of a reply, an object to send as JSON, or a function that takes the messages and returns
    either. It is parsed like the reply of a model without native tools. With no `replies`, the answer is the entry of
    `mock_responses` whose key appears in the agent's own system prompt or else in the newest message. If none does, it
    is `default_response`. `calls` holds the messages of the latest calls.
    """

    provider = "mock"
    model = "mock"
    supports_tool_calling = False

    def __init__(
        self,
        replies: Sequence[ScriptedReply] | ScriptedReply = (),
        *,
        default_response: ScriptedReply = "This is a mock response.",
        mock_responses: Mapping[str, ScriptedReply] | None = None,
        sequential_responses: Sequence[ScriptedReply] | None = None,
        model: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(model, **options)
        if replies and sequential_responses:
            raise UsageError("sequential_responses is another name for replies: give only one of them.")
        entries = sequential_responses or replies
        self.replies = list(entries) if isinstance(entries, list | tuple) else [entries]
        self.default_response = default_response
        self.mock_responses = dict(mock_responses or {})
        self.calls: list[list[ChatMessage]] = []

    async def generate(self, request: Request, on_token: OnToken | None) -> Reply:
        messages = as_text(request)
        if len(self.calls) >= 2 * _CALLS_KEPT:
            del self.calls[:_CALLS_KEPT]
        self.calls.append(messages)

        replies = self.replies
        entry = replies[min(request.call_number, len(replies) - 1)] if replies else self._by_keyword(request.messages)
        if callable(entry):
            entry = entry(messages)
            if not isinstance(entry, str) and inspect.isawaitable(entry):
                entry = await entry
        text = entry if isinstance(entry, str) else "" if entry is None else dump(entry)

        reply = parse_reply(text, request)
        reply.input_tokens = estimate_tokens(messages)
        reply.output_tokens = len(text) // 4 + 1
        if on_token and reply.message.content and not reply.problem:
            *words, last = reply.message.content.split(" ")
            for word in words:
                on_token(word + " ")
            if last:
                on_token(last)
        return reply

    # It speaks the JSON-action protocol itself, and needs none of the care that a real model's stream does.
    async def _attempt(self, request: Request, on_token: OnToken | None) -> Reply:
        return await self.generate(request, on_token)

    def _by_keyword(self, messages: list[ChatMessage]) -> Any:
        system = messages[0].content if messages and messages[0].role == "system" else ""
        newest = next((message.content for message in reversed(messages) if message.role in ("user", "tool")), "")
        own, newest = _ABOUT_OTHERS.sub("", system).casefold(), _STEP_HEADING.sub("", newest)
        in_own = {key: entry for key, entry in self.mock_responses.items() if key.casefold() in own}
        # A prompt such as "Choose billing or tech" has several keys, and then the message decides.
        entry = _look_up(in_own, own)
        if not _is_table(entry) and (chosen := _look_up(in_own, newest)) is not None:
            entry = chosen
        if _is_table(entry):
            inner = _look_up(entry, newest)
            entry = entry.get("*") if inner is None else inner
        if entry is None:
            entry = _look_up(self.mock_responses, newest)
        return self.mock_responses.get("*", self.default_response) if entry is None else entry


def _is_table(entry: Any) -> bool:
    return isinstance(entry, Mapping) and "type" not in entry


def _look_up(table: Mapping[str, Any], text: str) -> Any:
    text = text.casefold()
    return next((entry for key, entry in table.items() if key != "*" and key.casefold() in text), None)
