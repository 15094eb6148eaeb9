import asyncio
import os
import sys

from protolink_bus import AgentClient, Worker
from protolink_bus.telemetry import RunStore
from tests.telemetry.crew import OUTLINE, crew


async def test_the_command_exports_each_task_once(nats, collector, tmp_path):
    async def telemetry(*flags, **variables):
        bus = ["--url", nats["url"], "--namespace", nats["namespace"]]
        command = [sys.executable, "-m", "protolink_cli", "telemetry", *bus, *flags]
        return await (await asyncio.create_subprocess_exec(*command, env=os.environ | variables)).wait()

    async with Worker(*crew(), **nats), AgentClient(**nats) as client:
        task = await client.send_task("lead", "Go")
        assert await telemetry("--once") == 2
        for _ in range(2):
            store = ["--run-store", str(tmp_path / "runs.db")]
            assert await telemetry("--once", *store, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url) == 0
        assert collector.outline() == OUTLINE
        assert [row.id for row in await RunStore(tmp_path / "runs.db").list_tasks()] == [task.id]
        assert await telemetry("--forget") == 0
        assert not await client.consumers()
