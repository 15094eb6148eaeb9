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
    _shown: bytes = b""
    """The text that has gone out live, and that a reply which began again has not yet caught up with: `_units`."""

    def write(self, text: str | None) -> None:
        if text:
            self.texts.append(text)
            self.count(text)
            if shown := self._shown:
                units = _units(text)
                self._shown = shown[len(units) :] if shown.startswith(units) else b""
                text = "" if self._shown else units.removeprefix(shown).decode("utf-16-le", "surrogatepass")
            if self.on_token and text:
                self.on_token(text)

    def begin_again(self) -> None:
        """The server sends its reply anew. Text that it repeats does not go out live twice."""
        self._shown, self.texts, self.stopped = _units("".join(self.texts)) + self._shown, [], False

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


def _units(text: str) -> bytes:
    """In this form a character is the same whether it came whole or in halves."""
    return text.encode("utf-16-le", "surrogatepass")
