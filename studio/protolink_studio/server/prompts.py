"""The prompts that the pages gave the running project. A task outlives its worker, so the next Run would resume it."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from protolink_bus import AgentClient
from protolink_bus.errors import ConflictError, NotFoundError, ProtolinkError

PATIENCE_SECONDS = 8


class Prompts:
    """Tasks that other clients sent are not here, so they stay on the bus."""

    def __init__(self, bus: Mapping[str, Any]) -> None:
        self._bus = bus
        self._under_way: set[str] = set()
        self._waiting: set[str] = set()

    def add(self, task_id: str) -> None:
        self._under_way.add(task_id)

    def resume(self) -> None:
        """A project runs again, so those that waited for a person can go on."""
        self._under_way |= self._waiting
        self._waiting.clear()

    async def cancel_unfinished(self) -> None:
        """One that waits for a person was not cut off, and stays. If the bus is away, the next call tries again."""
        if not self._under_way:
            return
        with suppress(ProtolinkError, TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS), AgentClient(name="studio", **self._bus) as client:
                await asyncio.gather(*(self._cancel(client, task_id) for task_id in list(self._under_way)))

    async def _cancel(self, client: AgentClient, task_id: str) -> None:
        with suppress(ConflictError, NotFoundError):  # it has ended, or expired
            if (await client.get_task(task_id)).requests:
                self._waiting.add(task_id)
            else:
                await client.cancel_task(task_id, "The project was stopped in the Studio.")
        self._under_way.discard(task_id)
