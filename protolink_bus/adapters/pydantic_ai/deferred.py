"""Calls that the framework defers to whoever runs the agent, which here is the inbox."""

import asyncio
from typing import Any

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolReturn
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ToolCallPart

from protolink_bus.adapters.options import Args
from protolink_bus.adapters.pydantic_ai.state import run_of, state
from protolink_bus.data.values import as_text
from protolink_bus.errors import DeniedError
from protolink_bus.run.run import current_run


async def resolve(ctx: RunContext[Any], requests: DeferredToolRequests) -> DeferredToolResults:
    """The framework is told that all is approved. Each call's step then asks, so that it runs on what was approved."""
    run_of(ctx).to_approve.update(call.tool_call_id for call in requests.approvals)
    results = await asyncio.gather(*(_result_of(ctx, call, requests) for call in requests.calls))
    calls = {call.tool_call_id: result for call, result in zip(requests.calls, results, strict=True)}
    return requests.build_results(calls=calls, approve_all=True)


async def _result_of(ctx: RunContext[Any], call: ToolCallPart, requests: DeferredToolRequests) -> Any:
    name, run = call.tool_name, current_run()
    about = f" ({as_text(metadata)})" if (metadata := requests.metadata.get(call.tool_call_id)) else ""

    async def ask(args: Args) -> Any:
        return await run.ask(f"What is the result of {name} for {as_text(args)}?{about}")

    definition = ctx.tool_manager and ctx.tool_manager.get_tool_def(name)
    if definition and definition.kind != "external":  # it has deferred itself, in a step that was judged
        return ToolReturn(await ask(call.args_as_dict()))
    try:
        tool = state.get().options.tool(name, ask, idempotent=True)
        return ToolReturn(await run_of(ctx).charged(run.call_tool(name, call.args_as_dict(), tool)))
    except DeniedError as error:
        return ToolFailed(str(error))
