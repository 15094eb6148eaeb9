"""Texts to vectors: any function will do, and here are two for model servers."""

import asyncio
import math
import os
import struct
from asyncio import sleep
from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from itertools import count
from typing import Any
from urllib.parse import urlsplit

from protolink_bus.data.surrogates import mend_json
from protolink_bus.errors import ModelError
from protolink_bus.functions import call_function
from protolink_bus.knowledge.sources import KnowledgeError
from protolink_bus.llm import OllamaLLM, OpenAILLM, RetryPolicy
from protolink_bus.llm.providers.failures import to_model_error
from protolink_bus.llm.providers.ollama import say_how_to_pull
from protolink_bus.llm.providers.remote import CONNECT_TIMEOUT
from protolink_bus.scrubbing import hide

# Sync or async. It gives one vector a text, as lists of numbers or as an array.
Embedder = Callable[[list[str]], Any | Awaitable[Any]]
_OPENAI = "https://api.openai.com/v1"
_RETRY = RetryPolicy(max_attempts=5, deadline=300)


class OpenAIEmbedder:
    """OpenAI, or any server with its `/embeddings`.

    The default is `OPENAI_BASE_URL` or else OpenAI, and `OPENAI_API_KEY` is sent to no other host.
    """

    def __init__(
        self, model: str = "text-embedding-3-small", *, base_url: str | None = None, api_key: str | None = None
    ) -> None:
        self.model, self._base_url, self._api_key = model, base_url, api_key
        hide(self, api_key, urls=[base_url])

    @property
    def base_url(self) -> str:
        return (self._base_url or _default_url()).rstrip("/")

    async def __call__(self, texts: list[str]) -> list[list[float]]:
        # The address and the key are read together, so that a late `load_dotenv` cannot part them.
        at_home = urlsplit(self.base_url)[:2] == urlsplit(_default_url())[:2]
        key = self._api_key or (os.environ.get("OPENAI_API_KEY", "") if at_home else "")
        return await _post(
            f"{self.base_url}/embeddings",
            {"model": self.model, "input": texts},
            key.strip(),
            lambda reply: [each["embedding"] for each in sorted(reply["data"], key=lambda each: each.get("index", 0))],
        )


def _default_url() -> str:
    """As `OpenAILLM` reads it, a bare host included."""
    return OpenAILLM().base_url


class OllamaEmbedder:
    """An embedding model served by Ollama, at `base_url` or else `OLLAMA_HOST`."""

    def __init__(self, model: str = "nomic-embed-text", *, base_url: str | None = None) -> None:
        self.model, self.base_url = model, OllamaLLM(model, base_url=base_url).base_url
        hide(self, urls=[self.base_url])

    async def __call__(self, texts: list[str]) -> list[list[float]]:
        body = {"model": self.model, "input": texts}
        try:
            return await _post(f"{self.base_url}/api/embed", body, "", lambda reply: reply["embeddings"])
        except ModelError as error:
            raise say_how_to_pull(error, self.model) from None


async def _post(
    url: str, body: Mapping[str, Any], key: str, vectors: Callable[[Any], list[list[float]]]
) -> list[list[float]]:
    what, parts, waited = f"The embedding model {body['model']!r}", urlsplit(url), 0.0
    address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    async with await asyncio.to_thread(_connect) as client:
        for attempt in count(1):
            try:
                response = (await client.post(url, json=mend_json(body), headers=headers)).raise_for_status()
                break
            except Exception as raised:
                error = to_model_error(raised, what, address, [key] if key else [])
            if error.status is None or (delay := _RETRY.delay(error, attempt, waited)) is None:
                raise error
            waited += delay
            await sleep(delay)
    try:
        return vectors(response.json())
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ModelError(f"{what} did not answer with vectors.") from None


def _connect() -> Any:
    """The HTTP client of models, so that the proxy variables mean the same."""
    import httpx2

    return httpx2.AsyncClient(verify=_certificates(), timeout=httpx2.Timeout(300, connect=CONNECT_TIMEOUT))


@cache
def _certificates() -> Any:
    import httpx2

    return httpx2.create_ssl_context()


async def embed(embedder: Embedder, texts: list[str], like: bytes | None = None) -> list[bytes]:
    """Vectors of length 1, packed as the index keeps them, and each of the same size as `like`."""
    vectors = await call_function(embedder, texts)
    try:
        packed = await asyncio.to_thread(lambda: [_packed(vector) for vector in vectors])
    except (TypeError, ValueError):
        packed = []
    if len(packed) != len(texts) or any(len(each) != len(like or packed[0]) for each in packed):
        raise KnowledgeError("An embedder must give one vector of finite numbers a text, all of one size.")
    return packed


def alike(one: bytes, other: bytes) -> bool:
    """Whether two vectors are the same, but for rounding."""
    numbers = struct.Struct(f"<{len(one) // 4}f")
    return len(one) == len(other) and math.dist(numbers.unpack(one), numbers.unpack(other)) < 0.05


def _packed(vector: Any) -> bytes:
    length = math.hypot(*vector)
    if not len(vector) or not math.isfinite(length):
        raise ValueError
    return struct.pack(f"<{len(vector)}f", *(each / (length or 1) for each in vector))
