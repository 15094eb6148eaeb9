"""Checking an answer before it is sent, so that its sender learns of a mistake and the request stays open."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec

from protolink_bus.approvals import changes_to
from protolink_bus.data.requests import Answer, ApprovalRequest, InboxRequest, Question
from protolink_bus.data.values import to_json
from protolink_bus.errors import InvalidArgumentsError, UsageError


async def checked(request: InboxRequest, answer: Answer) -> Answer:
    """The answer as it is sent. Raises `UsageError`."""
    if answer.verdict == "reply" and isinstance(request, Question) and request.output_schema is not None:
        value = await asyncio.to_thread(_reply, request.output_schema, answer.value)
        return msgspec.structs.replace(answer, value=value)
    if answer.verdict == "edit" and isinstance(request, ApprovalRequest):
        if not (changes := changes_to(request, answer.value)):
            return msgspec.structs.replace(answer, verdict="approve", value=None)
        await asyncio.to_thread(_check_edit, request, changes)
        return msgspec.structs.replace(answer, value=changes)
    return answer


def _check_edit(request: ApprovalRequest, changes: dict[str, Any]) -> None:
    """What is shown has been validated, and need not fit the schema any more. So only new problems count."""
    from protolink_bus.tools.json_text import summarize
    from protolink_bus.tools.schemas import SchemaChecker  # slow to import

    problems, shown = SchemaChecker(request.input_schema or {}).problems, request.action.payload
    known = problems(shown)
    if new := [each for each in problems(shown | changes) if each not in known]:
        why = f"Wrong arguments for tool {request.action.name!r}: {summarize(new)}. The request is still open."
        raise InvalidArgumentsError(why)


def _reply(schema: dict[str, Any], value: Any) -> Any:
    """Text that does not fit is read as JSON, since a terminal or a chat can send only text."""
    from protolink_bus.tools.signature import schema_checker  # slow to import

    check = schema_checker(schema)
    if (problem := check(value)) and isinstance(value, str):
        with suppress(msgspec.DecodeError, RecursionError):
            problem = check(value := to_json(msgspec.json.decode(value), "The reply"))
    if problem:
        raise UsageError(f"The reply does not fit what was asked for: {problem}. The question is still open.")
    return value
