"""Output validators as a recorded step, and an output function as a tool call within it."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Union

from pydantic import ValidationError
from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelRetry
from pydantic_ai.output import NativeOutput, OutputContext, PromptedOutput, TextOutput, ToolOutput

from protolink_bus.adapters.delegates import is_agent_tool
from protolink_bus.adapters.options import Args
from protolink_bus.adapters.pydantic_ai.callbacks import record
from protolink_bus.adapters.pydantic_ai.state import run_of, state
from protolink_bus.adapters.pydantic_ai.tools import as_judged
from protolink_bus.data.annotations import returns_of
from protolink_bus.data.values import restore
from protolink_bus.errors import DeniedError
from protolink_bus.run.run import current_run

Handler = Callable[[Any], Awaitable[Any]]


def members(spec: Any) -> Iterator[Any]:
    """The types and the functions in an `output_type`."""
    match spec:
        case list() | tuple():
            for each in spec:
                yield from members(each)
        case NativeOutput() | PromptedOutput():
            yield from members(spec.outputs)
        case ToolOutput():
            yield from members(spec.output)
        case TextOutput():
            yield spec.output_function
        case _:
            yield spec


def functions(spec: Any) -> dict[str, Callable[..., Any]]:
    return {each.__name__: each for each in members(spec) if inspect.isroutine(each)}


async def process(ctx: RunContext[Any], context: OutputContext, output: Any, handler: Handler) -> Any:
    specs = [ctx.agent and ctx.agent.output_type, state.get().options.run_options.get("output_type")]

    async def handle(output: Any) -> Any:
        try:
            return await handler(output)
        except ValidationError as error:  # which the framework retries too, and which no record can bring back
            raise ModelRetry(str(error)) from None

    if context.has_function:
        return await _call(ctx, context, output, handle, functions(specs).get(context.function_name or ""))

    async def validate() -> Any:
        """Nothing, if the output is as the model gave it."""
        result = await handle(copy.deepcopy(output))
        return [] if type(result) is type(output) and result == output else [result]

    kinds = [context.output_type or type(output), *(each for each in members(specs) if isinstance(each, type))]
    validate.__annotations__["return"] = list[Union[tuple(kinds)]]  # type: ignore[misc]  # noqa: UP007
    changed = await record("output", validate)
    return changed[0] if changed else output


async def _call(
    ctx: RunContext[Any], context: OutputContext, output: Any, handle: Handler, function: Callable[..., Any] | None
) -> Any:
    """An output function may place the order, so it is an effect like any tool."""
    name = context.function_name or "output"
    args = output if isinstance(output, dict) else {"output": output}

    def validate(judged: Args) -> Args:
        return {key: restore(value, type(args[key])) for key, value in judged.items()}

    async def call(judged: Args) -> Any:
        given = as_judged(name, args, judged, validate)
        return await handle(given if args is output else given["output"])

    tool = state.get().options.tool(name, call, args, idempotent=is_agent_tool(function))
    raw = context.tool_call.args_as_dict() if context.tool_call else {}
    try:
        result = await run_of(ctx).charged(current_run().call_tool(name, raw, tool))
    except DeniedError as error:
        raise ModelRetry(str(error)) from None
    return restore(result, returns_of(function)) if function else result
