"""What each view shows, read from a client. The HTTP API and the static file give the same values."""

import asyncio
import time
from typing import Any

from protolink_bus import AgentClient, TaskSummary
from protolink_bus.telemetry import RunStore

from .metrics import Metrics

PAGE = 50
"""Rows in a page of runs, and requests in the inbox."""
REACH = 2_000
"""The tasks that one request looks at. The bus has no index to search."""


async def read_runs(tasks: AgentClient | RunStore, **filters: Any) -> dict[str, Any]:
    """A page, and the `before` of the next if there is one. `searched_to` says how far back an unfilled one got."""
    seen: list[TaskSummary] = []

    def far_enough(row: TaskSummary) -> bool:
        seen.append(row)
        return len(seen) > REACH

    if isinstance(tasks, AgentClient):
        filters["stop"] = far_enough
    rows = await tasks.list_tasks(limit=PAGE + 1, **filters)
    if len(rows) <= PAGE and len(seen) > REACH:
        return {"runs": rows, "next": seen[REACH - 1].cursor, "searched_to": seen[REACH - 1].created_at}
    return {"runs": rows[:PAGE], "next": rows[PAGE - 1].cursor if len(rows) > PAGE else None, "searched_to": None}


async def read_run(tasks: AgentClient | RunStore, task_id: str) -> dict[str, Any]:
    """The task is read first: if it has ended, the events hold its end."""
    task = await tasks.get_task(task_id)
    return {"task": task, "events": [event async for event in tasks.events(task_id, follow=False)]}


class Reader:
    """What only a bus has."""

    def __init__(self, client: AgentClient) -> None:
        self.client = client
        self._metrics = Metrics()
        self._counting: asyncio.Task[None] | None = None

    async def agents(self) -> list[dict[str, Any]]:
        """Those that are up come first: each name that was ever served stays registered."""
        cards = sorted(await self.client.discover(down=True, hidden=True), key=lambda card: not card.replicas)
        depths = await asyncio.gather(*(self.client.queue_depth(card.name) for card in cards))
        return [{"card": card, "queue_depth": depth} for card, depth in zip(cards, depths, strict=True)]

    async def inbox(self) -> dict[str, Any]:
        requests = await self.client.inbox()
        return {"requests": requests[:PAGE], "total": len(requests)}

    async def telemetry(self, window: str, by: str, only: str | None, patience: float | None) -> dict[str, Any]:
        """The figures, after reading what is new. If that takes over `patience`, it goes on, and they say so."""
        if self._counting is None or self._counting.done():
            self._counting = asyncio.create_task(self._count(), name="telemetry")
        counting = self._counting
        await asyncio.wait([counting], timeout=patience)
        if counting.done() and not counting.cancelled():
            counting.result()
        return self._metrics.report(window, by, only, time.time()) | {"complete": counting.done()}

    async def _count(self) -> None:
        async for event in self.client.stored_events(after=self._metrics.cursor, follow=False):
            self._metrics.add(event)

    def close(self) -> None:
        if self._counting:
            self._counting.cancel()
