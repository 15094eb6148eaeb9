"""A call of a tool as a step: judged by the policy, run on the arguments that were judged, and recorded plainly."""

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError
from pydantic_ai import FunctionToolset, RunContext, ToolsetTool
from pydantic_ai.durable_exec import DurableOperation, ToolsetCallToolParams
from pydantic_ai.exceptions import ModelRetry, ToolFailed
from pydantic_ai.toolsets import AbstractToolset

from protolink_bus.adapters.options import Args
from protolink_bus.adapters.pydantic_ai.mcp import has_no_answer
from protolink_bus.adapters.pydantic_ai.messages import NATIVE
from protolink_bus.adapters.pydantic_ai.state import run_of, state
from protolink_bus.errors import DeniedError, OutcomeUnknownError, UsageError
from protolink_bus.run.run import as_shown, current_run

_PLAIN = {"kind": "tool_content_result", "content_file_digests": []}
"""How the framework records a result with no files, in a form that it promises to go on reading."""


@dataclass(frozen=True)
class ModelsCall:
    """What the toolsets are not told of a call."""

    args: Args
    needs_approval: bool


models_call: ContextVar[ModelsCall | None] = ContextVar("the call that the model has made", default=None)


@dataclass(kw_only=True)
class Relayed(ToolsetTool[Any]):
    """A tool of the user's `toolset`, on its way through the `Relay`."""

    tool: ToolsetTool[Any]
    known_as: str
    """Its name for the model, and so in `wrap`'s options."""
    is_idempotent: bool


class Relay(FunctionToolset[Any]):
    """The one toolset that the framework makes durable for us. It would refuse the user's own for having no `id`."""

    async def call_tool(self, name: str, tool_args: Args, ctx: RunContext[Any], tool: ToolsetTool[Any]) -> Any:
        assert isinstance(tool, Relayed)
        try:
            return await tool.toolset.call_tool(name, tool_args, ctx, tool.tool)
        except Exception as error:
            # The framework would tell the model to try again, though the call may have had its effect.
            if not tool.is_idempotent and (_has_timed_out(error) or has_no_answer(error)):
                raise OutcomeUnknownError(str(error)) from error
            raise


def _has_timed_out(error: Exception) -> bool:
    is_after_timeout = isinstance(error, ModelRetry) and isinstance(error.__context__, TimeoutError)
    return is_after_timeout and str(error).startswith("Timed out after")


async def relay(durable: AbstractToolset[Any], name: str, args: Args, ctx: RunContext[Any], tool: Relayed) -> Any:
    """`durable=False` would take the call past the policy too."""
    tool.tool_def = replace(tool.tool_def, durable=None)
    return await durable.call_tool(name, args, ctx, tool)


async def call_tool(
    operation: DurableOperation[Any, Any, Any], params: ToolsetCallToolParams, body: Callable[[Any], Awaitable[Any]]
) -> Any:
    tool, ctx, codec = params.tool, params.ctx, operation.result_codec
    assert isinstance(tool, Relayed)

    def validate(args: Args) -> Args:
        # A tool whose only parameter is a model takes that model's fields.
        is_flat = len(args) == 1 and args.keys() != tool.tool_def.parameters_json_schema.get("properties", {}).keys()
        text = json.dumps(next(iter(args.values())) if is_flat else args)
        validated: Args = tool.args_validator.validate_json(text, context=ctx.validation_context)
        return validated

    async def function(judged: Args) -> Any:
        models_call.set(None)  # an agent that the tool runs has calls of its own
        args = as_judged(tool.known_as, params.tool_args, judged, validate)
        return _plainly(codec.dump(await body(replace(params, tool_args=args))))

    call, run = models_call.get() or ModelsCall(params.tool_args, False), run_of(ctx)
    made = state.get().options.tool(
        tool.known_as, function, params.tool_args, idempotent=tool.is_idempotent, needs_approval=call.needs_approval
    )
    run.check_budget()
    token = models_call.set(call)
    try:
        result = await run.charged(current_run().call_tool(tool.known_as, call.args, made))
    except DeniedError as error:
        raise ToolFailed(str(error)) from None
    finally:
        models_call.reset(token)
    return codec.load(result[NATIVE] if _is_envelope(result) else {**_PLAIN, "result": result})


def as_judged(name: str, args: Args, judged: Args, validate: Callable[[Args], Args]) -> Args:
    """On a resume, validation may give other values, as a random default does. Those are read from the record."""
    shown = as_shown(args)
    if shown == judged:
        return args
    with suppress(ValidationError, KeyError):
        again = validate(judged)
        args = {key: args[key] if key in shown and shown[key] == judged[key] else again[key] for key in judged}
        if as_shown(args) == judged:
            return args
    raise UsageError(f"{name!r} was not run, since this code makes other arguments for it than those that were judged.")


def _is_envelope(result: Any) -> bool:
    return isinstance(result, dict) and result.keys() == {NATIVE}


def _plainly(payload: Any) -> Any:
    """The tool's own result or failure, unless there is more to it: files, messages, events or a deferral."""
    if payload.keys() == {"kind", "message"} and payload["kind"] in ("model_retry", "tool_failed"):
        raise (ModelRetry if payload["kind"] == "model_retry" else ToolFailed)(payload["message"])
    has_more = any(value for key, value in payload.items() if key not in ("kind", "result"))
    if has_more or "result" not in payload or _is_envelope(result := payload["result"]):
        return {NATIVE: payload}
    is_tool_return = isinstance(result, dict) and result.get("kind") == "tool-return"
    return {NATIVE: payload} if is_tool_return else result
