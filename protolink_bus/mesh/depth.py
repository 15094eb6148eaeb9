"""How many tasks wait for a worker."""

import asyncio

from protolink_bus.bus import Backlog
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.subjects import LANES


async def queue_depth(mesh: Mesh, agent: str) -> int:
    """The tasks that no worker has taken, and those that wait since their worker has died or left."""
    lanes = await mesh.queues.lanes_in_use(agent, LANES)
    backlogs = dict(zip(lanes, await asyncio.gather(*(_backlog(mesh, agent, lane) for lane in lanes)), strict=True))
    waiting, taken = sum(each.waiting for each in backlogs.values()), sum(each.taken for each in backlogs.values())
    if not taken:
        return waiting
    card = (await mesh.registry.cards()).get(agent)
    if not (card and card.replicas):
        return waiting + taken
    if mesh.registry.lacks_room(agent):  # what its workers have put back counts as taken
        return waiting + max(taken - mesh.registry.held(agent), 0)
    # The server hands those out first, so they wait only while no replica has a slot.
    if all(each.pulls for each in backlogs.values()) or taken <= mesh.registry.held(agent):
        return waiting
    for lane, backlog in backlogs.items():
        async for task_id in mesh.queues.taken(agent, lane, backlog.delivered):
            head = await mesh.journals.head(task_id, agent)
            if head and not head.state.ended and not (head.holder and head.replica in card.replicas):
                waiting += 1
    return waiting


async def _backlog(mesh: Mesh, agent: str, lane: str) -> Backlog:
    backlog = await mesh.queues.backlog(agent, lane)
    if backlog.delivered or backlog.waiting:
        return backlog
    return Backlog(await mesh.queues.count(agent, lane), 0)  # it may have no consumer to count for us
