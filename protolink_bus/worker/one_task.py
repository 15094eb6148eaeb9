"""`Flow.execute`: a worker and a client that last for one task."""

import asyncio
import os
from contextlib import AsyncExitStack, suppress
from typing import Any

from protolink_bus.agent import Agent
from protolink_bus.bus import memory
from protolink_bus.client import AgentClient
from protolink_bus.data.ids import new_id
from protolink_bus.data.task import Task
from protolink_bus.errors import ProtolinkError
from protolink_bus.settings import Settings
from protolink_bus.worker.worker import Worker


async def execute(
    entry: Agent, members: list[Agent], task: Task | str, self_contained: bool, options: dict[str, Any]
) -> Task:
    settings = {name: value for name, value in options.items() if name not in ("approval_handler", "name")}
    private = self_contained and not (settings.get("url") or os.environ.get(Settings.variable("url")))
    async with AsyncExitStack() as stack:
        if private:
            settings["url"] = f"memory://{new_id()}"
            stack.callback(memory.forget, settings["url"])
        # The client first: it says that the bus is down, where a worker would wait for it.
        client = await stack.enter_async_context(AgentClient(**options | settings))
        if entry not in members:
            stack.push_async_callback(_unregister, client, entry.name)
        await stack.enter_async_context(Worker(entry, *members, **settings))
        task_id = await client.submit(entry.name, task)
        try:
            # On a private bus nobody could answer a request.
            return await client.wait(task_id, until_end=not private)
        except asyncio.CancelledError:
            with suppress(ProtolinkError):
                await client.cancel_task(task_id, "Its caller no longer waits for it.")
            raise


async def _unregister(client: AgentClient, name: str) -> None:
    with suppress(ProtolinkError):
        await client.remove_agent(name)
