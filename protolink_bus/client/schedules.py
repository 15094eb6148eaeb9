"""The schedules of a mesh, with their next and last runs."""

import asyncio
from contextlib import suppress

from protolink_bus.data.schedules import Schedule
from protolink_bus.errors import NotFoundError
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.status import get_task


async def list_schedules(mesh: Mesh, agent: str | None) -> list[Schedule]:
    if agent is not None:
        await mesh.registry.require(agent)
    schedules = [
        Schedule(card.name, name, listing["cron"], listing["tz"])
        for card in (await mesh.registry.cards()).values()
        if agent in (None, card.name)
        for name, listing in mesh.schedules.listed(card).items()
    ]
    await asyncio.gather(*(_add_runs(mesh, each) for each in schedules))
    return schedules


async def _add_runs(mesh: Mesh, schedule: Schedule) -> None:
    if not (record := (await mesh.schedules.load(schedule.agent, schedule.name)).record):
        return
    if record.cron:  # after a rollback, an older card's may be the one in force
        schedule.cron, schedule.tz = record.cron, record.tz
    schedule.next_run, schedule.last_skipped, schedule.problem = record.next, record.skipped, record.problem
    if record.last:
        schedule.last_run, schedule.last_task_id = record.last.time, record.last.task_id
        with suppress(NotFoundError):
            schedule.last_state = (await get_task(mesh, record.last.task_id)).state
