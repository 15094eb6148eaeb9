"""A request for a chat completion, as the messages of a task."""

import base64
import binascii
import mimetypes
import re
from typing import Any, Literal

import msgspec
from msgspec import Struct

from protolink_bridges.a2a.errors import A2AError, Reason
from protolink_bus import Message, Part

_DATA_URL = re.compile(r"data:([^;,]*)[^,]*;base64,", re.IGNORECASE)
_ROLES: dict[str, Any] = {"assistant": "agent", "system": "system", "developer": "system"}


class _Image(Struct):
    url: str


class _File(Struct):
    file_data: str
    filename: str | None = None


class _Part(Struct):
    type: Literal["text", "refusal", "image_url", "file"]
    text: str | None = None
    refusal: str | None = None
    image_url: _Image | None = None
    file: _File | None = None


class Said(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n\n".join(part.text for part in self.content if part.text)
        return self.content or ""

    def as_message(self) -> Message:
        """A system message is a caller's text like any other: the agent's own prompt stays as it is."""
        parts = list(map(_part, self.content)) if isinstance(self.content, list) else [Part.text(self.text)]
        return Message(_ROLES.get(self.role, "user"), parts)


class _Format(Struct):
    type: str


class _StreamOptions(Struct):
    include_usage: bool | None = None


class ChatRequest(Struct):
    """All else is the agent's own business, as sampling is."""

    model: str
    messages: list[Said]
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    user: str | None = None
    safety_identifier: str | None = None
    n: int | None = None
    response_format: _Format | None = None
    tool_choice: Any = None


def read(body: Any) -> ChatRequest:
    try:
        chat = msgspec.convert(body, ChatRequest)
    except msgspec.ValidationError as error:
        raise _wrong(f"{str(error)[:500]}.") from None
    if not chat.messages or chat.messages[-1].role != "user" or not chat.messages[-1].content:
        raise _wrong("The last of the messages must be the user's, and not be empty.")
    if chat.n not in (None, 1):
        raise _wrong("n must be 1: an agent acts, so it answers once.")
    if chat.response_format and chat.response_format.type != "text":
        raise _wrong("response_format must be text: an agent declares the type of its answer itself.")
    if chat.tool_choice not in (None, "none", "auto"):
        raise _wrong("tool_choice must be none or auto: an agent calls only its own tools.")
    chat.messages = [each for each in chat.messages if each.content]
    return chat


def _part(part: _Part) -> Part:
    if part.type == "image_url" and part.image_url:
        if (url := part.image_url.url).startswith(("http://", "https://")):
            return Part.uri(url, mimetypes.guess_type(url.partition("?")[0])[0] or "image/jpeg")
        return _file(url, None)
    if part.type == "file" and part.file:
        return _file(part.file.file_data, part.file.filename)
    if (text := part.refusal if part.type == "refusal" else part.text) is None:
        raise _wrong(f"A part of the type {part.type} needs the field {part.type}.")
    return Part.text(text)


def _file(data: str, name: str | None) -> Part:
    url = _DATA_URL.match(data)
    try:
        content = base64.b64decode(data[url.end() :] if url else data, validate=True)
    except (binascii.Error, ValueError):
        raise _wrong("A file or an image must be base64, as in data:image/png;base64,iVBOR...") from None
    return Part.file(content, (url and url[1]) or "application/octet-stream", name)


def _wrong(why: str) -> A2AError:
    return A2AError(Reason.INVALID_PARAMS, why)
