"""Between the SDK's items and our messages, which keep the items beside what people read."""

import base64
import json
from collections.abc import Sequence
from typing import Any

import msgspec
from agents import ModelResponse, Usage
from openai.types.responses import Response

from protolink_bus.llm import Attachment, ChatMessage, Reply, ToolCall

NATIVE = "openai_agents"
Item = dict[str, Any]


def native_of(message: ChatMessage) -> dict[str, Any]:
    found: dict[str, Any] = (message.native or {}).get(NATIVE, {})
    return found


def last_speaker(past: Sequence[ChatMessage]) -> str | None:
    return next((name for each in reversed(past) if (name := native_of(each).get("agent"))), None)


def parse_arguments(text: str) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(text.strip() or "{}", type=dict)
    except (ValueError, RecursionError):
        return None


def as_reply(response: ModelResponse) -> Reply:
    items = [
        each.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False) for each in response.output
    ]
    texts = _texts(items)
    content = "".join(each.get("text") or "" for each in texts)
    if len(texts) == 1:
        texts[0].pop("text", None)
    calls = [
        ToolCall(each["call_id"], each["name"], parse_arguments(each.get("arguments") or "") or {})
        for each in items
        if each.get("type") == "function_call"
    ]
    usage = response.usage
    more = {
        "id": response.response_id,
        "end_turn": response.end_turn,
        "checkpoint_reason": response.checkpoint_reason,
        "reasoning_tokens": usage.output_tokens_details.reasoning_tokens or None,
    }
    native = {"items": items, **{name: value for name, value in more.items() if value is not None}}
    return Reply(
        ChatMessage("assistant", content, tool_calls=calls or (), native={NATIVE: native}),
        usage.input_tokens,
        usage.output_tokens,
        cached_tokens=usage.input_tokens_details.cached_tokens or 0,
        cache_write_tokens=getattr(usage.input_tokens_details, "cache_write_tokens", 0) or 0,
    )


def as_response(reply: Reply) -> ModelResponse:
    native = native_of(reply.message)
    response = _output_of(reply.message)
    response.usage, response.response_id = Usage(requests=1, **usage_of(reply)), native.get("id")
    response.end_turn, response.checkpoint_reason = native.get("end_turn"), native.get("checkpoint_reason")
    return response


def usage_of(reply: Reply) -> dict[str, Any]:
    return {
        "input_tokens": reply.input_tokens,
        "output_tokens": reply.output_tokens,
        "total_tokens": reply.input_tokens + reply.output_tokens,
        "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": reply.cache_write_tokens},
        "output_tokens_details": {"reasoning_tokens": native_of(reply.message).get("reasoning_tokens", 0)},
    }


def _output_of(message: ChatMessage) -> ModelResponse:
    items = msgspec.to_builtins(native_of(message)["items"])  # a copy
    for part in _texts(items):
        part.setdefault("text", message.content)
    response = ModelResponse([], Usage(), None)
    response.output = Response.model_construct(output=items).output  # as lenient as the client is with a server
    return response


def _texts(items: list[Item]) -> list[Item]:
    parts = (part for each in items if each.get("type") == "message" for part in each.get("content") or ())
    return [part for part in parts if part.get("type") == "output_text"]


def as_input(said: Sequence[ChatMessage]) -> str | list[Any]:
    """A lone prompt stays text, which is what guardrails are mostly written for."""
    if len(said) == 1 and not said[0].attachments:
        return said[0].content
    return [item for message in said for item in _items(message)]


def _items(message: ChatMessage) -> list[Any]:
    native = native_of(message)
    if message.role == "tool":
        result = {"type": "function_call_output", "call_id": message.call_id, "output": message.content}
        return [result | native.get("result", {})]
    if "items" in native:
        # A hosted server's request for approval was answered in its own turn, and the answer is not kept.
        items: list[Any] = _output_of(message).to_input_items()
        kept = (each for each in items if each.get("type") != "mcp_approval_request")
        return [{name: value for name, value in each.items() if name != "approval_request_id"} for each in kept]
    if message.attachments:
        content = [{"type": "input_text", "text": message.content}, *map(_file, message.attachments)]
        return [{"role": message.role, "content": content}]
    calls = [
        {"type": "function_call", "call_id": each.id, "name": each.name, "arguments": json.dumps(each.args)}
        for each in message.tool_calls
    ]
    return calls if calls and not message.content else [{"role": message.role, "content": message.content}, *calls]


def _file(file: Attachment) -> Item:
    url = file.url or f"data:{file.media_type};base64,{base64.b64encode(file.data or b'').decode()}"
    if file.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    if file.url:
        return {"type": "input_file", "file_url": url}
    return {"type": "input_file", "file_data": url, "filename": file.filename or "file"}
