"""OpenAI, through the Responses API: its reasoning models take no tools on chat completions."""

import hashlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any
from urllib.parse import urlsplit

from protolink_bus.llm.chat import Attachment, ChatMessage, Request
from protolink_bus.llm.lenient_json import dump
from protolink_bus.llm.parser import CUT_OFF
from protolink_bus.llm.providers.calls import DraftCall, Piece, assemble, restated
from protolink_bus.llm.providers.chat_completions import result_text
from protolink_bus.llm.providers.draft import Draft
from protolink_bus.llm.providers.history import as_url
from protolink_bus.llm.providers.remote import Json, RemoteLLM, Service


class OpenAISDKLLM(RemoteLLM):
    """A model reached through the openai SDK, at `path` under the base URL."""

    path: str
    sdk = "openai"

    def _tidy_url(self, url: str) -> str:
        """A bare host gets the provider's usual path."""
        return url if urlsplit(url).path else url + urlsplit(self.service.url or "/v1").path

    def _connect(self) -> Any:
        import openai

        options = self._sdk_options(openai, "OPENAI_CUSTOM_HEADERS", "OpenAI-Organization", "OpenAI-Project")
        return openai.AsyncOpenAI(**options)

    def _events(self, client: Any, body: Json) -> AsyncGenerator[Json]:
        import openai

        # By default the SDK would send an admin key, if it has one.
        options = {"security": {"bearer_auth": True}}
        return self._post(client, openai.AsyncStream[object], self.path, body, _read_events, options)


async def _read_events(stream: Any) -> AsyncGenerator[Any]:
    """The SDK's own reader fails on an event with no data."""
    import httpx2

    stream.response.headers["content-type"] = "text/event-stream"  # which not every server says
    async for event in httpx2.EventSource(stream.response, max_event_size=None):
        if event.data.startswith("[DONE]"):
            return
        if event.data.strip():
            yield json.loads(event.data)


class OpenAILLM(OpenAISDKLLM):
    """OpenAI's models. OpenAI stores nothing: reasoning comes back encrypted, and travels with the conversation."""

    provider = "openai"
    path = "/responses"
    service = Service("https://api.openai.com/v1", ("OPENAI_API_KEY",), "gpt-5.4-mini", 128_000, "OPENAI_BASE_URL")

    def _body(self, request: Request) -> Json:
        items = [item for message in request.messages for item in self._items(message)]
        body: Json = {"store": False}
        if items and items[0].get("role") == "system":
            body["prompt_cache_key"] = hashlib.sha256(dump(items[0]).encode()).hexdigest()[:32]
        body |= self._params("max_output_tokens") | {"model": self.model, "input": items, "stream": True}
        # Strict mode refuses optional arguments and free-form objects. The runtime validates both anyway.
        if request.tools:
            specs = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in request.tools]
            body["tools"] = self._with_own_tools([{"type": "function", **spec, "strict": False} for spec in specs])
        if request.output_schema is not None and request.output_schema.get("type") == "object":
            wanted = {"type": "json_schema", "name": "answer", "schema": request.output_schema, "strict": False}
            body["text"] = {**body.get("text", {}), "format": wanted}
        return body

    def _items(self, message: ChatMessage) -> Iterator[Json]:
        if message.role == "tool":
            yield {"type": "function_call_output", "call_id": message.call_id, "output": result_text(message)}
            return
        calls = (
            {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": dump(call.args)}
            for call in message.tool_calls
        )
        if items := self._native(message).get("items"):
            for item in items:
                if item["type"] != "function_call":
                    yield item
                elif call := next(calls, None):
                    yield item | call
        elif message.attachments:
            text = [{"type": "input_text", "text": message.content}] if message.content else []
            yield {"role": message.role, "content": text + [_part(file) for file in message.attachments]}
        elif message.content:
            yield {"role": message.role, "content": message.content}
        yield from calls

    async def _read(self, events: AsyncIterator[Json], body: Json, draft: Draft) -> None:
        pieces: list[Piece] = []
        done: list[tuple[Any, Json]] = []
        closing: list[Json] = []
        async for event in events:
            index = event.get("output_index")
            match event.get("type"):
                case "response.created" if not draft.stopped:  # what came before it was given up
                    pieces, done = [], []
                    draft.begin_again()
                case "response.output_text.delta":
                    draft.write(event.get("delta"))
                case "response.refusal.delta":
                    draft.refusal = (draft.refusal or "") + event["delta"]
                case "response.output_item.added" if event["item"]["type"] == "function_call":
                    pieces.append(_piece(index, event["item"]))
                case "response.function_call_arguments.delta":
                    pieces.append(Piece(index, arguments=event.get("delta")))
                    draft.count(event.get("delta"))
                case "response.function_call_arguments.done":
                    pieces.append(Piece(index, arguments=event.get("arguments")))
                case "response.output_item.done" if (index, event["item"]) not in done:
                    done.append((index, event["item"]))
                case "response.completed" | "response.incomplete" | None if "type" in event or "output" in event:
                    response = event.get("response", event)  # a server that does not stream sends it bare
                    closing = response.get("output") or closing
                    _read_ending(response, body, draft)

        # The output is stated up to three times, and any of those may be left out.
        draft.calls = assemble(pieces, draft.tools)
        for items in done, list(enumerate(closing)):
            draft.calls = restated(draft.calls, _calls(items, draft))
            parts = [part for _, item in items if item["type"] == "message" for part in item.get("content") or ()]
            draft.restate("".join(part["text"] for part in parts if part["type"] == "output_text"))
            draft.refusal = next((part["refusal"] for part in parts if part["type"] == "refusal"), draft.refusal)
        states = [_state([item for _, item in done], draft), _state(closing, draft)]
        if state := max(states, key=len):
            draft.native["items"] = state


def _piece(index: Any, item: Json, is_done: bool = False) -> Piece:
    id = item.get("call_id") or item.get("id")
    return Piece(index, id, item.get("name"), item.get("arguments"), is_done=is_done)


def _calls(items: list[tuple[Any, Json]], draft: Draft) -> list[DraftCall]:
    pieces = [_piece(index, item, is_done=True) for index, item in items if item["type"] == "function_call"]
    return assemble(pieces, draft.tools)


def _state(items: list[Json], draft: Draft) -> list[Json]:
    """The items to send back, if the message alone would not do. Of a call only the place is kept."""
    items = [
        item for item in items if item["type"] != "reasoning" or item.get("encrypted_content") or item.get("content")
    ]
    if not any(item["type"] == "reasoning" or item.get("phase") for item in items):
        return []
    if draft.texts and not any(item["type"] == "message" for item in items):
        place = next((n for n, item in enumerate(items) if item["type"] == "function_call"), len(items))
        items.insert(place, {"type": "message", "role": "assistant", "content": "".join(draft.texts)})
    return [
        {key: item[key] for key in ("type", "id") if key in item} if item["type"] == "function_call" else item
        for item in items
    ]


def _read_ending(response: Json, body: Json, draft: Draft) -> None:
    usage, meter = response.get("usage") or {}, draft.meter
    draft.stopped = True
    meter.input_tokens, meter.output_tokens = usage.get("input_tokens") or 0, usage.get("output_tokens") or 0
    details = usage.get("input_tokens_details") or {}
    meter.cached_tokens, meter.cache_write_tokens = (
        details.get("cached_tokens") or 0,
        details.get("cache_write_tokens") or 0,
    )
    cap = body.get("max_output_tokens")
    if (response.get("incomplete_details") or {}).get("reason") == "content_filter":
        draft.refusal = draft.refusal or "its content filter stopped the reply"
    # Ollama's version of this API says "completed" of a reply that it cut off.
    elif response.get("status") == "incomplete" or (cap and meter.output_tokens >= cap):
        draft.problem = CUT_OFF


def _part(file: Attachment) -> Json:
    if file.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": as_url(file), "detail": "auto"}
    if file.url:
        return {"type": "input_file", "file_url": file.url}
    return {"type": "input_file", "filename": file.filename or "file.pdf", "file_data": as_url(file)}
