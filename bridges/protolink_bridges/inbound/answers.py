"""A follow-up message as the answers to what a task waits for."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal

import msgspec

from protolink_bridges.a2a import types as a2a
from protolink_bridges.a2a.errors import A2AError, Reason
from protolink_bridges.inbound.auth import Caller
from protolink_bus import AgentClient, Task
from protolink_bus.errors import ConflictError, NotFoundError

DECISIONS = {"question": ("reply",), "approval": ("approve", "deny"), "outcome": ("retry", "result", "fail")}


class Answer(msgspec.Struct, forbid_unknown_fields=True):
    request: str
    decision: Literal["reply", "approve", "deny", "retry", "result", "fail"]
    value: Any = None
    reason: str | None = None


def prepare(client: AgentClient, task: Task, message: a2a.Message, caller: Caller) -> Callable[[], Awaitable[None]]:
    """Check every answer in the message, and give what stores them."""
    kinds = {each.id: each.kind for each in task.requests}
    if not kinds:
        why = f"Task {task.id} is {task.state}, and asks nothing. Send a new task with the same contextId."
        raise A2AError(Reason.UNSUPPORTED_OPERATION, why)
    answers = _structured(message) or [_free_form(message, kinds)]
    for answer in answers:
        if (kind := kinds.pop(answer.request, None)) is None:
            raise A2AError(Reason.INVALID_PARAMS, f"Task {task.id} has no open request {answer.request[:500]!r}.")
        if answer.decision not in DECISIONS[kind]:
            raise A2AError(Reason.INVALID_PARAMS, f"The decision on this {kind} is {' or '.join(DECISIONS[kind])}.")
        if not may_answer(caller, kind):
            raise A2AError(Reason.PERMISSION_DENIED, f"{caller.id} has no right to approve, deny or settle actions.")
    return partial(store, client, answers, f"a2a {caller.id}")


def may_answer(caller: Caller, kind: str) -> bool:
    return kind == "question" or caller.may_approve


def _structured(message: a2a.Message) -> list[Answer]:
    given = [part.data for part in message.parts if isinstance(part.data, dict) and "decision" in part.data]
    try:
        return [msgspec.convert(each, Answer) for each in given if "request" in each]
    except msgspec.ValidationError as error:
        raise A2AError(Reason.INVALID_PARAMS, f"An answer is wrong: {str(error)[:300]}.") from None


def _free_form(message: a2a.Message, kinds: dict[str, str]) -> Answer:
    """Anything else answers a question, if there is just one. It never approves."""
    questions = [id for id, kind in kinds.items() if kind == "question"]
    if len(questions) != 1:
        id, kind = next(iter(kinds.items()))
        form = f'{{"request": "{id}", "decision": "{DECISIONS[kind][0]}"}}'
        raise A2AError(Reason.INVALID_PARAMS, f"Free text cannot answer this. Send a data part such as {form}.")
    if all(part.text is not None for part in message.parts):
        return Answer(questions[0], "reply", "\n\n".join(part.text or "" for part in message.parts))
    values = [part if part.data is msgspec.UNSET else part.data for part in message.parts]
    return Answer(questions[0], "reply", msgspec.to_builtins(values[0] if len(values) == 1 else values))


async def store(client: AgentClient, answers: list[Answer], by: str) -> None:
    try:
        for answer in answers:
            match answer.decision:
                case "reply":
                    await client.reply(answer.request, answer.value, by=by)
                case "approve":
                    await client.approve(answer.request, reason=answer.reason, by=by)
                case "deny":
                    await client.deny(answer.request, reason=answer.reason, by=by)
                case "retry":
                    await client.settle(answer.request, retry=True, by=by)
                case "result":
                    await client.settle(answer.request, result=answer.value, by=by)
                case "fail":
                    await client.settle(answer.request, fail=answer.reason or True, by=by)
    except (ConflictError, NotFoundError) as error:
        raise A2AError(Reason.INVALID_PARAMS, str(error)) from None
