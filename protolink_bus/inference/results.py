"""What a call returned, as a message for the model."""

import base64
import mimetypes
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from protolink_bus.data.values import as_text
from protolink_bus.inference.sizes import shorten
from protolink_bus.llm import Attachment, ChatMessage, ToolCall
from protolink_bus.tools.textfile import UnreadableError, decode


def result_message(call: ToolCall, result: Any, max_chars: int) -> ChatMessage:
    """A file in it is attached, since no model can read base64."""
    files: list[Attachment] = []
    text = result if type(result) is str else as_text(_take_files(result, files, depth=2))
    return ChatMessage("tool", shorten(text, max_chars), files or (), call_id=call.id, name=call.name)


def with_edit(message: ChatMessage, edited: dict[str, Any], max_chars: int) -> ChatMessage:
    """Or the model would report what it had asked for, and not what was done."""
    changed = shorten(as_text(edited), max_chars)
    note = f"[An approver changed this call. These arguments took the place of yours: {changed}]"
    return replace(message, content=f"{note}\n{message.content}")


def without_files(message: ChatMessage) -> ChatMessage:
    return message.without(["files"])


def _take_files(value: Any, files: list[Attachment], depth: int) -> Any:
    if type(value) is list and depth:
        return [_take_files(each, files, depth - 1) for each in value]
    if type(value) is not dict:
        return value
    if file := _file(value):
        if value["type"] == "resource" and not file.media_type.startswith(("image/", "audio/", "application/pdf")):
            with suppress(UnreadableError):  # servers send text as a blob too, under any media type
                return {"uri": file.filename, "text": decode(file.data or b"")[0]}
        files.append(file)
        return f"[File: {file.filename or file.media_type}]"
    return {key: _take_files(each, files, depth - 1) for key, each in value.items()} if depth else value


def _file(value: dict[str, Any]) -> Attachment | None:
    """A `Part.file`, or an image, a sound or a blob in MCP's shape."""
    match value:
        case {"type": "file", "content": str(data), "media_type": str(kind)}:
            name = value.get("filename")
        case {"type": "image" | "audio", "data": str(data), "mimeType": str(kind)}:
            name = value.get("filename")
        case {"type": "resource", "resource": {"blob": str(data), "uri": str(name)} as resource}:
            kind = str(resource.get("mimeType") or mimetypes.guess_type(name)[0] or "application/octet-stream")
        case _:
            return None
    try:
        content = base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        return None
    return Attachment(kind, content, filename=name if isinstance(name, str) else None)
