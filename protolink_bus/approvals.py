"""Putting a request to an approval handler, which an agent or a client may have."""

from collections.abc import Callable
from typing import Any

import msgspec

from protolink_bus.data.requests import Answer, ApprovalDecision, ApprovalRequest
from protolink_bus.data.values import to_json
from protolink_bus.errors import UsageError
from protolink_bus.functions import call_function


async def decide(handler: Callable[..., Any] | None, request: ApprovalRequest, who: str) -> Answer | None:
    """An approval handler's answer. None leaves the request to a person."""
    # It gets a copy: what it might change is not what would run.
    copy = handler and msgspec.convert(to_json(request, "The request"), ApprovalRequest)
    decision = handler and await call_function(handler, copy)
    if decision is None:
        return None
    if isinstance(decision, bool):
        decision = ApprovalDecision(decision)
    if not isinstance(decision, ApprovalDecision):
        raise UsageError(f"An approval handler returns a bool, an ApprovalDecision or None, not {decision!r}.")
    verdict: Any = "approve" if decision.approved is True else "deny"
    return Answer(request.id, request.digest, verdict, reason=decision.reason, decided_by=decision.decided_by or who)
