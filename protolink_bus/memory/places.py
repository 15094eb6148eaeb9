"""Where a task's conversation is kept."""

from typing import NamedTuple

from protolink_bus.data.context import RunContext
from protolink_bus.memory.delegates import Mark, MarkedFolder, Owner
from protolink_bus.memory.home import Folder, Home, of_tenant
from protolink_bus.storage import Storage
from protolink_bus.storage.jetstream import JetStreamStorage


class Place(NamedTuple):
    storage: Storage
    session: str
    """The conversation's name in that storage."""


def place_of(home: Home, context: RunContext) -> Place | None:
    """None for a task that remembers nothing."""
    if (memory := context.memory) is None:
        if context.session_id is None:
            return None
        return Place(of_tenant(home.storage, context.tenant), context.session_id)
    if memory.session_id is not None:
        owner = Owner(context.agent_chain[0], memory.session_id, context.tenant)
        mark = Mark(home.agent, memory.session_id, home.has_own_storage)
        return Place(MarkedFolder(home.mesh, home.storage, owner, mark), memory.name)
    if memory.task_id is not None:
        of_task = JetStreamStorage.of_task(home.mesh, memory.task_id, home.agent)
        return Place(Folder(of_task, "delegated/"), memory.name)
    return None
