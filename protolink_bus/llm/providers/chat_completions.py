"""The chat-completions format: messages out, chunks in."""

from typing import Any

from protolink_bus.llm.chat import Attachment, ChatMessage
from protolink_bus.llm.lenient_json import dump
from protolink_bus.llm.parser import CUT_OFF
from protolink_bus.llm.providers.draft import BAD_CALL, Draft, DraftCall
from protolink_bus.llm.providers.history import as_base64, as_url, cannot_take

Json = dict[str, Any]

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
        self.reasoning: list[str] = []
        self.reasoning_details: list[Json] = []
        self.call_extras: dict[int, Json] = {}
        self._places: dict[int | None, int] = {}

    def read(self, chunk: Json) -> None:
        draft = self.draft
        if usage := chunk.get("usage") or chunk.get("x_groq", {}).get("usage"):
            draft.input_tokens = usage.get("prompt_tokens") or 0
            # Some providers leave reasoning out of the completion tokens, but not out of the total.
            total = usage.get("total_tokens") or 0
            draft.output_tokens = max(usage.get("completion_tokens") or 0, total - draft.input_tokens)
            draft.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        for choice in (chunk.get("choices") or ())[:1]:
            self._read_delta(choice.get("delta") or choice.get("message") or {}, whole="message" in choice)
            reason = choice.get("finish_reason")
            if reason and reason not in ("error", "abort", "insufficient_system_resource"):
                draft.stopped = True
                if reason in ("length", "model_length"):
                    draft.problem = CUT_OFF
                elif "MALFORMED_FUNCTION_CALL" in reason:
                    draft.problem = BAD_CALL
                elif reason.startswith("content_filter"):
                    draft.refusal = draft.refusal or "its content filter stopped the reply"

    def _read_delta(self, delta: Json, *, whole: bool) -> None:
        content = delta.get("content")
        if isinstance(content, list):  # Mistral's reasoning models send typed parts.
            content = "".join(part["text"] for part in content if part["type"] == "text")
        self.draft.write(content)
        if refusal := delta.get("refusal"):
            self.draft.refusal = (self.draft.refusal or "") + refusal
        if reasoning := delta.get("reasoning_content"):
            self.reasoning.append(reasoning)
        for detail in delta.get("reasoning_details") or ():
            self._read_reasoning_detail(detail)
        for fragment in delta.get("tool_calls") or ():
            if whole:
                self._places.clear()
            self._read_call(fragment)

    def _read_reasoning_detail(self, detail: Json) -> None:
        """OpenRouter streams a block in pieces, and wants it back whole, with the signature from its last piece."""
        last = self.reasoning_details[-1] if self.reasoning_details else {}
        key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail.get("type", ""))
        if key and all(last.get(field) == detail.get(field) for field in ("type", "index")):
            text = (last.get(key) or "") + (detail.get(key) or "")
            last.update({field: value for field, value in detail.items() if value}, **{key: text})
        else:
            self.reasoning_details.append(detail)

    def _read_call(self, fragment: Json) -> None:
        calls, index, function = self.draft.calls, fragment.get("index"), fragment.get("function") or {}
        call_id, name, arguments = fragment.get("id") or "", function.get("name") or "", function.get("arguments")
        place = self._places.get(index)
        # A new id starts a new call. With no ids, so does a second name.
        if place is None or (call_id != calls[place].id if call_id else name and not calls[place].id):
            place = self._places[index] = len(calls)
            calls.append(DraftCall(call_id, name))
        calls[place].name = calls[place].name or name
        if arguments:
            calls[place].fragments.append(arguments if isinstance(arguments, str) else dump(arguments))
        if extra := fragment.get("extra_content"):
            self.call_extras[place] = extra
