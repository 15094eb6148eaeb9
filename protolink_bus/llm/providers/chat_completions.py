"""The chat-completions format: messages out, chunks in."""

from typing import Any

from protolink_bus.llm.chat import Attachment, ChatMessage
from protolink_bus.llm.lenient_json import dump
from protolink_bus.llm.parser import CUT_OFF
from protolink_bus.llm.providers.calls import Piece, assemble, restated
from protolink_bus.llm.providers.draft import BAD_CALL, Draft
from protolink_bus.llm.providers.history import as_base64, as_url, cannot_take

Json = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text", "reasoning_opaque")
"""Where servers put their reasoning as text."""
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}


def write_message(message: ChatMessage, provider: str) -> Json:
    if message.role == "tool":
        return {"role": "tool", "tool_call_id": message.call_id, "content": result_text(message)}
    written: Json = {"role": message.role, "content": message.content}
    if message.attachments:
        text = [{"type": "text", "text": message.content}] if message.content else []
        written["content"] = text + [_part(attachment, provider) for attachment in message.attachments]
    if message.tool_calls:
        written["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": dump(call.args)}}
            for call in message.tool_calls
        ]
    return written


def result_text(message: ChatMessage) -> str:
    """A tool's result, for an API that has no flag for failure."""
    return f"Error: {message.content}" if message.is_error else message.content


def _part(file: Attachment, provider: str) -> Json:
    if file.media_type.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": as_url(file)}}
    if file.data is None:
        raise cannot_take(provider, file)
    if audio := _AUDIO_FORMATS.get(file.media_type):
        return {"type": "input_audio", "input_audio": {"data": as_base64(file), "format": audio}}
    return {"type": "file", "file": {"filename": file.filename or "file", "file_data": as_url(file)}}


class ChunkReader:
    """Assembles a reply by hand: the SDK's accumulator fails on servers that repeat or omit a call's index."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[Json] = []
        self._extra: Json | None = None
        self._pieces: list[Piece] = []
        self._chunks = self._endings = 0
        self._has_deltas = self._has_just_ended = False
        self._whole: Json = {}
        """The newest `message`, which repeats or replaces the deltas."""

    def read(self, chunk: Json) -> None:
        self._chunks += 1
        if usage := chunk.get("usage") or (chunk.get("x_groq") or {}).get("usage"):
            self._read_usage(usage)
        for choice in filter(None, (chunk.get("choices") or ())[:1]):
            self._endings += self._has_just_ended
            self._has_just_ended = bool(choice.get("finish_reason"))
            self._read_reason(choice.get("finish_reason") or "")
            self._has_deltas |= choice.get("delta") is not None
            if not self._has_deltas:
                self._read_delta(choice.get("message") or {}, may_repeat=self.draft.stopped)
                continue
            self._read_delta(choice.get("delta") or {})
            if (whole := choice.get("message")) and (self.draft.stopped or not choice.get("delta")):
                self._whole = whole

    def finish(self) -> None:
        draft, whole = self.draft, self._whole
        draft.restate(_text(whole))
        draft.refusal = draft.refusal or whole.get("refusal") or draft.refusal
        closing = assemble(self._calls_in(whole), draft.tools)
        draft.calls = restated(assemble(self._pieces, draft.tools), closing)
        state: Json = {name: "".join(parts) for name, parts in self._reasoning.items()}
        state |= {"reasoning_details": self._details, "extra_content": self._extra}
        for name in *REASONING_FIELDS, "reasoning_details", "extra_content":
            if value := state.get(name) or whole.get(name):
                draft.native[name] = value
        if "reasoning_details" in draft.native:  # they hold the same text
            draft.native.pop("reasoning", None)
        if any(call.extra for call in draft.calls):
            draft.native["signatures"] = [call.extra for call in draft.calls]

    def _read_usage(self, usage: Json) -> None:
        meter, details = self.draft.meter, usage.get("prompt_tokens_details") or {}
        meter.input_tokens = usage.get("prompt_tokens") or 0
        # Some providers leave reasoning out of the completion tokens, but not out of the total.
        total = usage.get("total_tokens") or 0
        meter.output_tokens = max(usage.get("completion_tokens") or 0, total - meter.input_tokens)
        meter.cached_tokens = details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0
        meter.cache_write_tokens = details.get("cache_write_tokens") or 0

    def _read_reason(self, reason: str) -> None:
        draft = self.draft
        if reason and reason not in ("error", "abort", "insufficient_system_resource"):
            draft.stopped = True
            if reason in ("length", "model_length"):
                draft.problem = CUT_OFF
            elif "MALFORMED_FUNCTION_CALL" in reason:
                draft.problem = BAD_CALL
            elif reason.startswith("content_filter"):
                draft.refusal = draft.refusal or "its content filter stopped the reply"

    def _read_delta(self, delta: Json, *, may_repeat: bool = False) -> None:
        draft, text = self.draft, _text(delta)
        if may_repeat and text.startswith("".join(draft.texts)):
            draft.restate(text)
        else:
            draft.write(text)
        if refusal := delta.get("refusal"):
            draft.refusal = (draft.refusal or "") + refusal
        thoughts = {name: delta[name] for name in REASONING_FIELDS if delta.get(name) and type(delta[name]) is str}
        for name, thought in thoughts.items():
            self._reasoning.setdefault(name, []).append(thought)
        draft.count(next(iter(thoughts.values()), ""))
        for detail in delta.get("reasoning_details") or ():
            self._read_reasoning_detail(detail)
        self._extra = delta.get("extra_content") or self._extra
        for piece in self._calls_in(delta):
            piece.telling = self._endings
            self._pieces.append(piece)
            draft.count(piece.arguments)

    def _read_reasoning_detail(self, detail: Json) -> None:
        """OpenRouter streams a block in pieces, and wants it back whole, with the signature from its last piece."""
        last = self._details[-1] if self._details else {}
        key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail.get("type", ""))
        if key and all(last.get(field) == detail.get(field) for field in ("type", "index")):
            text = (last.get(key) or "") + (detail.get(key) or "")
            last.update({field: value for field, value in detail.items() if value}, **{key: text})
        else:
            self._details.append(detail)

    def _calls_in(self, delta: Json) -> list[Piece]:
        return [read_piece(each, each.get("index"), self._chunks) for each in delta.get("tool_calls") or () if each]


def read_piece(call: Json, index: Any, event: int) -> Piece:
    function = call.get("function") or {}
    name, arguments = function.get("name"), function.get("arguments")
    return Piece(index, call.get("id"), name, arguments, call.get("extra_content"), event)


def _text(delta: Json) -> str:
    content = delta.get("content") or ""
    if isinstance(content, list):  # Mistral's reasoning models send typed parts.
        return "".join(part["text"] for part in content if part["type"] == "text")
    return content
