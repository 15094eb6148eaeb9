"""pydantic-ai's own suite for durable execution engines. A run recovers on a new mesh, from a copy of its journal."""

import uuid
from contextlib import asynccontextmanager

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from protolink_bus import AgentClient, Worker
from protolink_bus.adapters import wrap
from protolink_bus.adapters.pydantic_ai.durability import Durability
from protolink_bus.bus import memory
from protolink_bus.data.task import TaskState
from protolink_bus.data.values import encode
from protolink_bus.data.wire import JournalEntry, Wake

DONE = ("llm.call.completed", "action.completed", "step.completed")
FAILED = ("llm.call.failed", "action.failed")


class Engine:
    name = "protolink-bus"

    def __init__(self):
        self._runs = {}

    def durability(self):
        return Durability()

    async def run(self, agent, prompt):
        self._agent = wrap(agent, "agent")
        async with self._mesh() as client:
            return await self._outcome(client, await client.submit("agent", prompt))

    async def recover(self, run, *, after=None):
        events = self._runs[run.id]
        units = [place for place, event in enumerate(events) if event.type in DONE]
        kept = events[: units[-1 if after is None else after - 1] + 1]
        async with self._mesh() as client:
            mesh, entry = client.mesh, JournalEntry(TaskState.WORKING, kept, "crashed")
            await mesh.bus.append(mesh.subjects.journal_stream, mesh.subjects.journal(run.id, "agent"), encode(entry))
            await mesh.queues.wake("agent", run.id, Wake())
            recovered = await self._outcome(client, run.id)
            assert "task.resumed" in [event.type for event in (await mesh.journals.load(run.id)).events]
            return recovered

    @asynccontextmanager
    async def _mesh(self):
        url = f"memory://{uuid.uuid4().hex}"
        async with Worker(self._agent, url=url), AgentClient(url=url) as client:
            yield client
        memory.forget(url)

    async def _outcome(self, client, task_id):
        task = await client.wait(task_id, timeout=20)
        events = (await client.mesh.journals.load(task_id)).events
        self._runs.setdefault(task_id, events)
        units, failed = ([each.payload["name"] for each in events if each.type in types] for types in (DONE, FAILED))
        return EngineRun(task_id, task.failure.exception() if task.failure else task.result, units, failed=failed)


class TestConformance(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self):
        return Engine()
