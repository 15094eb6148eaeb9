"""Providers that speak chat completions: one adapter, and a table of how they differ."""

import re
from collections.abc import AsyncIterator
from typing import Literal, Unpack

from msgspec import Struct
from msgspec.structs import replace

from protolink_bus.errors import ModelError, UsageError, suggest
from protolink_bus.llm.base import OnToken
from protolink_bus.llm.chat import ChatMessage, Reply, Request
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
    demands: Literal["reasoning_content", "signatures"] | None = None
    """What it needs even with a message that it did not write."""


DIALECTS = {
    "gemini": Dialect(
        Service(
            "https://generativelanguage.googleapis.com/v1beta/openai",
            ("GEMINI_API_KEY",),
            "gemini-flash-latest",
            1_000_000,
        ),
        demands="signatures",
    ),
    "grok": Dialect(Service("https://api.x.ai/v1", ("XAI_API_KEY",), "grok-4.5", 128_000), output_schema="always"),
    "deepseek": Dialect(
        Service("https://api.deepseek.com", ("DEEPSEEK_API_KEY",), "deepseek-flash", 128_000),
        output_schema="never",
        demands="reasoning_content",
    ),
    "huggingface": Dialect(
        Service("https://router.huggingface.co/v1", ("HF_TOKEN", "HF_API_TOKEN"), "openai/gpt-oss-120b")
    ),
    "openrouter": Dialect(Service("https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",))),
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
# Mistral's models, wherever they are served, take no user message straight after a tool's.
_AFTER_RESULTS = ChatMessage("assistant", "I have the results.")
_STATE = re.compile(r"\b(?:reasoning(?:_content|_details|_text|_opaque)?|extra_content)\b")


class OpenAICompatibleLLM(OpenAISDKLLM):
    """A model on any server with `/chat/completions`. `provider` selects a known service's settings, as in "gemini"."""

    path = "/chat/completions"
    _takes_state = True

    def __init__(
        self, model: str | None = None, *, provider: str = "openai-compatible", **options: Unpack[RemoteOptions]
    ) -> None:
        if provider not in DIALECTS:
            raise UsageError(f"There is no OpenAI-compatible provider {provider!r}.{suggest(provider, DIALECTS)}")
        self.provider, self.dialect = provider, DIALECTS[provider]
        self.service, self.call_id = self.dialect.service, self.dialect.call_id
        super().__init__(model, **options)

    async def generate(self, request: Request, on_token: OnToken | None) -> Reply:
        """Call the model. If the server refuses a reasoning field that it sent earlier, that field is left out."""
        if self._takes_state:
            try:
                return await super().generate(request, on_token)
            except ModelError as error:
                is_named = error.status in (400, 422) and _STATE.search(str(error).partition(" answered ")[2])
                if not (is_named and any(map(self._native, request.messages))):
                    raise
        plain = [message.without(["reasoning"]) for message in request.messages]
        reply = await super().generate(replace(request, messages=plain), on_token)
        self._takes_state = False
        return reply

    def _body(self, request: Request) -> Json:
        dialect, messages = self.dialect, self._messages(request)
        body = self._params(dialect.output_cap) | {"model": self.model, "messages": messages, "stream": True}
        if dialect.stream_options:
            body.setdefault("stream_options", {"include_usage": True})
        if request.tools:
            specs = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in request.tools]
            body["tools"] = self._with_own_tools([{"type": "function", "function": spec} for spec in specs])
        takes_schema = dialect.output_schema == "always" or (dialect.output_schema != "never" and not request.tools)
        if request.output_schema is not None and takes_schema:
            schema = {"name": "answer", "schema": request.output_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return body

    def _messages(self, request: Request) -> list[Json]:
        written: list[Json] = []
        for message in request.messages:
            if message.role == "user" and written and written[-1]["role"] == "tool":
                written.append(self._message(_AFTER_RESULTS))
            written.append(self._message(message))
        # A server that wants this field wants it on each of the assistant's messages.
        is_wanted = self.dialect.demands == "reasoning_content" or any("reasoning_content" in each for each in written)
        if is_wanted and request.tools:
            return [{"reasoning_content": ""} | each if each["role"] == "assistant" else each for each in written]
        return written

    def _message(self, message: ChatMessage) -> Json:
        state = dict(self._native(message))
        signatures = state.pop("signatures", [_UNSIGNED] if self.dialect.demands == "signatures" else ())
        written = write_message(message, self.provider) | state
        for call, extra in zip(written.get("tool_calls", ()), signatures, strict=False):
            if extra:
                call["extra_content"] = extra
        return written

    async def _read(self, events: AsyncIterator[Json], body: Json, draft: Draft) -> None:
        reader = ChunkReader(draft)
        async for chunk in events:
            reader.read(chunk)
        reader.finish()
