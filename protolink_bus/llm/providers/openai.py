"""OpenAI, through the Responses API: its reasoning models take no tools on chat completions."""

import hashlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any
from urllib.parse import urlsplit

from protolink_bus.llm.chat import Attachment, ChatMessage, Request
from protolink_bus.llm.lenient_json import dump
from protolink_bus.llm.parser import CUT_OFF
from protolink_bus.llm.providers.chat_completions import result_text
from protolink_bus.llm.providers.draft import Draft, DraftCall
from protolink_bus.llm.providers.history import as_url
from protolink_bus.llm.providers.remote import Json, RemoteLLM, Service, post_for_events


class OpenAISDKLLM(RemoteLLM):
    """A model reached through the openai SDK, at `path` under the base URL."""

    path: str

    def _tidy_url(self, url: str) -> str:
        """A bare host gets the provider's usual path."""
        return url if urlsplit(url).path else url + urlsplit(self.service.url or "/v1").path

    def _connect(self) -> Any:
        import openai

        options = self._sdk_options(openai, "OPENAI_CUSTOM_HEADERS", "OpenAI-Organization", "OpenAI-Project")
        return openai.AsyncOpenAI(**options)

    def _events(self, client: Any, body: Json) -> AsyncGenerator[Json]:
        import openai

        return post_for_events(client, openai.AsyncStream[object], self.path, body)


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
            body["tools"] = [
                {
                    "type": "function",
                    "name": t.name,
                    "description": t.description,
                    "parameters": t.parameters,
                    "strict": False,
                }
                for t in request.tools
            ]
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
        items: list[Json] = []
        async for event in events:
            match event.get("type"):
                case "response.output_text.delta":
                    draft.write(event["delta"])
                case "response.refusal.delta":
                    draft.refusal = (draft.refusal or "") + event["delta"]
                case "response.output_item.done":
                    item = event["item"]
                    if item["type"] == "function_call":
                        draft.calls.append(DraftCall(item.get("call_id") or "", item["name"], [item["arguments"]]))
                        # Only its place is kept here. The message has the call itself.
                        item = {key: item[key] for key in ("type", "id") if key in item}
                    if item["type"] != "reasoning" or item.get("encrypted_content"):
                        items.append(item)
                case "response.completed" | "response.incomplete":
                    _read_ending(event["response"], body, draft)
        if any(item["type"] == "reasoning" or item.get("phase") for item in items):
            draft.native["items"] = items


def _read_ending(response: Json, body: Json, draft: Draft) -> None:
    usage = response.get("usage") or {}
    draft.stopped = True
    draft.input_tokens, draft.output_tokens = usage.get("input_tokens", 0), usage.get("output_tokens", 0)
    draft.cached_tokens = (usage.get("input_tokens_details") or {}).get("cached_tokens", 0)
    cap = body.get("max_output_tokens")
    if (response.get("incomplete_details") or {}).get("reason") == "content_filter":
        draft.refusal = draft.refusal or "its content filter stopped the reply"
    # Ollama's version of this API says "completed" of a reply that it cut off.
    elif response.get("status") == "incomplete" or (cap and draft.output_tokens >= cap):
        draft.problem = CUT_OFF


def _part(file: Attachment) -> Json:
    if file.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": as_url(file), "detail": "auto"}
    if file.url:
        return {"type": "input_file", "file_url": file.url}
    return {"type": "input_file", "filename": file.filename or "file.pdf", "file_data": as_url(file)}
