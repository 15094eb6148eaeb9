"""Anthropic's Messages API."""

import hashlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import msgspec

from protolink_bus.llm.chat import Attachment, ChatMessage, Meter, Request
from protolink_bus.llm.lenient_json import load_object
from protolink_bus.llm.parser import CUT_OFF
from protolink_bus.llm.providers.calls import Piece, assemble
from protolink_bus.llm.providers.draft import BAD_CALL, Draft
from protolink_bus.llm.providers.history import as_base64, cannot_take
from protolink_bus.llm.providers.remote import Json, RemoteLLM, Service

_PROBLEMS = {
    "max_tokens": CUT_OFF,
    "model_context_window_exceeded": CUT_OFF,
    "schema_enforcement_failed": BAD_CALL,
    "pause_turn": "Your turn was paused before its end. Go on, and give the whole answer.",
}
_DELTA_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "signature_delta": "signature"}
_CACHE = {"type": "ephemeral"}


class AnthropicLLM(RemoteLLM):
    """Claude, with prompt caching on."""

    provider = sdk = "anthropic"
    _cache_rates = (0.1, 1.25)
    service = Service(
        "https://api.anthropic.com", ("ANTHROPIC_API_KEY",), "claude-sonnet-5-6", 200_000, "ANTHROPIC_BASE_URL"
    )

    def _tidy_url(self, url: str) -> str:
        return url.removesuffix("/v1")

    def _connect(self) -> Any:
        import anthropic

        return anthropic.AsyncAnthropic(**self._sdk_options(anthropic, "ANTHROPIC_CUSTOM_HEADERS"))

    def _events(self, client: Any, body: Json) -> AsyncGenerator[Json]:
        import anthropic

        body = body if self._client is None else _cached_by_block(body)
        return self._post(client, anthropic.AsyncStream[object], "/v1/messages", body, aiter, {})

    def _body(self, request: Request) -> Json:
        turns: list[Json] = []
        body: Json = {"max_tokens": 16384, "cache_control": _CACHE, **self.model_params}
        body |= {"model": self.model, "messages": turns, "stream": True}
        if request.tools:
            body["tools"] = self._with_own_tools(
                [{"name": t.name, "description": t.description, "input_schema": t.parameters} for t in request.tools]
            )
        if request.output_schema is not None and (schema := _strict_schema(request.output_schema)):
            wanted = {"type": "json_schema", "schema": schema}
            body["output_config"] = {**body.get("output_config", {}), "format": wanted}

        prefix = _Prefix(body)
        for message in request.messages:
            if message.role == "system":
                body["system"] = message.content
            elif message.role == "assistant":
                native = self._native(message)
                unchanged = native and native["prefix"] == prefix.digest()
                turns.append({"role": "assistant", "content": _said(message, native["blocks"] if unchanged else None)})
            elif turns and turns[-1]["role"] == "user":
                turns[-1]["content"] += _heard(message)
            else:
                turns.append({"role": "user", "content": _heard(message)})
        return body

    async def _read(self, events: AsyncIterator[Json], body: Json, draft: Draft) -> None:
        blocks: dict[int, Json] = {}
        parts: dict[tuple[int, str], list[str]] = {}
        pieces: list[Piece] = []
        usage: dict[str, int] = {}
        starts = telling = 0

        def begin(index: int, block: Json) -> None:
            nonlocal telling
            if telling != starts and index in blocks:  # a second message, in place of the first
                if not draft.stopped:  # it was given up, and its calls may come again in other words
                    pieces.clear()
                blocks.clear()
                parts.clear()
                draft.begin_again()
            blocks[index], telling = block, starts
            if block["type"] == "tool_use":
                given = block.get("input") or None
                pieces.append(Piece(index, block.get("id"), block.get("name"), given, telling=telling))
            draft.write(block.get("text"))

        async for event in events:
            match event.get("type"):
                case "content_block_delta":
                    delta, index = event["delta"], event["index"]
                    if field := _DELTA_FIELDS.get(delta["type"]):
                        parts.setdefault((index, field), []).append(delta[field])
                        draft.write(delta.get("text"))
                    elif delta["type"] == "input_json_delta" and blocks[index]["type"] == "tool_use":
                        pieces.append(Piece(index, arguments=delta["partial_json"]))
                    elif delta["type"] == "input_json_delta":  # of a tool that the server runs itself
                        parts.setdefault((index, "input"), []).append(delta["partial_json"])
                    draft.count(delta.get("thinking") or delta.get("partial_json"))
                case "content_block_start":
                    begin(event["index"], event["content_block"])
                case "message_start" | "message_delta" | "message_stop" | "message":
                    message = event.get("message", event)  # a server that does not stream sends it bare
                    starts += event["type"] == "message_start"
                    if not blocks and message.get("stop_reason"):
                        for index, block in enumerate(message.get("content") or ()):
                            begin(index, block)
                    usage |= {name: count for name, count in (message.get("usage") or {}).items() if count}
                    _read_usage(usage, draft.meter)
                    _read_stop(event.get("delta") or message, draft)

        draft.calls = assemble(pieces, draft.tools)
        for (index, field), texts in parts.items():
            block, text = blocks.setdefault(index, {"type": field}), "".join(texts)
            block[field] = load_object(text) or {} if field == "input" else (block.get(field) or "") + text
        if any(block["type"] not in ("text", "tool_use") for block in blocks.values()):
            # Of a call only the place is kept here. The message has the call itself.
            layout = [{"type": "tool_use"} if block["type"] == "tool_use" else block for block in blocks.values()]
            draft.native = {"prefix": _Prefix(body).digest(), "blocks": layout}


class _Prefix:
    """A running digest of a request's system prompt, tools and turns so far.

    Some models bind a thinking block to all of those, and refuse it after any change, such as a new tool or a
    compacted history. So a block goes back only behind the prefix that it was made behind.
    """

    def __init__(self, body: Json) -> None:
        self._body = body
        self._hash = hashlib.sha256()
        self._seen = 0

    def digest(self) -> str:
        turns = self._body["messages"]
        head = [] if self._seen else [self._body.get("system"), self._body.get("tools")]
        for part in head + turns[self._seen :]:
            self._hash.update(msgspec.json.encode(part, order="sorted"))
        self._seen = len(turns)
        return self._hash.hexdigest()[:32]


def _cached_by_block(body: Json) -> Json:
    """The same with `cache_control` on its last block, where every cloud's version of the API takes it."""
    body = dict(body)
    if (control := body.pop("cache_control")) and body["messages"]:
        *turns, last = body["messages"]
        *blocks, block = last["content"]
        body["messages"] = [*turns, last | {"content": [*blocks, block | {"cache_control": control}]}]
    return body


def _read_usage(usage: dict[str, int], meter: Meter) -> None:
    meter.cached_tokens = usage.get("cache_read_input_tokens", 0)
    meter.cache_write_tokens = usage.get("cache_creation_input_tokens", 0)
    meter.input_tokens = usage.get("input_tokens", 0) + meter.cached_tokens + meter.cache_write_tokens
    meter.output_tokens = usage.get("output_tokens", 0)


def _read_stop(delta: Json, draft: Draft) -> None:
    if reason := delta.get("stop_reason"):
        draft.stopped, draft.problem = True, _PROBLEMS.get(reason)
        if reason == "refusal":
            draft.refusal = (delta.get("stop_details") or {}).get("explanation") or ""


def _said(message: ChatMessage, original: list[Json] | None) -> list[Json]:
    calls = ({"type": "tool_use", "id": call.id, "name": call.name, "input": call.args} for call in message.tool_calls)
    layout = original or [{"type": "text", "text": message.content}]
    blocks: list[Json | None] = [next(calls, None) if block["type"] == "tool_use" else block for block in layout]
    return [block for block in blocks if block and block.get("text", "-").strip()] + list(calls)


def _heard(message: ChatMessage) -> list[Json]:
    if message.role == "tool":
        failed = {"is_error": True} if message.is_error else {}
        return [{"type": "tool_result", "tool_use_id": message.call_id, "content": message.content, **failed}]
    text = [{"type": "text", "text": message.content}] if message.content.strip() else []
    return [_part(file) for file in message.attachments] + text


def _part(file: Attachment) -> Json:
    is_image = file.media_type.startswith("image/")
    if not is_image and file.media_type != "application/pdf":
        raise cannot_take("anthropic", file)
    inline = {"type": "base64", "media_type": file.media_type, "data": as_base64(file)}
    return {
        "type": "image" if is_image else "document",
        "source": {"type": "url", "url": file.url} if file.url else inline,
    }


def _strict_schema(schema: Json) -> Json | None:
    """The schema in the subset that the API enforces, or None if that would change which answers are possible."""
    import anthropic

    try:
        return None if _has_free_keys(schema) else anthropic.transform_schema(schema)
    except (ValueError, TypeError):
        return None


def _has_free_keys(schema: Any) -> bool:
    """The subset closes every object, which would force a map to be empty."""
    if isinstance(schema, list):
        return any(map(_has_free_keys, schema))
    if not isinstance(schema, dict):
        return False
    is_object = "object" in str(schema.get("type")) and not isinstance(schema["type"], dict)
    is_open = schema.get("additionalProperties") or schema.get("patternProperties") or "properties" not in schema
    return bool(is_object and is_open) or any(map(_has_free_keys, schema.values()))
