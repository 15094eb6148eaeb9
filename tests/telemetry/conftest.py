import os

import pytest
from aiohttp import web

from protolink_bus.telemetry import exporter, otlp
from tests.telemetry.collector import Collector


@pytest.fixture(autouse=True)
def no_outside_collector(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OTEL_", "LANGFUSE_", "LANGSMITH_")):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def time_for_a_busy_machine(monkeypatch):
    monkeypatch.setattr(exporter, "CLOSE_SECONDS", 60)
    monkeypatch.setattr(otlp, "TIMEOUT", 60)


@pytest.fixture
async def collector():
    collector, app = Collector(), web.Application(client_max_size=2**20)
    app.router.add_post("/{path:.*}", collector.receive)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    collector.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield collector
    await runner.cleanup()
