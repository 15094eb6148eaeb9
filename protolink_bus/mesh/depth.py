"""How many tasks wait for a worker."""

from protolink_bus.mesh import Mesh


async def queue_depth(mesh: Mesh, agent: str) -> int:
    """The tasks that no worker has taken, and those that wait since their worker has died or left."""
    backlog = await mesh.queues.backlog(agent)
    if not backlog.delivered:  # it may have no consumer to count for us
        return backlog.waiting or await mesh.queues.count(agent)
    card = (await mesh.registry.cards()).get(agent)
    if not (card and card.replicas):
        return backlog.waiting + backlog.taken
    if mesh.registry.lacks_room(agent):  # what its workers have put back counts as taken
        return backlog.waiting + max(backlog.taken - mesh.registry.held(agent), 0)
    # The server hands those out first, so they wait only while no replica has a slot.
    if backlog.pulls or backlog.taken <= mesh.registry.held(agent):
        return backlog.waiting
    left_behind = 0
    async for task_id in mesh.queues.taken(agent, backlog.delivered):
        head = await mesh.journals.head(task_id, agent)
        left_behind += bool(head and not head.state.ended and not (head.holder and head.replica in card.replicas))
    return backlog.waiting + left_behind
