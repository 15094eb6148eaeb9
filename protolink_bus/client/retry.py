"""Submitting a task again, on the results that it already has."""

from protolink_bus.client import events
from protolink_bus.client.submit import prepare
from protolink_bus.data.ids import root_of
from protolink_bus.data.task import Task
from protolink_bus.data.wire import Retry, Submission
from protolink_bus.errors import ConflictError, NotFoundError, UsageError, suggest
from protolink_bus.mesh import Mesh, status
from protolink_bus.mesh.history import History


async def retry(mesh: Mesh, task_id: str, from_step: str | None, repeat_effects: bool) -> str:
    if task_id != root_of(task_id):
        raise UsageError(f"Task {task_id} was delegated. Retry its root, {root_of(task_id)}.")
    if not (state := (await status.get_task(mesh, task_id)).state).ended:
        raise ConflictError(f"Task {task_id} is still {state}. Wait for it, or cancel it first.")
    found = await status.locate(mesh, task_id)
    old = status.submitted(found)
    new = Task(messages=old.messages, artifacts=old.artifacts, metadata=old.metadata, flow_state=old.flow_state)
    before = None if from_step is None else await _cursor_of(mesh, task_id, from_step)
    earlier = Retry(task_id, before, repeat_effects) if isinstance(found, History) else None
    await mesh.registry.require(found.agent)
    await mesh.queues.submit(found.agent, Submission(prepare(new, old.context)[0], retry=earlier))
    return new.id


async def _cursor_of(mesh: Mesh, task_id: str, step: str) -> str | None:
    """Where the tree first came to a step of this name, key or cursor."""
    firsts: dict[tuple[str, str], str | None] = {}
    names: set[str] = set()
    async for event in events.of_tree(mesh, task_id, None, follow=False):
        first = firsts.setdefault((event.task_id, event.step), event.cursor) if event.step else event.cursor
        names |= {event.payload["name"]} if event.step and "name" in event.payload else set()
        if step in (event.cursor, event.step) or (event.step and step == event.payload.get("name")):
            return first
    raise NotFoundError(f"Task {task_id} has no step {step!r}.{suggest(step, names)}")
