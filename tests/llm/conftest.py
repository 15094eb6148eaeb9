import os

import pytest
from aiohttp import web

from protolink_bus.llm import create_llm
from tests.llm.fakes import Fake


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "OLLAMA_")):
            monkeypatch.delenv(name)


@pytest.fixture
async def fake():
    fake, app = Fake(), web.Application()
    app.router.add_post("/{path:.*}", fake.handle)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    fake.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield fake
    await runner.cleanup()


@pytest.fixture
async def model(fake):
    """Makes a provider's model that talks to the fake."""
    made = []

    def make(provider, **options):
        fake.provider = provider
        made.append(create_llm(provider, **{"model": "m", "base_url": f"{fake.url}/v1", **options}))
        return made[-1]

    yield make
    for llm in made:
        await llm.aclose()
