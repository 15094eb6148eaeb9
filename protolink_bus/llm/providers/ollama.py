"""Ollama's own API, which unlike its OpenAI-compatible one can set the context size and refuse to cut the input."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any, Unpack
from urllib.parse import urlsplit

from protolink_bus.llm.chat import ChatMessage, Request, ToolSpec
from protolink_bus.llm.lenient_json import dump
from protolink_bus.llm.parser import CUT_OFF
from protolink_bus.llm.providers.chat_completions import result_text
from protolink_bus.llm.providers.draft import Draft, DraftCall
from protolink_bus.llm.providers.history import as_base64, cannot_take
from protolink_bus.llm.providers.remote import CONNECT_TIMEOUT, NO_KEY, Json, RemoteLLM, RemoteOptions, Service

_LOCAL = Service("http://localhost:11434", (), "gemma3", url_variable="OLLAMA_HOST")
_CLOUD = Service("https://ollama.com", ("OLLAMA_API_KEY",))
_CONTEXT_WINDOW = 16384
_NOT_OPTIONS = ("think", "keep_alive")
# What the server passes on to the model of a tool's schema, and what is no loss.
_KEPT = {"type", "properties", "required", "title", "description", "additionalProperties"}
_KEPT_OF_PROPERTY = {"type", "description", "enum", "title"}


class OllamaLLM(RemoteLLM):
    """A model served by Ollama. `context_window` is sent as `num_ctx`, and a longer input is an error, never cut."""

    provider = "ollama"
    service = _LOCAL

    def __init__(self, model: str | None = None, **options: Unpack[RemoteOptions]) -> None:
        if urlsplit(options.get("base_url") or "").hostname == "ollama.com":
            self.service = _CLOUD
        super().__init__(model, **options)
        self.context_window = self._options().get("num_ctx") or self.context_window or _CONTEXT_WINDOW

    def _tidy_url(self, url: str) -> str:
        if "://" not in url:  # OLLAMA_HOST is usually a bare host, with or without a port.
            url = f"http://{url}" if urlsplit(f"//{url}").port else f"http://{url}:11434"
        return url.removesuffix("/v1").removesuffix("/api")

    def _connect(self) -> Any:
        import ollama

        async def keep_headers_of_errors(response: Any) -> None:
            # The SDK's own error has no Retry-After.
            if not response.is_success:
                await response.aread()
                response.raise_for_status()

        return ollama.AsyncClient(
            self.base_url,
            headers={"authorization": f"Bearer {self._key or NO_KEY}", **self._headers},
            timeout=(CONNECT_TIMEOUT, self.timeout, self.timeout, self.timeout),
            follow_redirects=False,
            event_hooks={"response": [keep_headers_of_errors]},
        )

    async def _events(self, client: Any, body: Json) -> AsyncGenerator[Json]:
        # The SDK's `chat` strips tool schemas, drops call ids and cannot send `truncate`, so this goes beneath it.
        async with aclosing(await client._request(dict, "POST", "/api/chat", json=body, stream=True)) as chunks:
            async for chunk in chunks:
                yield chunk

    def _options(self) -> Json:
        params = self._params("num_predict")
        nested = params.pop("options", {})
        return {name: value for name, value in params.items() if name not in _NOT_OPTIONS} | dict(nested)

    def _body(self, request: Request) -> Json:
        body = {name: value for name, value in self.model_params.items() if name in _NOT_OPTIONS} | {
            "model": self.model,
            "messages": [self._message(message) for message in request.messages],
            "options": self._options() | {"num_ctx": self.context_window},
            "stream": True,
            "truncate": False,
            "shift": False,
        }
        if request.tools:
            body["tools"] = [_tool(tool) for tool in request.tools]
        elif request.output_schema is not None:  # It binds the whole reply, and would rule out a tool call.
            body["format"] = request.output_schema
        return body

    def _message(self, message: ChatMessage) -> Json:
        if message.role == "tool":
            return {
                "role": "tool",
                "content": result_text(message),
                "tool_name": message.name,
                "tool_call_id": message.call_id,
            }
        written: Json = {"role": message.role, "content": message.content, **self._native(message)}
        for file in message.attachments:
            if file.data is None or not file.media_type.startswith("image/"):
                raise cannot_take(self.provider, file)
            written.setdefault("images", []).append(as_base64(file))
        if message.tool_calls:
            written["tool_calls"] = [
                {"id": call.id, "function": {"name": call.name, "arguments": call.args}} for call in message.tool_calls
            ]
        return written

    async def _read(self, events: AsyncIterator[Json], body: Json, draft: Draft) -> None:
        thinking = []
        async for chunk in events:
            message = chunk.get("message") or {}
            draft.write(message.get("content"))
            if thought := message.get("thinking"):
                thinking.append(thought)
            for call in message.get("tool_calls") or ():
                name, args = call["function"]["name"], call["function"].get("arguments") or {}
                draft.calls.append(DraftCall(call.get("id") or "", name, [dump(args)]))
            if chunk.get("done"):
                draft.stopped = True
                draft.problem = CUT_OFF if chunk.get("done_reason") == "length" else None
                draft.input_tokens, draft.output_tokens = chunk.get("prompt_eval_count", 0), chunk.get("eval_count", 0)
        if thinking and draft.calls:
            draft.native["thinking"] = "".join(thinking)


def _tool(tool: ToolSpec) -> Json:
    """The server drops references, bounds, defaults and more. A schema that has any is repeated in the description."""
    properties = tool.parameters.get("properties", {}).values()
    survives = (
        tool.parameters.keys() <= _KEPT
        and not tool.parameters.get("additionalProperties")
        and all(isinstance(schema, dict) and schema.keys() <= _KEPT_OF_PROPERTY for schema in properties)
    )
    description = tool.description if survives else f"{tool.description}\nArguments: {dump(tool.parameters)}"
    return {
        "type": "function",
        "function": {"name": tool.name, "description": description, "parameters": tool.parameters},
    }
