"""An agent served by the official A2A SDK."""

import asyncio
import socket
from contextlib import asynccontextmanager, nullcontext

import uvicorn
from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCard, Message, Part, Role
from starlette.applications import Starlette


class Oracle(AgentExecutor):
    def __init__(self):
        self.heard, self.contexts, self.canceled, self.gate = [], [], [], asyncio.Event()

    async def execute(self, context, event_queue):
        self.heard.append(said := context.get_user_input())
        self.contexts.append(context.context_id)
        if said == "quick":
            return await event_queue.enqueue_event(
                Message(message_id="m", role=Role.ROLE_AGENT, parts=[Part(text="Done.")])
            )
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        if said in ("ask", "again"):
            return await task.requires_input(task.new_agent_message([Part(text=f"Which city? ({said})")]))
        await task.start_work()
        if said == "fail":
            return await task.failed(task.new_agent_message([Part(text="No forecast.")]))
        await task.add_artifact([Part(text="Sunny ")], "forecast")
        if said == "slow":
            await self.gate.wait()
        await task.add_artifact([Part(text=f"in {said}.")], "forecast", append=True, last_chunk=True)
        return await task.complete()

    async def cancel(self, context, event_queue):
        self.canceled.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


@asynccontextmanager
async def served(binding="JSONRPC", version="1.0", streaming=True):
    oracle, listener = Oracle(), socket.create_server(("127.0.0.1", 0))
    oracle.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    card = AgentCard(
        name="Oracle",
        description="Tells the weather.",
        capabilities={"streaming": streaming},
        skills=[{"id": "forecast", "name": "Forecast", "description": "For a city."}],
        supported_interfaces=[{"url": oracle.url, "protocol_binding": binding, "protocol_version": version}],
    )
    handler = DefaultRequestHandler(oracle, InMemoryTaskStore(), card)
    routes = create_jsonrpc_routes(handler, "/", enable_v0_3_compat=version == "0.3") + create_rest_routes(handler)
    app = Starlette(routes=create_agent_card_routes(card) + routes)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=1))
    server.capture_signals = nullcontext
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield oracle
    finally:
        oracle.gate.set()
        server.should_exit = True
        await serving
