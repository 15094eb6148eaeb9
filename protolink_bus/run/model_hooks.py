"""`before_model` and `after_model`."""

from copy import deepcopy
from typing import Any

import msgspec
from msgspec.structs import replace

from protolink_bus.data.values import to_json
from protolink_bus.errors import UsageError
from protolink_bus.llm import ChatMessage, Reply, Request, ToolSpec
from protolink_bus.llm.parser import CUT_OFF, EMPTY
from protolink_bus.run.hooking import Passage

_UNUSABLE = "Your reply could not be read. Give it again, in the form that you were asked for."


async def before_model(passage: Passage, request: Request) -> Request:
    request = await passage.run(request, _copy_request, _check_request)
    passage.report()
    return request


def _copy_request(request: Request) -> Request:
    """The messages are the conversation's own. The tools are frozen, and what is cached goes by their identity."""
    return replace(request, messages=deepcopy(request.messages), output_schema=deepcopy(request.output_schema))


def _check_request(given: Request, returned: Any) -> Request:
    if not isinstance(returned, Request):
        raise UsageError(f"It is a {type(returned).__name__}, not a Request.")
    for name, kind in ("messages", ChatMessage), ("tools", ToolSpec):
        items = getattr(returned, name)
        if not (isinstance(items, list | tuple) and all(isinstance(each, kind) for each in items)):
            raise UsageError(f"Its {name} must be a list of {kind.__name__}.")
    returned = replace(returned, messages=list(returned.messages), tools=tuple(returned.tools))
    return given if returned == given else returned


async def after_model(passage: Passage, reply: Reply) -> Reply:
    reply = await passage.run(reply, deepcopy, _check_reply)
    passage.report()
    return reply


def _check_reply(given: Reply, returned: Any) -> Reply:
    """The tokens stay those that were spent. What may repeat the old words goes with them."""
    if not isinstance(returned, Reply):
        raise UsageError(f"It is a {type(returned).__name__}, not a Reply.")
    try:
        read, old = (msgspec.convert(to_json(each, "The reply"), Reply) for each in (returned, given))
    except msgspec.ValidationError as error:
        raise UsageError(f"{error}.") from None
    message, problem = read.message, read.problem
    if message.role != "assistant":
        raise UsageError("Its message must have the role 'assistant'.")
    if (message, problem) == (old.message, old.problem):
        return given
    if problem and problem == old.problem and problem not in (CUT_OFF, EMPTY):
        problem = _UNUSABLE
    message = replace(message, native=None, tool_calls=() if problem else message.tool_calls)
    return replace(given, message=message, problem=problem)
