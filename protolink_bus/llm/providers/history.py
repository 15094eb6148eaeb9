"""A conversation in the form that every API accepts, whichever model it was begun with."""

import base64
import hashlib
import re
from collections.abc import Iterator

from msgspec.structs import replace

from protolink_bus.errors import ModelError
from protolink_bus.llm.chat import Attachment, ChatMessage, Request, ToolCall, ToolSpec

ANY_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_TEXT_TYPE = re.compile(r"text/.*|application/(.*\+)?(json|xml|yaml)(;.*)?")
_NO_RESULT = "This call was interrupted, and has no result."


def wire_name(name: str) -> str:
    """The tool's own name if every API takes it, else a stable stand-in."""
    if _TOOL_NAME.fullmatch(name):
        return name
    return f"{re.sub(r'[^A-Za-z0-9_-]|^(?=[0-9-])', '_', name)[:54]}_{_short_hash(name)}"


def portable(request: Request, call_id: re.Pattern[str] = ANY_CALL_ID) -> Request:
    """Legal names and ids, one result straight after each call, no empty turn, and no two user turns in a row."""
    messages: list[ChatMessage] = []
    for message in _paired(request.messages, call_id):
        if message.role == "system" and messages:
            message = replace(message, role="user")
        if message.attachments:
            message = _with_text_files_inline(message)
        if not (message.content.strip() or message.attachments or message.tool_calls):
            if message.role == "system":
                continue
            message = replace(message, content="(empty)")
        if messages and message.role == messages[-1].role == "user":
            before = messages.pop()
            attachments = [*before.attachments, *message.attachments]
            message = ChatMessage("user", f"{before.content}\n\n{message.content}", attachments)
        messages.append(message)
    tools = tuple(ToolSpec(wire_name(tool.name), tool.description, tool.parameters) for tool in request.tools)
    return replace(request, messages=messages, tools=tools)


def as_base64(attachment: Attachment) -> str:
    return base64.b64encode(attachment.data or b"").decode()


def as_url(attachment: Attachment) -> str:
    return attachment.url or f"data:{attachment.media_type};base64,{as_base64(attachment)}"


def cannot_take(provider: str, attachment: Attachment) -> ModelError:
    how = "by URL" if attachment.url else "as a file"
    return ModelError(f"{provider} cannot take {attachment.media_type} {how} ({attachment.filename or 'unnamed'}).")


def _paired(messages: list[ChatMessage], call_id: re.Pattern[str]) -> Iterator[ChatMessage]:
    used: set[str] = set()
    for position, message in enumerate(messages):
        if not message.tool_calls:
            if message.role != "tool":
                yield message
            continue
        results: dict[str | None, ChatMessage] = {}
        for later in range(position + 1, len(messages)):
            if messages[later].role == "assistant":
                break
            if messages[later].role == "tool":
                results[messages[later].call_id] = messages[later]
        calls, answers, files = [], [], list[Attachment]()
        for call in message.tool_calls:
            wire_id = call.id
            if wire_id in used or not call_id.fullmatch(wire_id):
                wire_id = _short_hash(f"{call.id} {len(used)}")
            used.add(wire_id)
            calls.append(ToolCall(wire_id, wire_name(call.name), call.args))
            result = results.get(call.id) or ChatMessage("tool", _NO_RESULT, is_error=True)
            answers.append(replace(result, call_id=wire_id, name=calls[-1].name, attachments=()))
            files += result.attachments
        yield replace(message, tool_calls=calls)
        yield from answers
        if files:
            yield ChatMessage("user", "The files from those results:", files)


def _with_text_files_inline(message: ChatMessage) -> ChatMessage:
    """Any model can read a text file, whatever its API says about files."""
    texts, others = [message.content], []
    for file in message.attachments:
        if file.data is None or not _TEXT_TYPE.fullmatch(file.media_type):
            others.append(file)
            continue
        try:
            texts.append(f"File {file.filename or file.media_type}:\n{file.data.decode('utf-8-sig')}")
        except UnicodeDecodeError:
            raise ModelError(f"The attached file {file.filename or file.media_type} is not UTF-8 text.") from None
    return replace(message, content="\n\n".join(filter(None, texts)), attachments=others)


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:9]
