"""Embedders find their servers, and wait for them, as models do."""

import os

import pytest
from aiohttp import web

from protolink_bus.errors import ModelError
from protolink_bus.knowledge import OllamaEmbedder, OpenAIEmbedder, embedders
from tests.web_server import serve


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "OLLAMA_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


async def vectors(request):
    return web.json_response({"data": [{"embedding": [1]}], "embeddings": [[1]]})


async def test_the_environments_key_goes_to_the_environments_url_alone(monkeypatch):
    early = OpenAIEmbedder()
    async with serve(vectors) as gateway, serve(vectors) as other:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{gateway.url}/team/v1/")
        monkeypatch.setenv("OPENAI_API_KEY", "sk-gateway")
        for embedder in early, OpenAIEmbedder(), OpenAIEmbedder(base_url=other.url):
            assert embedder.base_url.startswith("http://127.0.0.1:")
            assert await embedder(["a"]) == [[1]]
    sent = [(each.path, each.headers.get("Authorization")) for each in gateway.seen + other.seen]
    assert sent == [("/team/v1/embeddings", "Bearer sk-gateway")] * 2 + [("/embeddings", None)]


@pytest.mark.parametrize("kind", [OpenAIEmbedder, OllamaEmbedder])
async def test_proxy_variables_are_obeyed(monkeypatch, kind):
    async with serve(vectors) as proxy, serve(vectors) as server:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        await kind(base_url=server.url)(["a"])
        assert (len(proxy.seen), len(server.seen)) == (1, 0)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        await kind(base_url=server.url)(["a"])
        assert (len(proxy.seen), len(server.seen)) == (1, 1)


@pytest.mark.parametrize("kind", [OpenAIEmbedder, OllamaEmbedder])
async def test_retry_after_is_obeyed(monkeypatch, kind):
    script, waits = ["40", "100", None, "9000"], []

    async def api(request):
        wait = script.pop(0)
        return web.Response(status=429, headers={"Retry-After": wait}) if wait else await vectors(request)

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr(embedders, "sleep", sleep)
    async with serve(api) as server:
        assert await kind(base_url=server.url)(["a"]) == [[1]]
        with pytest.raises(ModelError) as raised:
            await kind(base_url=server.url)(["a"])
    assert waits == [40, 100] and (raised.value.retryable, raised.value.retry_after) == (True, 9000)


async def test_a_missing_ollama_model_says_how_to_pull_it():
    async def api(request):
        return web.json_response({"error": 'model "m" not found'}, status=404)

    async with serve(api) as server:
        with pytest.raises(ModelError, match="`ollama pull m`"):
            await OllamaEmbedder("m", base_url=server.url)(["a"])
