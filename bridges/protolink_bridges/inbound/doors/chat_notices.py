"""A task's request as a chat message, and the user's next message as its answer.

The message ends in a reference. It comes back with the history, so any replica can tell what the user is answering.
"""

import re
from typing import Any

from protolink_bridges.inbound.answers import DECISIONS, Answer, may_answer
from protolink_bridges.inbound.auth import Caller
from protolink_bridges.inbound.doors.chat_request import Said
from protolink_bridges.inbound.doors.door import describe, typed_result
from protolink_bus import Task
from protolink_bus.data.requests import InboxRequest

_REFERENCE = re.compile(r"\(request (((?:[0-9a-f]{16}-)?[0-9a-f]{24,32})(?:~\w+)?@[0-9a-f]{12})\)\s*\Z")
_HOW = {
    "question": "",
    "approval": 'Reply "approve" or "deny".',
    "outcome": 'Reply "retry" to run it again, "fail", or "result: " and what it gave.',
}
_NOT_YOURS = 'Someone with the right to approve must decide this. Send any message to look again, or "cancel".'


def notice(task: Task, caller: Caller) -> str:
    request = next((each for each in task.requests if may_answer(caller, each.kind)), task.requests[0])
    how = _HOW[request.kind] if may_answer(caller, request.kind) else _NOT_YOURS
    return "\n\n".join(filter(None, [describe(request), how, f"(request {request.id})"]))


def reference(said: Said) -> tuple[str, str] | None:
    """The ids of the request that the message is a notice of, and of its root task."""
    found = _REFERENCE.search(said.text[-200:]) if said.role == "assistant" else None
    return (found[1], found[2]) if found else None


def without_reference(said: Said) -> Said:
    """For an agent's eyes, whose model would copy the form."""
    return Said(said.role, said.text.rpartition("(request ")[0].rstrip()) if reference(said) else said


def has_shown(said: Said, request: InboxRequest) -> bool:
    """A reference alone could stand under any text, such as a model's."""
    return "".join(describe(request).split()) in "".join(said.text.split())


def is_cancel(request: InboxRequest, said: Said) -> bool:
    return request.kind != "question" and _word(said.text) == "cancel"


def answer(request: InboxRequest, said: Said) -> Answer | None:
    """Only the very word lets an action run. "Approve: if it is under 50" does not."""
    if request.kind == "question":
        return Answer(request.id, "reply", said.text) if said.text else None
    first, _, rest = said.text.partition(":")
    decision: Any = _word(first)
    rest = rest.strip()
    if decision not in DECISIONS[request.kind]:
        return None
    if decision == "result":
        return Answer(request.id, decision, typed_result(rest)) if rest else None
    if rest and decision in ("approve", "retry"):
        return None
    return Answer(request.id, decision, reason=rest or None)


def _word(text: str) -> str:
    return text.strip().strip('".!').lower()
