"""Providers that speak chat completions: one adapter, and a table of how they differ."""

import re
from collections.abc import AsyncIterator
from typing import Literal, Unpack

from msgspec import Struct

from protolink_bus.errors import UsageError, suggest
from protolink_bus.llm.chat import ChatMessage, Request
from protolink_bus.llm.providers.chat_completions import ChunkReader, write_message
from protolink_bus.llm.providers.draft import Draft
from protolink_bus.llm.providers.history import ANY_CALL_ID
from protolink_bus.llm.providers.openai import OpenAISDKLLM
from protolink_bus.llm.providers.remote import Json, RemoteOptions, Service


class Dialect(Struct, frozen=True):
    service: Service
    output_cap: str = "max_tokens"
    output_schema: Literal["never", "without tools", "always"] = "without tools"
    """Most servers enforce a schema on the whole reply, which would rule out a tool call."""
    stream_options: bool = True
    call_id: re.Pattern[str] = ANY_CALL_ID
    wants_back: Literal["reasoning_content", "reasoning_details", "signatures"] | None = None


DIALECTS = {
    "gemini": Dialect(
        Service(
            "https://generativelanguage.googleapis.com/v1beta/openai",
            ("GEMINI_API_KEY",),
            "gemini-flash-latest",
            1_000_000,
        ),
        wants_back="signatures",
    ),
    "grok": Dialect(Service("https://api.x.ai/v1", ("XAI_API_KEY",), "grok-4.5", 128_000), output_schema="always"),
    "deepseek": Dialect(
        Service("https://api.deepseek.com", ("DEEPSEEK_API_KEY",), "deepseek-flash", 128_000),
        output_schema="never",
        wants_back="reasoning_content",
    ),
    "huggingface": Dialect(
        Service("https://router.huggingface.co/v1", ("HF_TOKEN", "HF_API_TOKEN"), "openai/gpt-oss-120b")
    ),
    "openrouter": Dialect(
        Service("https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",)), wants_back="reasoning_details"
    ),
    "groq": Dialect(Service("https://api.groq.com/openai/v1", ("GROQ_API_KEY",)), output_cap="max_completion_tokens"),
    "mistral": Dialect(
        Service("https://api.mistral.ai/v1", ("MISTRAL_API_KEY",), "mistral-small-latest"),
        stream_options=False,
        call_id=re.compile(r"[A-Za-z0-9]{9}"),
    ),
    "lmstudio": Dialect(Service("http://localhost:1234/v1", model="default")),
    "vllm": Dialect(Service("http://localhost:8000/v1")),
    "llama.cpp-server": Dialect(Service("http://localhost:8080/v1", model="default")),
    "openai-compatible": Dialect(Service(model="default")),
}

# What Gemini takes in place of a signature, on a call that it did not make.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class OpenAICompatibleLLM(OpenAISDKLLM):
    """Any server with `/chat/completions`. `provider` picks a row of `DIALECTS`."""

    path = "/chat/completions"

    def __init__(
        self, model: str | None = None, *, provider: str = "openai-compatible", **options: Unpack[RemoteOptions]
    ) -> None:
        if provider not in DIALECTS:
            raise UsageError(f"There is no OpenAI-compatible provider {provider!r}.{suggest(provider, DIALECTS)}")
        self.provider, self.dialect = provider, DIALECTS[provider]
        self.service, self.call_id = self.dialect.service, self.dialect.call_id
        super().__init__(model, **options)

    def _body(self, request: Request) -> Json:
        dialect = self.dialect
        messages = [self._message(message, bool(request.tools)) for message in request.messages]
        body = self._params(dialect.output_cap) | {"model": self.model, "messages": messages, "stream": True}
        if dialect.stream_options:
            body.setdefault("stream_options", {"include_usage": True})
        if request.tools:
            body["tools"] = [
                {
                    "type": "function",
                    "function": {"name": t.name, "description": t.description, "parameters": t.parameters},
                }
                for t in request.tools
            ]
        takes_schema = dialect.output_schema == "always" or (dialect.output_schema != "never" and not request.tools)
        if request.output_schema is not None and takes_schema:
            schema = {"name": "answer", "schema": request.output_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return body

    def _message(self, message: ChatMessage, has_tools: bool) -> Json:
        written = write_message(message, self.provider)
        if message.role != "assistant":
            return written
        native = self._native(message)
        match self.dialect.wants_back:
            case "reasoning_content" if has_tools:
                written["reasoning_content"] = native.get("reasoning_content", "")
            case "reasoning_details":
                written |= native
            case "signatures":
                for call, extra in zip(
                    written.get("tool_calls", ()), native.get("signatures", [_UNSIGNED]), strict=False
                ):
                    if extra:
                        call["extra_content"] = extra
        return written

    async def _read(self, events: AsyncIterator[Json], body: Json, draft: Draft) -> None:
        reader = ChunkReader(draft)
        async for chunk in events:
            reader.read(chunk)
        match self.dialect.wants_back:
            case "reasoning_content" if reader.reasoning:
                draft.native["reasoning_content"] = "".join(reader.reasoning)
            case "reasoning_details" if reader.reasoning_details:
                draft.native["reasoning_details"] = reader.reasoning_details
            case "signatures" if reader.call_extras:
                draft.native["signatures"] = [reader.call_extras.get(place) for place in range(len(draft.calls))]
