"""A delayed task stays among the signals until it is due. Only then does it join its lane and its conversation."""

from contextlib import suppress

from msgspec.structs import replace

from protolink_bus.client import busy
from protolink_bus.errors import NotFoundError
from protolink_bus.mesh import Mesh, status
from protolink_bus.mesh.queues import Queued, session_of


async def release(mesh: Mesh, message: Queued) -> None:
    """Submit it again, if it is a delayed one. After a crash that is repeated, and the journal's fence runs it once."""
    if not (delayed := status.submission_of(message)).due:
        return
    submission = replace(delayed, due=None)
    if not await mesh.journals.head(message.task_id, message.agent):
        await mesh.queues.submit(message.agent, submission, is_accepted=True)
    session = session_of(submission)
    if session and submission.if_busy == "interrupt" and not await mesh.cancels.find([message.task_id]):
        with suppress(NotFoundError):  # it has been erased
            await busy.interrupt(mesh, message.agent, session, message.task_id)
