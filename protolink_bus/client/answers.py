"""Checking an answer before it is sent, so that its sender learns of a mistake and the request stays open."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec

from protolink_bus.data.requests import Answer, InboxRequest, Question
from protolink_bus.data.values import to_json
from protolink_bus.errors import UsageError


async def checked(request: InboxRequest, answer: Answer) -> Answer:
    """The answer as it is sent. Raises `UsageError`."""
    if answer.verdict == "reply" and isinstance(request, Question) and request.output_schema is not None:
        value = await asyncio.to_thread(_reply, request.output_schema, answer.value)
        return msgspec.structs.replace(answer, value=value)
    return answer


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
