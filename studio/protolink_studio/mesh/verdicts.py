"""What became of a request that has left the inbox."""

from typing import Any

from protolink_bus.data.failure import without_details
from protolink_bus.data.ids import now
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.history import ANSWERS
from protolink_bus.mesh.inbox import task_of

_WITHDRAWN = {"verdict": "withdraw"}


async def read_verdict(mesh: Mesh, request_id: str) -> Any:
    """Its answer, or a verdict of `expire` or `withdraw`. None while it is open."""
    history = await mesh.journals.load(task_of(request_id))
    request = next((each for each in history.requests.values() if each.id == request_id), None) if history else None
    if request:
        if answer := await mesh.inbox.stored_answer(request):
            return answer
        history = await mesh.journals.load(request.task_id)  # an answer that has just left the queue is here now
    if history is None:
        return _WITHDRAWN
    for event in history.events:
        if event.type in ANSWERS.values() and event.payload["answer"]["request_id"] == request_id:
            return without_details(event.payload["answer"])
    if request is None or await mesh.cancels.find(history.lineage):
        return _WITHDRAWN
    return {"verdict": "expire"} if request.expires_at and request.expires_at <= now() else None
