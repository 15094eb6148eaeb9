"""The framework's messages as `ChatMessage`s, and back. `native` holds only what a message does not show."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_ai.messages import (
    AudioUrl,
    BinaryContent,
    DocumentUrl,
    FileUrl,
    ImageUrl,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    RetryFeedbackPart,
    TextPart,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
    VideoUrl,
)

from protolink_bus.llm import Attachment, ChatMessage, ToolCall

NATIVE = "pydantic_ai"
NO_RESULT = "The call has no result: its task ended first. It may or may not have had its effect."
_EARLIER = "earlier"
"""The run id of messages that no run of the framework has made."""
_LINKS: dict[str, type[FileUrl]] = {"image": ImageUrl, "audio": AudioUrl, "video": VideoUrl}
_LOGIN = re.compile(r"(?<=://)[^/]*@|\?.*")

Json = dict[str, Any]


def _dump(message: ModelMessage) -> Json:
    dumped = _without_nulls(ModelMessagesTypeAdapter.dump_python([message], mode="json")[0])
    dumped["parts"] = [_without_nulls(part) for part in dumped["parts"]]
    return dumped


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None or name == "content"}


def _load(fields: Json) -> Any:
    return ModelMessagesTypeAdapter.validate_python([fields])[0]


def _compact(args: Json) -> str:
    return json.dumps(args, separators=(",", ":"), ensure_ascii=False)


def from_response(response: ModelResponse) -> ChatMessage:
    native, texts, calls = _dump(response), [], []
    native["usage"] = {name: value for name, value in native["usage"].items() if value}
    if url := native.get("provider_url"):
        native["provider_url"] = _LOGIN.sub("", url)
    for part in native["parts"]:
        if part["part_kind"] == "text":
            texts.append(part.pop("content"))
            part["length"] = len(texts[-1])
        elif part["part_kind"] == "tool-call":
            calls.append(ToolCall(part["tool_call_id"], part["tool_name"], _arguments(part.get("args"))))
            if part.get("args") == _compact(calls[-1].args):
                part["args"] = True
    return ChatMessage("assistant", "".join(texts), tool_calls=calls or (), native={NATIVE: native})


def _arguments(raw: Json | str | None) -> Json:
    try:
        args = json.loads(raw or "{}") if isinstance(raw, str | None) else raw
    except ValueError:
        args = None
    return args if isinstance(args, dict) else {"INVALID_JSON": raw}


def to_response(message: ChatMessage) -> ModelResponse:
    native = (message.native or {}).get(NATIVE) or _plain_response(message)
    parts, start = [], 0
    calls = iter(message.tool_calls)
    for part in map(dict, native["parts"]):
        if part["part_kind"] == "text":
            end = start + part.pop("length")
            part["content"], start = message.content[start:end], end
        elif part["part_kind"] == "tool-call":
            call = next(calls)
            if part.get("args") is True:
                part["args"] = _compact(call.args)
        parts.append(part)
    response: ModelResponse = _load({**native, "parts": parts})
    return response


def _plain_response(message: ChatMessage) -> Json:
    parts: list[Json] = [{"part_kind": TextPart.part_kind, "length": len(message.content)}] if message.content else []
    for call in message.tool_calls:
        parts.append({"part_kind": "tool-call", "tool_name": call.name, "tool_call_id": call.id, "args": call.args})
    return {"kind": "response", "run_id": _EARLIER, "parts": parts}


def user_content(message: ChatMessage) -> str | list[UserContent]:
    if not message.attachments:
        return message.content
    return [*filter(None, [message.content]), *map(_file, message.attachments)]


def _file(file: Attachment) -> UserContent:
    if file.url is None:
        return BinaryContent.narrow_type(BinaryContent(file.data or b"", media_type=file.media_type))
    link: Any = _LINKS.get(file.media_type.partition("/")[0], DocumentUrl)
    made: UserContent = link(file.url, media_type=file.media_type)
    return made


def _from_request(request: ModelRequest) -> list[ChatMessage]:
    """A message for each part that people read. The others, such as system prompts, ride along with the next."""
    native = _dump(request)
    native.pop("instructions", None)  # each run makes its own
    messages: list[ChatMessage] = []
    parts: list[Json] = []
    for part, dumped in zip(request.parts, native.pop("parts"), strict=True):
        parts.append(dumped)
        if message := _readable(part, dumped):
            message.native, parts = {NATIVE: {"parts": parts}}, []
            messages.append(message)
    if parts and not messages:
        messages.append(ChatMessage("system", native={NATIVE: {"parts": []}}))
    if messages and messages[0].native and messages[-1].native:
        messages[-1].native[NATIVE]["parts"] += parts
        messages[0].native[NATIVE] |= native
    return messages


def _readable(part: object, dumped: Json) -> ChatMessage | None:
    """Takes from `dumped` what the message shows."""
    if isinstance(part, ToolReturnPart):
        text, is_error = part.model_response_str(wrap_if_error=False), part.outcome != "success"
        message = ChatMessage("tool", text, call_id=part.tool_call_id, name=part.tool_name, is_error=is_error)
    elif isinstance(part, UserPromptPart):
        items = [part.content] if isinstance(part.content, str) else part.content
        files = [Attachment(each.media_type, each.data) for each in items if isinstance(each, BinaryContent)]
        message = ChatMessage("user", "\n\n".join(each for each in items if isinstance(each, str)), files or ())
    elif isinstance(part, RetryFeedbackPart):
        return ChatMessage("user", part.model_response(), is_error=True)
    else:
        return None
    if part.content == user_content(message):
        del dumped["content"]
        dumped["is_shown"] = True
    return message


def _request_parts(message: ChatMessage) -> Iterator[Any]:
    if native := (message.native or {}).get(NATIVE):
        for part in map(dict, native["parts"]):
            is_shown = part.pop("is_shown", False)
            for loaded in _load({"kind": "request", "parts": [{"content": ""} | part if is_shown else part]}).parts:
                if is_shown:
                    loaded.content = user_content(message)
                yield loaded
    elif message.role == "tool":
        outcome: Any = "failed" if message.is_error else "success"
        yield ToolReturnPart(message.name or "tool", message.content, message.call_id or "", outcome=outcome)
    else:  # a summary too, which as a system prompt would take the place of the agent's own
        yield UserPromptPart(user_content(message))


def to_history(messages: Sequence[ChatMessage]) -> list[ModelMessage]:
    history: list[ModelMessage] = []
    for message in messages:
        if message.role == "assistant":
            history.append(to_response(message))
            continue
        native = (message.native or {}).get(NATIVE, {})
        if "kind" in native or not (history and isinstance(history[-1], ModelRequest)):
            history.append(_load({"kind": "request", "run_id": _EARLIER, **native, "parts": []}))
        history[-1].parts = [*history[-1].parts, *_request_parts(message)]
    return history


def to_turn(history: Sequence[ModelMessage]) -> list[ChatMessage]:
    """Every tool call gets a result, or no model would take the conversation again."""
    turn: list[ChatMessage] = []
    for message in history:
        if isinstance(message, ModelRequest):
            turn += _from_request(message)
        elif message.parts:
            turn.append(from_response(message))
    whole: list[ChatMessage] = []
    unanswered: dict[str | None, ToolCall] = {}
    for each in [*turn, ChatMessage("user")]:
        if each.role == "tool":
            unanswered.pop(each.call_id, None)
        else:
            whole += [ChatMessage("tool", NO_RESULT, call_id=id, name=call.name) for id, call in unanswered.items()]
            unanswered = {call.id: call for call in each.tool_calls}
        whole.append(each)
    return whole[:-1]
