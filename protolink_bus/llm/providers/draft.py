"""A reply while it streams in."""

from dataclasses import dataclass, field
from typing import Any

from protolink_bus.errors import ModelError
from protolink_bus.llm.base import OnToken
from protolink_bus.llm.chat import ChatMessage, Reply, ToolCall
from protolink_bus.llm.lenient_json import load_object

BAD_CALL = "Your tool call was not valid, so nothing was run. Send it again, with its arguments as one JSON object."


@dataclass
class DraftCall:
    id: str
    name: str
    fragments: list[str] = field(default_factory=list)
    """Of the arguments, as JSON text."""


@dataclass
class Draft:
    on_token: OnToken | None
    texts: list[str] = field(default_factory=list)
    calls: list[DraftCall] = field(default_factory=list)
    native: dict[str, Any] = field(default_factory=dict)
    """What the provider wants back with this message."""
    stopped: bool = False
    problem: str | None = None
    refusal: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0

    def write(self, text: str | None) -> None:
        if text:
            self.texts.append(text)
            if self.on_token:
                self.on_token(text)

    def reply(self, source: str) -> Reply:
        """The finished reply of `source`, a provider and model."""
        if self.refusal is not None:
            raise ModelError(f"{source} refused to answer: {self.refusal or 'no reason given'}")
        if not self.stopped:
            # No SDK notices a stream that is closed cleanly but early.
            raise ModelError(f"The stream from {source} ended before the reply did.", retryable=True)
        calls, problem = [], self.problem
        for call in self.calls:
            args = load_object("".join(call.fragments).strip() or "{}")
            if args is None or not call.name:
                problem = problem or BAD_CALL
            else:
                calls.append(ToolCall(call.id, call.name, args))
        message = ChatMessage("assistant", "".join(self.texts))
        if not problem:
            message.tool_calls = calls or ()
            message.native = {source: self.native} if self.native else None
        return Reply(message, self.input_tokens, self.output_tokens, problem, self.cached_tokens)
