"""What must hold of every tree, whatever has happened to its workers."""

import asyncio
from collections import defaultdict


async def stored(client, task_id):
    return [event async for event in client.events(task_id, follow=False) if event.sequence]


async def types(client, task_id):
    return [event.type for event in await stored(client, task_id)]


def assert_whole(events):
    """Each task's events are numbered from 1 with no gap, and only the last one ends it."""
    by_task = defaultdict(list)
    for event in events:
        by_task[event.task_id].append(event)
    assert by_task
    for own in by_task.values():
        assert [event.sequence for event in own] == list(range(1, len(own) + 1))
        assert [event for event in own if event.final] == own[-1:]


async def queued(client):
    """The subjects of all that is still in the agents' queues."""
    mesh = client.mesh
    return await mesh.bus.subjects(mesh.subjects.tasks_stream, f"{mesh.subjects.prefix}.tasks.>")


async def drained(client):
    """Wait until every queue message is acknowledged."""
    while await queued(client):
        await asyncio.sleep(0.05)


async def parked(client, task_id):
    """Wait until the task has a journal, and no worker holds it."""
    while not (head := await client.mesh.journals.head(task_id)) or head.holder:
        await asyncio.sleep(0.02)


async def requests(client, task_id=None, count=1):
    """Wait until the inbox holds this many."""
    while len(found := await client.inbox(task_id)) != count:
        await asyncio.sleep(0.02)
    return found
