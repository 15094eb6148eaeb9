"""A conversation's turns, whoever sent them."""

from contextlib import suppress
from typing import Any

from protolink_bus import AgentClient, Task
from protolink_bus.errors import NotFoundError
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.status import is_over
from protolink_bus.mesh.subjects import Session, token, untoken


async def read_memory(client: AgentClient, agent: str, session_id: str, tenant: str | None) -> list[dict[str, Any]]:
    """What the agent's model remembers, by task. That outlasts the tasks, and takes no search."""
    try:
        turns = await client.export_conversation(agent, session_id, tenant=tenant)
    except NotFoundError:
        return []
    found: dict[str, dict[str, Any]] = {}
    for turn in turns:
        prompt, *rest = turn.messages[turn.prompt_index :]
        first = {"id": turn.task_id, "created_at": turn.timestamp, "prompt": prompt.content}
        said = [message.content for message in rest if message.role == "assistant" and message.content]
        found.setdefault(turn.task_id, first).setdefault("said", []).extend(said)
    return list(found.values())


async def turn_ahead(client: AgentClient, task: Task) -> dict[str, Any] | None:
    """The turn that holds this one up: its `id`, and whether it `needs_person`."""
    context = task.context
    if task.state.ended or not (task.agent and context and context.session_id) or context.ancestors:
        return None
    for task_id in await _line(client.mesh, task.agent, Session(context.session_id, context.tenant)):
        if task_id == task.id:
            break
        with suppress(NotFoundError):
            if not is_over(ahead := await client.get_task(task_id)):
                return {"id": task_id, "needs_person": bool(ahead.requests)}
    return None


async def _line(mesh: Mesh, agent: str, session: Session) -> list[str]:
    """The turns that workers have taken up and not finished, in order."""
    subject = f"{mesh.subjects.prefix}.turns.{token(agent)}.{session.topic}.*.*"
    places = (each.split(".")[-2:] for each in await mesh.bus.subjects(mesh.subjects.records_stream, subject))
    return [task for _, task in sorted((int(seq), untoken(task)) for seq, task in places if seq.isdecimal())]
