"""LangChain's messages as ours, and back."""

import base64
from collections.abc import Iterator
from typing import Any

from langchain_core import messages as lc
from langgraph.prebuilt.tool_node import msg_content_output

from protolink_bus.adapters.langgraph.values import encode, message_fields, message_from
from protolink_bus.llm import Attachment, ChatMessage, ToolCall

NATIVE = "langgraph"
_SAVED = "langgraph_saved"
_ROLES: dict[str, Any] = {"ai": "assistant", "tool": "tool", "system": "system"}
_TYPES = {"user": "human", "assistant": "ai", "tool": "tool", "system": "system"}
_NO_RESULT = "The task ended before this call had a result. It may have run."


def to_chat(message: lc.BaseMessage) -> ChatMessage:
    """`native` gets only the fields that the rest of the message does not say."""
    message = lc.message_chunk_to_message(message)
    chat = ChatMessage(_ROLES.get(message.type, "user"), str(message.text))
    if isinstance(message, lc.AIMessage) and message.tool_calls:
        chat.tool_calls = [
            ToolCall(each["id"] or "", each["name"], encode(each["args"])) for each in message.tool_calls
        ]
    if isinstance(message, lc.ToolMessage):
        chat.call_id, chat.name, chat.is_error = message.tool_call_id, message.name, message.status == "error"
    said = _fields(chat)
    if native := {name: each for name, each in message_fields(message).items() if said.get(name) != each}:
        chat.native = {NATIVE: native}
    return chat


def from_chat(chat: ChatMessage) -> lc.BaseMessage:
    return message_from(_fields(chat) | (chat.native or {}).get(NATIVE, {}))


def _fields(chat: ChatMessage) -> dict[str, Any]:
    fields: dict[str, Any] = {"type": _TYPES[chat.role], "content": chat.content}
    if chat.attachments:
        fields["content"] = [{"type": "text", "text": chat.content}, *map(_block, chat.attachments)]
    if chat.tool_calls:
        fields["tool_calls"] = [
            {"name": each.name, "args": each.args, "id": each.id, "type": "tool_call"} for each in chat.tool_calls
        ]
    if chat.role == "tool":
        fields |= {"tool_call_id": chat.call_id, "name": chat.name, "status": "error" if chat.is_error else "success"}
    return fields


def _block(file: Attachment) -> dict[str, Any]:
    kind = file.media_type.partition("/")[0]
    block: dict[str, Any] = {"type": kind if kind in ("image", "audio", "video") else "file"}
    if block["type"] == "file":
        block["extras"] = {"filename": file.filename or "file"}
    source = {"url": file.url} if file.url else {"base64": base64.b64encode(file.data or b"").decode()}
    return {**block, **source, "mime_type": file.media_type}


def identified(messages: Any, ids: Iterator[str]) -> list[lc.BaseMessage]:
    """Whatever `add_messages` takes, as messages that need no random id from it."""
    found = lc.convert_to_messages(messages if isinstance(messages, list) else [messages])
    return [each if each.id else each.model_copy(update={"id": next(ids)}) for each in found]


def turn_of(
    messages: list[lc.BaseMessage], calls: list[tuple[lc.ToolCall, list[lc.ToolMessage]]], is_whole: bool
) -> list[ChatMessage]:
    """Each tool call is followed by one result. A turn that was cut short gets the calls that its state lacks."""
    asked = {call["id"] for each in messages for call in getattr(each, "tool_calls", ())}
    lacking = {} if is_whole else {call["id"]: call for call, _ in calls if call["id"] not in asked}
    late = {call["id"]: results[0] for call, results in calls if results}
    said = [to_chat(each) for each in (*messages, *(lc.AIMessage("", tool_calls=[each]) for each in lacking.values()))]
    turn = []
    for position, message in enumerate(said):
        if message.role != "tool":
            turn.append(message)
        for call in message.tool_calls:
            result = next((each for each in said[position:] if each.call_id == call.id), None)
            missing = lc.ToolMessage(_NO_RESULT, tool_call_id=call.id, name=call.name, status="error")
            turn.append(result or to_chat(late.get(call.id, missing)))
    return turn


def mark_saved(turn: list[ChatMessage]) -> None:
    """Note that the user's checkpointer has the conversation up to here."""
    if turn:
        turn[-1].native = {**(turn[-1].native or {}), _SAVED: True}


def unsaved(past: list[ChatMessage]) -> list[ChatMessage]:
    """The turns that have failed or were cancelled since the user's checkpointer was last written."""
    ends = [position + 1 for position, each in enumerate(past) if each.native and _SAVED in each.native]
    return past[max(ends, default=0) :]


def tool_message(result: Any, name: str, call_id: str | None, status: str = "success") -> lc.ToolMessage:
    content: Any = msg_content_output(result)
    return lc.ToolMessage(content, tool_call_id=call_id, name=name, status=status)
