"""A task's requests as MCP's forms, and the filled-in forms as answers."""

from typing import Any

from mcp import types

from protolink_bridges.inbound.answers import DECISIONS, Answer
from protolink_bridges.inbound.doors.door import describe, typed_result
from protolink_bus.data.requests import InboxRequest


def form(request: InboxRequest) -> types.ElicitRequestFormParams:
    """No field has a default, so a client that accepts a form blindly has decided nothing."""
    fields: dict[str, Any]
    if request.kind == "question":
        fields = {"answer": {"type": "string", "title": "Answer"}}
    else:
        fields = {
            "decision": {"type": "string", "title": "Decision", "enum": list(DECISIONS[request.kind])},
            "reason": {"type": "string", "title": "Reason"},
        }
    if request.kind == "outcome":
        fields["value"] = {"type": "string", "title": "Result", "description": "If it took effect: JSON, or text"}
    schema = {"type": "object", "properties": fields, "required": list(fields)[:1]}
    return types.ElicitRequestFormParams(message=describe(request), requested_schema=schema)


def answer(request: InboxRequest, filled: object) -> Answer | None:
    """None leaves the request open."""
    if not isinstance(filled, types.ElicitResult):
        return None
    if filled.action == "decline" and request.kind == "approval":
        return Answer(request.id, "deny")
    if filled.action != "accept":
        return None
    fields: dict[str, Any] = filled.content or {}
    if request.kind == "question":
        return None if fields.get("answer") is None else Answer(request.id, "reply", fields["answer"])
    decision, value, reason = fields.get("decision", ""), fields.get("value"), fields.get("reason")
    if decision not in DECISIONS[request.kind] or (decision == "result" and value is None):
        return None
    value = typed_result(value) if isinstance(value, str) else value
    return Answer(request.id, decision, value, str(reason) if reason else None)
