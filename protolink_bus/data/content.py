"""What a task is made of: parts, grouped into messages and artifacts."""

import base64
from datetime import datetime
from typing import Any, Literal, Self

from msgspec import Struct, field

from protolink_bus.data.ids import new_id, now


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


class Part(Struct, omit_defaults=True, repr_omit_defaults=True):
    """One piece of content. Each constructor is named after the `type` that it gives."""

    type: str
    content: Any = None
    media_type: str | None = None
    filename: str | None = None
    metadata: dict[str, Any] = {}

    @classmethod
    def text(cls, content: str) -> Self:
        """Plain text."""
        return cls("text", content)

    @classmethod
    def json(cls, content: Any) -> Self:
        """Any JSON value."""
        return cls("json", content)

    @classmethod
    def file(cls, data: bytes, media_type: str = "application/octet-stream", filename: str | None = None) -> Self:
        """An image, a document or any other bytes. The content is base64; `data` gives the bytes back."""
        return cls("file", base64.b64encode(data).decode(), media_type, filename)

    @classmethod
    def uri(cls, uri: str, media_type: str | None = None, filename: str | None = None) -> Self:
        """A link to a file or a page."""
        return cls("uri", uri, media_type, filename)

    @classmethod
    def infer(cls, prompt: str, *, user: str | None = None, output_schema: dict[str, Any] | None = None) -> Self:
        """A prompt for the agent's model, with an optional JSON Schema for the answer."""
        return cls("infer", prompt, metadata=_given(user=user, output_schema=output_schema))

    @classmethod
    def infer_output(cls, content: Any) -> Self:
        """A model's answer."""
        return cls("infer_output", content)

    @classmethod
    def tool_call(cls, tool_name: str, args: dict[str, Any] | None = None, call_id: str | None = None) -> Self:
        """A request to call one of the agent's tools."""
        content = {"tool_name": tool_name, "args": {} if args is None else args}
        return cls("tool_call", content if call_id is None else {**content, "call_id": call_id})

    @classmethod
    def tool_output(cls, call_id: str | None = None, result: Any = None, error: str | None = None) -> Self:
        """The result of a tool call, or its error."""
        return cls("tool_output", result, metadata=_given(call_id=call_id, error=error))

    @classmethod
    def route(
        cls,
        route_key: str,
        reason: str | None = None,
        confidence: float | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> Self:
        """A routing decision: the key of the chosen route."""
        return cls("route", _given(route_key=route_key, reason=reason, confidence=confidence), metadata=metadata or {})

    @classmethod
    def status(cls, state: str, message: str | None = None) -> Self:
        """A status report."""
        return cls("status", _given(state=state, message=message))

    @classmethod
    def error(cls, code: str, message: str, retryable: bool = False) -> Self:
        """An error, with a code and a message."""
        return cls("error", {"code": code, "message": message, "retryable": retryable})

    @classmethod
    def of(cls, value: Any) -> "Part":
        """A part as it is, text as text, bytes as a file, and anything else as JSON."""
        if isinstance(value, Part):
            return value
        return cls.file(value) if isinstance(value, bytes) else cls("text" if isinstance(value, str) else "json", value)

    @property
    def data(self) -> bytes:
        return base64.b64decode(self.content)


class Message(Struct, omit_defaults=True, repr_omit_defaults=True):
    """One message of a task: who sent it, and its parts."""

    role: Literal["user", "agent", "assistant", "system"]
    parts: list[Part]
    id: str = field(default_factory=new_id)
    timestamp: datetime = field(default_factory=now)
    metadata: dict[str, Any] = {}

    @classmethod
    def user(cls, *content: Any) -> Self:
        """A message from a user, with one part for each argument."""
        return cls("user", [Part.of(each) for each in content])

    @classmethod
    def agent(cls, *content: Any) -> Self:
        """A message from an agent, with one part for each argument."""
        return cls("agent", [Part.of(each) for each in content])


class Artifact(Struct, omit_defaults=True, repr_omit_defaults=True):
    """Something produced. Its `kind` is `result`, `output` (made along the way), `preview` or `partial`."""

    parts: list[Part]
    kind: str = "result"
    name: str | None = None
    id: str = field(default_factory=new_id)
    timestamp: datetime = field(default_factory=now)
    metadata: dict[str, Any] = {}
