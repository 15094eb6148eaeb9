"""The turn's messages. They are whole at every moment, since a task may be cancelled at any."""

from collections.abc import Iterable
from typing import Any

from agents import ItemHelpers, RunItem
from agents.tool_context import ToolContext
from msgspec.structs import replace

from protolink_bus.adapters.openai_agents.messages import NATIVE, Item, native_of
from protolink_bus.data.values import as_text, to_json
from protolink_bus.llm import ChatMessage

_NO_RESULT = "The turn ended before this call had a result. It may or may not have run."
_WITHHELD = "The call has ended, and its result is withheld."


class Transcript:
    def __init__(self, messages: list[ChatMessage]) -> None:
        self._messages = messages
        self._prompts = len(messages)
        self._results: dict[str, ChatMessage] = {}
        """Of the last reply's calls, until the SDK has said what its model gets."""
        self.speaker = ""
        """The name of the agent in charge."""

    def add_reply(self, message: ChatMessage) -> None:
        self._results = {
            each.id: ChatMessage("tool", _NO_RESULT, call_id=each.id, name=each.name, is_error=True)
            for each in message.tool_calls
        }
        said = replace(message, native={NATIVE: {"items": native_of(message)["items"], "agent": self.speaker}})
        self._messages += [said, *self._results.values()]

    def add_result(self, context: ToolContext[Any], result: Any, is_unchecked: bool) -> None:
        """As soon as a call ends. One that `is_unchecked` has yet to pass the tool's output guardrails."""
        if context.tool_call:
            self._set(dict(ItemHelpers.tool_call_output_item(context.tool_call, _WITHHELD if is_unchecked else result)))

    def add_input(self, input: str | list[Any]) -> None:
        """The next request has the results as the model gets them, also those of hand-offs and of rejected calls."""
        for item in reversed(input):  # a provider may use an id again
            if not self._results:
                break
            if isinstance(item, dict) and item.get("type") == "function_call_output":
                self._set(item)
                self._results.pop(item.get("call_id", ""), None)

    def add_items(self, items: Iterable[RunItem]) -> None:
        """At the run's end. What comes before the last call answers earlier replies."""
        last: list[Any] = []
        for raw in (each.raw_item for each in items):
            last = [] if getattr(raw, "type", None) == "function_call" else [*last, raw]
        self.add_input(last)

    def end_with(self, output: Any) -> None:
        """An answer that a tool or an error handler gave is the agent's last word too."""
        if self._messages[-1].role != "assistant":
            text = as_text(to_json(output, "The answer"))
            self._messages.append(ChatMessage("assistant", text, native={NATIVE: {"agent": self.speaker}}))

    def block_prompt(self) -> None:
        """A refused prompt must not reach the model in a later turn. Only calls that it led to are kept."""
        self.block_answer()
        if len(self._messages) == self._prompts:
            self._messages.clear()
        else:
            self._messages[: self._prompts] = [ChatMessage("user", "A guardrail has refused this message.")]

    def block_answer(self) -> None:
        last = self._messages[-1]
        if last.role == "assistant":
            self._messages.pop()
        elif last.role == "tool":  # the answer was a tool's result
            for message in reversed(self._messages):
                if message.role != "tool":
                    break
                if not message.is_error:
                    message.content, message.native = _WITHHELD, None

    def _set(self, item: Item) -> None:
        if (message := self._results.get(item.get("call_id", ""))) is None:
            return
        output = item.get("output", "")
        more = {name: value for name, value in item.items() if name not in ("type", "call_id", "output")}
        if not isinstance(output, str):
            texts = [part["text"] for part in output if part.get("type") == "input_text"]
            if not len(output) == len(texts) == 1:
                more["output"] = output
            output = "\n".join(texts)
        message.content, message.is_error = output, False
        message.native = {NATIVE: {"result": to_json(more, "A tool's result")}} if more else None
