"""What goes to a model and what comes back, in no provider's dialect. Messages and replies are stored."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

AGENT_CALL = "agent_call"
"""Delegation is offered to a model as a tool of this name: {agent, action, prompt} or {agent, action, tool, args}."""


class ToolSpec(Struct, frozen=True, eq=False):
    """A tool as a model is told of it. It hashes by identity, so that what is derived from it can be cached."""

    name: str
    description: str
    parameters: dict[str, Any]


class ToolCall(Struct):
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


class Request(Struct):
    messages: list[ChatMessage]
    """The system prompt first."""
    tools: tuple[ToolSpec, ...] = ()
    output_schema: dict[str, Any] | None = None
    """The JSON Schema that the final answer must fit."""
    call_number: int = 0
    """Which of its task's model calls this is, from 0."""


class Reply(Struct, omit_defaults=True):
    """With `tool_calls` in its message, a request to run them. With a `problem`, unusable. Otherwise the answer."""

    message: ChatMessage
    input_tokens: int = 0
    output_tokens: int = 0
    problem: str | None = None
    """What to tell the model about a reply that was cut off, empty or malformed. Such a reply has no calls."""
    cached_tokens: int = 0
    """How many of the input tokens came from the provider's prompt cache."""
