"""Ollama's own API, which unlike its OpenAI-compatible one can set the context size and refuse to cut the input."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, Unpack
from urllib.parse import urlsplit

from protolink_bus.errors import ModelError
from protolink_bus.llm.chat import ChatMessage, Request, ToolSpec
from protolink_bus.llm.lenient_json import dump
from protolink_bus.llm.parser import CUT_OFF
from protolink_bus.llm.providers.calls import Piece, assemble
from protolink_bus.llm.providers.chat_completions import read_piece, result_text
from protolink_bus.llm.providers.draft import Draft
from protolink_bus.llm.providers.failures import StreamError
from protolink_bus.llm.providers.history import as_base64, cannot_take
from protolink_bus.llm.providers.remote import CONNECT_TIMEOUT, Json, RemoteLLM, RemoteOptions, Service

_LOCAL = Service("http://localhost:11434", (), "gemma3", url_variable="OLLAMA_HOST")
_CLOUD = Service("https://ollama.com", ("OLLAMA_API_KEY",))
_CONTEXT_WINDOW = 16384
_NOT_OPTIONS = ("think", "keep_alive", "tools")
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
        # Ollama's SDK strips tool schemas, drops call ids and cannot send `truncate`.
        import httpx2

        headers = httpx2.Headers({"Authorization": f"Bearer {self._key}"} if self._key else {})
        headers.update(self._headers)
        return httpx2.AsyncClient(headers=headers, timeout=httpx2.Timeout(self.timeout, connect=CONNECT_TIMEOUT))

    async def _close(self, client: Any) -> None:
        await client.aclose()

    async def _events(self, client: Any, body: Json) -> AsyncGenerator[Json]:
        async with client.stream("POST", f"{self.base_url}/api/chat", json=body) as response:
            if not response.is_success:
                await response.aread()
                response.raise_for_status()
            async for line in _lines(response.aiter_bytes()):
                if chunk := line.strip() and json.loads(line.decode(errors="replace")):
                    if chunk.get("error"):
                        raise StreamError(chunk)
                    yield chunk

    def _translate(self, error: Exception) -> ModelError:
        return say_how_to_pull(super()._translate(error), self.model)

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
            body["tools"] = self._with_own_tools([_tool(tool) for tool in request.tools])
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
        thinking, pieces = [], list[Piece]()
        async for chunk in events:
            message = chunk.get("message") or {}
            if chunk.get("done") and len(draft.texts) > 1 and message.get("content") == "".join(draft.texts):
                message["content"] = ""  # Ollama's closing chunk has no text, but some gateways repeat it all there.
            draft.write(message.get("content"))
            if thought := message.get("thinking"):
                thinking.append(thought)
                draft.count(thought)
            event = len(pieces)
            for call in message.get("tool_calls") or ():
                # Each call comes whole. Those with no index are separate, unless the closing chunk repeats them.
                index = call["function"].get("index", None if chunk.get("done") else f"#{len(pieces)}")
                pieces.append(read_piece(call, index, event))
                pieces[-1].arguments = pieces[-1].arguments or {}
            if chunk.get("done"):
                draft.stopped, meter = True, draft.meter
                draft.problem = CUT_OFF if chunk.get("done_reason") == "length" else None
                meter.input_tokens, meter.output_tokens = chunk.get("prompt_eval_count", 0), chunk.get("eval_count", 0)
        draft.calls = assemble(pieces, draft.tools)
        if thinking and draft.calls:
            draft.native["thinking"] = "".join(thinking)


def say_how_to_pull(error: ModelError, model: str) -> ModelError:
    """A wrong path gets a 404 too, but one that does not speak of a model."""
    if error.status == 404 and "model" in str(error).partition(" answered ")[2]:
        error.args = (f"{str(error).rstrip('.')}. To download it, run `ollama pull {model}` where the server runs.",)
    return error


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """httpx's own would also break a line at U+0085 and U+2028, which JSON may hold as they are."""
    begun: list[bytes] = []
    async for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield b"".join([*begun, end])
            begun.clear()
        begun.append(rest)
    yield b"".join(begun)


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
