"""What each view shows, read from a client. The HTTP API and the static file give the same values."""

import asyncio
import time
from typing import Any

import msgspec

from protolink_bus import AgentClient, TaskState, TaskSummary
from protolink_bus.telemetry import RunStore

from .conversation import turn_ahead
from .metrics import Metrics
from .runs import read_page

PAGE = 50
"""Rows in a page of runs, and requests in the inbox."""
REACH = 2_000
"""The tasks that one request looks at. The bus has no index to search."""


async def read_runs(tasks: AgentClient | RunStore, **filters: Any) -> dict[str, Any]:
    page = await read_page(tasks, PAGE, REACH, **filters)
    if isinstance(tasks, AgentClient):
        page["runs"] = await asyncio.gather(*(_with_true_end(tasks, row) for row in page["runs"]))
    return page


async def _with_true_end(client: AgentClient, row: TaskSummary) -> TaskSummary:
    """A canceled run has no time of ending until a worker records one."""
    if row.state is not TaskState.CANCELED:
        return row
    head = await client.mesh.journals.head(row.id, row.agent)
    return row if head and head.state.ended else msgspec.structs.replace(row, updated_at=None)


async def read_task(tasks: AgentClient | RunStore, task_id: str) -> dict[str, Any]:
    """The task, with the turn that it waits `behind` and the agents that are `down`, if any."""
    task = await tasks.get_task(task_id)
    fields: dict[str, Any] = msgspec.to_builtins(task)
    if isinstance(tasks, AgentClient) and not task.state.ended:
        if ahead := await turn_ahead(tasks, task):
            fields["behind"] = ahead
        if down := [name for name, card in (await tasks.mesh.registry.cards()).items() if not card.replicas]:
            fields["down"] = down
    return fields


async def read_run(tasks: AgentClient | RunStore, task_id: str) -> dict[str, Any]:
    """The task is read first: if it has ended, the events hold its end."""
    task = await read_task(tasks, task_id)
    return {"task": task, "events": [event async for event in tasks.events(task_id, follow=False)]}


async def read_deleted(client: AgentClient, ids: list[str]) -> list[str]:
    """Those of these root tasks that were deleted or erased."""
    heads = await asyncio.gather(*map(client.mesh.journals.head, ids))
    return [id for id, head in zip(ids, heads, strict=True) if head and head.replica == "~deleted"]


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
        schedules = await self.client.schedules()
        return [
            {"card": card, "queue_depth": depth, "schedules": [each for each in schedules if each.agent == card.name]}
            for card, depth in zip(cards, depths, strict=True)
        ]

    async def inbox(self, group: str | None = None, tenant: str | None = None) -> dict[str, Any]:
        """`elsewhere` has the ids of the open requests that are not this group's and this tenant's."""
        every = await self.client.inbox()
        groups = {each.id: getattr(each, "group", None) for each in every}
        requests = every if tenant is None else await self.client.inbox(tenant=tenant)
        requests = [each for each in requests if group in (None, getattr(each, "group", None))]
        shown = {each.id for each in requests}
        return {
            "requests": requests[:PAGE],
            "total": len(requests),
            "groups": sorted(set(filter(None, groups.values()))),
            "elsewhere": [id for id in groups if id not in shown],
        }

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
