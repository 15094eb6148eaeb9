"""A GGUF model in this process, through llama-cpp-python."""

import asyncio
import importlib
import importlib.util
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, Unpack

from protolink_bus.errors import MissingExtraError, ModelError, UsageError
from protolink_bus.llm.base import LLM, OnToken, Options
from protolink_bus.llm.chat import Meter, Reply, Request
from protolink_bus.llm.errors import ContextOverflowError
from protolink_bus.llm.providers.chat_completions import ChunkReader, write_message
from protolink_bus.llm.providers.draft import Draft
from protolink_bus.llm.providers.history import cannot_take, portable


class LlamaCppLLM(LLM):
    """`model` is the path of a GGUF file, and `load_params` go to `llama_cpp.Llama`. Calls run one at a time.

    It always uses JSON actions under a grammar, which works with any model's chat template.
    """

    provider = "llama.cpp-local"
    context_window: int | None = 8192

    def __init__(
        self, model: str | None = None, *, load_params: dict[str, Any] | None = None, **options: Unpack[Options]
    ) -> None:
        super().__init__(model, **options)
        if importlib.util.find_spec("llama_cpp") is None:
            raise MissingExtraError(self.provider, "llama-cpp")
        path = Path(self.model).expanduser()
        if not path.is_file():
            raise UsageError(f"{self.provider} needs the path of a GGUF file as its model, and {self.model!r} is none.")
        self.supports_tool_calling = False
        self._load_params = {"model_path": str(path), "n_ctx": self.context_window, "verbose": False}
        self._load_params |= load_params or {}
        self.context_window = self._load_params["n_ctx"] or None  # type: ignore[assignment]
        self._llama: Any = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="protolink-llama")

    async def generate(self, request: Request, on_token: OnToken | None) -> Reply:
        messages = portable(request).messages
        for message in messages:
            if message.attachments:
                raise cannot_take(self.provider, message.attachments[0])
        arguments = {**self.model_params, "messages": [write_message(message, self.provider) for message in messages]}
        if request.output_schema is not None:
            arguments["response_format"] = {"type": "json_object", "schema": request.output_schema}

        loop, stop = asyncio.get_running_loop(), threading.Event()
        reader = ChunkReader(Draft(on_token, meter=request.meter or Meter()))

        def read(chunk: dict[str, Any]) -> None:
            if not stop.is_set():
                reader.read(chunk)

        try:
            await loop.run_in_executor(
                self._thread, self._run, arguments, lambda chunk: loop.call_soon_threadsafe(read, chunk), stop
            )
        except (ValueError, RuntimeError, TypeError) as error:
            kind = ContextOverflowError if "context window" in str(error) else ModelError
            raise kind(f"{self.provider} failed on {self.model}: {error}") from error
        finally:
            stop.set()
        reader.finish()
        return reader.draft.reply(f"{self.provider}:{self.model}")

    async def aclose(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._unload)

    def _run(self, arguments: dict[str, Any], send: Callable[[dict[str, Any]], object], stop: threading.Event) -> None:
        if self._llama is None:
            self._llama = importlib.import_module("llama_cpp").Llama(**self._load_params)
        written = 0
        with closing(self._llama.create_chat_completion(**arguments, stream=True)) as chunks:
            for chunk in chunks:
                if stop.is_set():
                    return
                written += bool(chunk["choices"][0]["delta"].get("content"))
                send(chunk)
        # Its streams carry no usage, but the context now holds the prompt and the reply.
        send({"usage": {"prompt_tokens": max(self._llama.n_tokens - written, 0), "completion_tokens": written}})

    def _unload(self) -> None:
        if self._llama is not None:
            self._llama.close()
            self._llama = None
