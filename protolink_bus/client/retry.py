"""Submitting a task again, on the results that it already has."""

from contextlib import aclosing

from protolink_bus.client import events
from protolink_bus.client.submit import prepare
from protolink_bus.data.ids import retry_id, root_of, under_tenant
from protolink_bus.data.task import Task
from protolink_bus.data.wire import Retry, Submission
from protolink_bus.errors import ConflictError, DeletedError, NotFoundError, UsageError, suggest
from protolink_bus.mesh import Mesh, status
from protolink_bus.mesh.history import History
from protolink_bus.mesh.queues import Queued


async def retry(mesh: Mesh, task_id: str, from_step: str | None, repeat_effects: bool) -> str:
    if task_id != root_of(task_id):
        raise UsageError(f"Task {task_id} was delegated. Retry its root, {root_of(task_id)}.")
    found, new_id = await newest_attempt(mesh, task_id)
    if isinstance(found, History) and found.submission.if_busy == "steer" and found.state.ended:
        turn = found.outcome().metadata.get("steered") or await mesh.steering.taken_by(task_id)
        if turn:  # which has done the work, and has this task's message on record
            return await retry(mesh, turn, from_step, repeat_effects)
    newest, old = found.task_id, status.submitted(found)
    if not (state := (await status.get_task(mesh, newest)).state).ended:
        subject = f"Task {task_id}" if newest == task_id else f"The retry of {task_id}, {newest},"
        raise ConflictError(f"{subject} is still {state}. Wait for it, or cancel it first.")
    if (undoing := await _cleanup_steps(mesh, newest)) and from_step is None:
        raise ConflictError(
            f"The clean-up of {newest} ran {undoing[0]!r}, which may have undone earlier steps."
            " Say from which step to start again."
        )
    new = Task(
        id=new_id, messages=old.messages, artifacts=old.artifacts, metadata=old.metadata, flow_state=old.flow_state
    )
    before = None if from_step is None else await _cursor_of(mesh, task_id, from_step)
    retried = newest if isinstance(found, History) else _retried_by(found)
    earlier = Retry(retried, before, repeat_effects) if retried else None
    await mesh.registry.require(found.agent)
    await mesh.queues.submit(found.agent, Submission(prepare(new, old.context)[0], retry=earlier))
    return new_id


async def newest_attempt(mesh: Mesh, task_id: str) -> tuple[History | Queued, str]:
    """And the id of its retry. Attempts form one line, so that each knows the effects of all before it."""
    found = await status.locate(mesh, task_id)
    while True:
        task = status.submitted(found)
        next_id = under_tenant(task.context.tenant if task.context else None, retry_id(task.id, task.created_at))
        try:
            found = await status.locate(mesh, next_id)
        except DeletedError:
            raise ConflictError(f"The retry of {found.task_id} was deleted, with what it knew of effects.") from None
        except NotFoundError:
            return found, next_id


def _retried_by(queued: Queued) -> str | None:
    """An attempt that never began has no journal to lead to those before it."""
    return queued.body.retry.task_id if isinstance(queued.body, Submission) and queued.body.retry else None


async def _cleanup_steps(mesh: Mesh, task_id: str) -> list[str]:
    """Those of the whole tree, once its clean-ups are over."""
    tree = await mesh.journals.tree(task_id)
    if unended := [each for each in tree if not each.state.ended]:
        for each in unended:
            await _wait_for_cleanup(mesh, each)
        tree = await mesh.journals.tree(task_id)
    return [name for each in tree for name in each.cleanup_steps()]


async def _wait_for_cleanup(mesh: Mesh, history: History) -> None:
    async with aclosing(status.changes(mesh, history.task_id)) as changes:
        async for task in changes:
            if status.is_over(task):
                break
    head = await mesh.journals.head(history.task_id, history.agent)
    if head and not head.state.ended and any(each.type == "action.started" for each in history.events):
        raise ConflictError(f"Task {history.task_id} has yet to clean up. Start a worker for {history.agent!r} first.")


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
