"""The prompts that the pages gave the running project. A task outlives its worker, so the next Run would resume it."""

import asyncio
import os
import socket
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

from protolink_bus import AgentClient, RunContext, TaskState
from protolink_bus.errors import ConflictError, NotFoundError, ProtolinkError

PATIENCE_SECONDS = 8
REACH = 2_000
"""How many of an agent's newest tasks are searched for the prompts of a server that was killed."""


class Prompts:
    """Tasks that other clients sent are not here, so they stay on the bus."""

    def __init__(self, bus: Mapping[str, Any] | None) -> None:
        self._bus = bus
        self._under_way: set[str] = set()
        self._waiting: set[str] = set()

    def add(self, task_id: str) -> RunContext:
        """Gives the context to send it with, by which the next server knows it if this one is killed."""
        self._under_way.add(task_id)
        return RunContext(metadata={"studio_host": socket.gethostname(), "studio_pid": os.getpid()})

    def resume(self) -> None:
        """A project runs again, so those that waited for a person can go on."""
        self._under_way |= self._waiting
        self._waiting.clear()

    async def cancel_unfinished(self, agents: Collection[str] = ()) -> None:
        """One that waits for a person was not cut off, and stays. If the bus is away, the next call tries again.

        For `agents`, those of an earlier server on this machine count too.
        """
        if self._bus is None or not (self._under_way or agents):
            return
        with suppress(ProtolinkError, TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS), AgentClient(name="studio", **self._bus) as client:
                known = [card.name for card in await client.discover(down=True, hidden=True) if card.name in agents]
                await asyncio.gather(*(self._adopt(client, agent) for agent in known))
                await asyncio.gather(*(self._cancel(client, task_id) for task_id in list(self._under_way)))

    async def _adopt(self, client: AgentClient, agent: str) -> None:
        seen, mark = count(), {"studio_host": socket.gethostname()}
        for row in await client.list_tasks(agent=agent, metadata=mark, limit=None, stop=lambda _: next(seen) >= REACH):
            if not (row.state.ended or row.id in self._waiting or _is_other_server(row.context.metadata)):
                self._under_way.add(row.id)

    async def _cancel(self, client: AgentClient, task_id: str) -> None:
        with suppress(ConflictError, NotFoundError):  # it has ended, or expired
            if await _stopped_for_a_person(client, task_id):
                self._waiting.add(task_id)
            else:
                await client.cancel_task(task_id, "The project was stopped in the Studio.")
        self._under_way.discard(task_id)


async def _stopped_for_a_person(client: AgentClient, task_id: str) -> bool:
    """By the journals, since the person may have answered while no worker was up."""
    if (await client.get_task(task_id)).state.ended:
        return False
    heads = [await client.mesh.journals.head(task.id, task.agent) for task in await client.get_tree(task_id)]
    return any(head and head.state is TaskState.INPUT_REQUIRED for head in heads)


def _is_other_server(metadata: Mapping[str, Any]) -> bool:
    """Whether a Studio that is still up sent it. In a container, a new server may get the pid of the last."""
    pid = metadata.get("studio_pid")
    if not isinstance(pid, int) or pid <= 0 or pid == os.getpid():
        return False
    try:
        os.kill(pid, 0)  # signal 0 only asks
    except (OSError, OverflowError):
        return False
    return True
