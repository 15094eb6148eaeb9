"""What a submit does about the turns that its conversation has not finished."""

from typing import get_args

from protolink_bus.data.task import Task
from protolink_bus.data.wire import Cancel, IfBusy
from protolink_bus.errors import BusyError, UsageError
from protolink_bus.mesh import Mesh, status
from protolink_bus.mesh.subjects import Session


def session_for(task: Task, if_busy: IfBusy) -> Session:
    if if_busy not in get_args(IfBusy):
        raise UsageError(f"if_busy is one of {', '.join(get_args(IfBusy))}, not {if_busy!r}.")
    if not (task.context and task.context.session_id):
        raise UsageError(f"if_busy={if_busy!r} is about a conversation, so the task needs a session_id.")
    return Session(task.context.session_id, task.context.tenant)


async def refuse_if_busy(mesh: Mesh, agent: str, session: Session) -> None:
    if first := await mesh.turns.after(agent, session, 0):
        raise BusyError(f"The conversation is busy with task {first.task_id}. Nothing was submitted.")


async def interrupt(mesh: Mesh, agent: str, session: Session, task_id: str) -> None:
    """Those that are queued go too, or the second of two quick interruptions would wait for the first."""
    own, earlier = status.queued_seq(await status.locate(mesh, task_id)), []
    turn = await mesh.turns.after(agent, session, 0)
    while turn and turn.seq < own:
        earlier.append(turn.task_id)
        turn = await mesh.turns.after(agent, session, turn.seq)
    for id in reversed(earlier):  # or each would begin as the one before it ends
        await mesh.cancels.send(agent, Cancel(id, f"Task {task_id} has interrupted it."))
