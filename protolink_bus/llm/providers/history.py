"""A conversation in the form that every API accepts, whichever model it was begun with."""

import base64
import hashlib
import re
from collections.abc import Iterator

from msgspec.structs import replace

from protolink_bus.errors import ModelError
from protolink_bus.llm.chat import Attachment, ChatMessage, Request, ToolCall, ToolSpec
from protolink_bus.llm.lenient_json import dump

ANY_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
# Python knows no type for many text files, such as .md and .toml, and no API takes a file of unknown type.
_TEXT_TYPE = re.compile(r"text/.*|application/(.*\+|x-)?(json|xml|yaml|toml|sql|sh|javascript|octet-stream)(;.*)?")
_NOT_AT_ROOT = ("anyOf", "oneOf", "allOf", "enum", "not")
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
    return replace(request, messages=messages, tools=tuple(map(_portable_tool, request.tools)))


def as_base64(attachment: Attachment) -> str:
    return base64.b64encode(attachment.data or b"").decode()


def as_url(attachment: Attachment) -> str:
    return attachment.url or f"data:{attachment.media_type};base64,{as_base64(attachment)}"


def cannot_take(provider: str, attachment: Attachment) -> ModelError:
    how = "by URL" if attachment.url else "as a file"
    return ModelError(f"{provider} cannot take {attachment.media_type} {how} ({attachment.filename or 'unnamed'}).")


def _portable_tool(tool: ToolSpec) -> ToolSpec:
    """APIs refuse a whole request unless each schema's root is a plain object with `properties`. MCP asks for less."""
    parameters = {"type": "object", "properties": {}} | tool.parameters
    rules = {key: parameters.pop(key) for key in _NOT_AT_ROOT if key in parameters}
    description = f"{tool.description}\nThe arguments must also fit: {dump(rules)}" if rules else tool.description
    return ToolSpec(wire_name(tool.name), description, parameters)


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
    from protolink_bus.tools.textfile import UnreadableError, decode  # `tools` loads pydantic, which slows each command

    texts, others = [message.content], []
    for file in message.attachments:
        if file.data is None or not _TEXT_TYPE.fullmatch(file.media_type):
            others.append(file)
            continue
        try:
            texts.append(f"File {file.filename or file.media_type}:\n{decode(file.data)[0]}")
        except UnreadableError as error:
            raise ModelError(f"Cannot read the attached file {file.filename or file.media_type}: {error}.") from None
    return replace(message, content="\n\n".join(filter(None, texts)), attachments=others)


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:9]
