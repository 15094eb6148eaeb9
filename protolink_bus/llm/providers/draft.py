"""A reply while it streams in."""

from dataclasses import dataclass, field
from typing import Any

from protolink_bus.data.surrogates import mend, mend_json
from protolink_bus.errors import ModelError
from protolink_bus.llm.base import OnToken
from protolink_bus.llm.chat import ChatMessage, Meter, Reply, ToolCall
from protolink_bus.llm.errors import RefusalError
from protolink_bus.llm.providers.calls import DraftCall

BAD_CALL = "Your tool call was not valid, so nothing was run. Send it again, with its arguments as one JSON object."


@dataclass
class Draft:
    on_token: OnToken | None
    tools: frozenset[str] = frozenset()
    """The names on offer."""
    meter: Meter = field(default_factory=Meter)
    texts: list[str] = field(default_factory=list)
    calls: list[DraftCall] = field(default_factory=list)
    native: dict[str, Any] = field(default_factory=dict)
    """What the provider wants back with this message."""
    stopped: bool = False
    problem: str | None = None
    refusal: str | None = None

    def write(self, text: str | None) -> None:
        if text:
            self.texts.append(text)
            self.count(text)
            if self.on_token:
                self.on_token(text)

    def restate(self, whole: str) -> None:
        """The server has sent all of the text so far. Only what is new in it is written."""
        written, whole = mend("".join(self.texts)), mend(whole)
        if whole.startswith(written):
            self.write(whole[len(written) :])

    def count(self, output: object) -> None:
        if isinstance(output, str):
            self.meter.characters += len(output)

    def reply(self, source: str) -> Reply:
        """The finished reply of `source`, a provider and model."""
        if self.refusal is not None:
            raise RefusalError(f"{source} refused to answer: {self.refusal or 'no reason given'}")
        if not self.stopped:
            # No SDK notices a stream that is closed cleanly but early.
            raise ModelError(f"The stream from {source} ended before the reply did.", retryable=True)
        calls, problem = [], self.problem
        for call in self.calls:
            if call.args is None or not call.name:
                problem = problem or BAD_CALL
            else:
                calls.append(ToolCall(call.id, call.name, call.args))
        message = ChatMessage("assistant", "".join(self.texts))
        if not problem:
            message.tool_calls = calls or ()
            message.native = {source: mend_json(self.native)} if self.native else None
        used = self.meter
        return Reply(
            message, used.input_tokens, used.output_tokens, problem, used.cached_tokens, used.cache_write_tokens
        )
