"""What goes to a model and what comes back, in no provider's dialect. Messages and replies are stored."""

from collections.abc import Collection, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

AGENT_CALL = "agent_call"
"""Delegation is offered to a model as a tool of this name: {agent, action, prompt} or {agent, action, tool, args}."""
AGENT_HANDOFF = "agent_handoff"


Extra = Literal["links", "reasoning", "files"]
"""What a message can do without, should a server stop taking it. Links are files by URL."""
_FILE_NOTE = "\n[The file "


class ToolSpec(Struct, frozen=True, eq=False):
    """A tool's description for a model. It hashes by identity, so that values derived from it can be cached."""

    name: str
    description: str
    parameters: dict[str, Any]


class ToolCall(Struct):
    """A model's request to call a tool."""

    id: str
    name: str
    args: dict[str, Any]


class Attachment(Struct, omit_defaults=True):
    """An image or a file, inline or by URL."""

    media_type: str
    data: bytes | None = None
    url: str | None = None
    filename: str | None = None


class ChatMessage(Struct, omit_defaults=True, repr_omit_defaults=True):
    """One message to or from a model, in a form that is the same for all providers."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    attachments: Sequence[Attachment] = ()
    tool_calls: Sequence[ToolCall] = ()
    # A tool message answers one call.
    call_id: str | None = None
    name: str | None = None
    is_error: bool = False
    # What a provider needs back unchanged (thinking blocks, signatures), keyed by the provider that made it.
    native: dict[str, Any] | None = None

    def without(self, extras: Collection[Extra]) -> "ChatMessage":
        """A copy without its "files", "links" or "reasoning". A note in the text replaces each removed file."""
        if not (extras and (self.attachments or self.native)):
            return self
        notes, kept = "", []
        for file in self.attachments:
            if "files" in extras or (file.url and "links" in extras):
                notes += f"{_FILE_NOTE}{file.filename or file.media_type} is not shown.]"
            else:
                kept.append(file)
        native = None if "reasoning" in extras else self.native
        return replace(self, content=self.content + notes, attachments=kept or (), native=native)

    @property
    def own_text(self) -> str:
        """The content, without the notes that `without` has added."""
        return self.content.partition(_FILE_NOTE)[0]


class Meter(Struct):
    """What a call has used so far, so that one which never ends can be counted too."""

    is_sent: bool = False
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    characters: int = 0
    """Of the text, reasoning and arguments that have come."""


class Request(Struct):
    """The input of one model call."""

    messages: list[ChatMessage]
    """The conversation, with the system prompt first."""
    tools: tuple[ToolSpec, ...] = ()
    output_schema: dict[str, Any] | None = None
    """The JSON Schema that the final answer must fit."""
    call_number: int = 0
    """Which of its task's model calls this is, from 0."""
    meter: Meter | None = None


class Reply(Struct, omit_defaults=True):
    """The output of one model call: tool calls to run, a `problem` that makes it unusable, or else the answer."""

    message: ChatMessage
    input_tokens: int = 0
    output_tokens: int = 0
    problem: str | None = None
    """What to tell the model about a reply that was cut off, empty or malformed. Such a reply has no calls."""
    cached_tokens: int = 0
    """How many of the input tokens came from the provider's prompt cache."""
    cache_write_tokens: int = 0
    """How many input tokens were written to the prompt cache, where that costs extra."""
