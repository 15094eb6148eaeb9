"""Putting a request to an approval handler, which an agent or a client may have, and reading an edit."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from protolink_bus.data.requests import Answer, ApprovalDecision, ApprovalRequest
from protolink_bus.data.values import MASK, canonical, encode, to_json
from protolink_bus.errors import InvalidArgumentsError, UsageError
from protolink_bus.functions import call_function

Decision = bool | ApprovalDecision | None
ApprovalHandler = Callable[[ApprovalRequest], Decision | Awaitable[Decision]]

_NOT_EDITABLE = {
    "step": "it is a step, whose arguments are its code's",
    "agent.call": "it is a task for another agent",
    "tool.call": "it is another framework's tool, or a worker of release 0.1.0 has asked",
}


async def decide(handler: ApprovalHandler | None, request: ApprovalRequest, who: str) -> Answer | None:
    """An approval handler's answer. None leaves the request to a person."""
    if request.follows:  # the handler may be the one whose edit has failed, and would make it for ever
        return None
    # It gets a copy: what it might change is not what would run.
    copy = handler and msgspec.convert(to_json(request, "The request"), ApprovalRequest)
    decision = handler and await call_function(handler, copy)
    if decision is None:
        return None
    if isinstance(decision, bool):
        decision = ApprovalDecision(decision)
    if not isinstance(decision, ApprovalDecision):
        raise UsageError(f"An approval handler returns a bool, an ApprovalDecision or None, not {decision!r}.")
    answer = Answer(request.id, request.digest, "deny", reason=decision.reason, decided_by=decision.decided_by or who)
    if decision.approved is True:
        answer.verdict, answer.value = (
            "approve" if decision.args is None else "edit",
            to_json(decision.args, "The edit"),
        )
    return answer


def changes_to(request: ApprovalRequest, args: Any) -> dict[str, Any]:
    """Those of `args` that differ from what the request shows. Raises if they cannot be changed."""
    action = request.action
    if not isinstance(args, dict):
        raise InvalidArgumentsError(f"An edit is an object of arguments by name, not a {type(args).__name__}.")
    shown = action.payload
    changes = {
        name: each for name, each in args.items() if name not in shown or canonical(each) != canonical(shown[name])
    }
    if changes and request.input_schema is None:
        raise UsageError(
            f"{action.name!r} cannot be edited: {_NOT_EDITABLE[action.kind]}. Approve or deny it as it is."
        )
    for name in changes:
        if MASK.encode() in encode(shown.get(name)):  # the tool would get the mask, or the journal the secret
            raise UsageError(f"{name!r} holds a secret, and so cannot be edited.")
    return changes
