"""A tool whose every call is a step, under the policy, the budget and the inbox."""

import asyncio
import json
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import msgspec
from agents import (
    FunctionTool,
    HostedMCPTool,
    ModelBehaviorError,
    Tool,
    ToolInputGuardrailData,
    ToolInputGuardrailTripwireTriggered,
    ToolOriginType,
    ToolTimeoutError,
)
from agents.tool import (
    get_function_tool_origin,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError
from mcp.types import INTERNAL_ERROR

from protolink_bus.adapters import ForeignTool, Options, is_agent_tool
from protolink_bus.adapters.openai_agents import callbacks, survey
from protolink_bus.adapters.openai_agents.arguments import Args, Arguments
from protolink_bus.adapters.openai_agents.errors import fatal, note_cut_short, step_body
from protolink_bus.adapters.openai_agents.failures import message_for
from protolink_bus.adapters.openai_agents.hosted import with_approver
from protolink_bus.adapters.openai_agents.messages import parse_arguments
from protolink_bus.adapters.openai_agents.results import Outcome
from protolink_bus.adapters.openai_agents.transcript import Transcript
from protolink_bus.data.values import outline
from protolink_bus.errors import OutcomeUnknownError
from protolink_bus.functions import is_async
from protolink_bus.run.run import current_run


def durable_tool(given: Tool, options: Options, transcript: Transcript | None) -> Tool:
    survey.check_tool(given, options)
    if isinstance(given, HostedMCPTool):
        return with_approver(given, options)
    if not isinstance(given, FunctionTool) or isinstance(given.on_invoke_tool, _Invoker):
        return given
    # With no function for failures, the SDK cannot make a message of a cancel.
    made = set_function_tool_failure_error_function(copy(given), None)
    made.on_invoke_tool = _Invoker(given, options, transcript)
    made.needs_approval, made.timeout_seconds = False, None  # the step sees to both
    made.is_enabled = callbacks.condition(given.qualified_name, given.is_enabled)
    made.tool_input_guardrails = callbacks.guardrails(given.tool_input_guardrails)
    made.tool_output_guardrails = callbacks.guardrails(given.tool_output_guardrails)
    return made


def is_from_mcp(tool: Tool) -> bool:
    return _origin(tool) is ToolOriginType.MCP


def _origin(tool: Tool) -> ToolOriginType | None:
    origin = get_function_tool_origin(tool) if isinstance(tool, FunctionTool) else None
    return origin.type if origin else None


class _Invoker:
    def __init__(self, tool: FunctionTool, options: Options, transcript: Transcript | None) -> None:
        self._tool, self._options, self._transcript = tool, options, transcript

    async def __call__(self, context: ToolContext[Any], text: str) -> Any:
        tool, raw = self._tool, parse_arguments(text)
        try:
            result = await _Call(tool, self._options, context).take_step(raw, text)
        except Exception as error:
            if fatal(error) or (result := await message_for(error, tool, context, raw is None)) is None:
                raise
        if self._transcript:
            self._transcript.add_result(context, result, is_unchecked=bool(tool.tool_output_guardrails))
        return result


class _Call:
    _foreign: ForeignTool
    _arguments: Arguments | None = None

    def __init__(self, tool: FunctionTool, options: Options, context: ToolContext[Any]) -> None:
        self._tool, self._options, self._context = tool, options, context
        self._name, self._outcome = tool.qualified_name, Outcome(context.context)

    async def take_step(self, raw: Args | None, text: str) -> Any:
        name, function = self._name, getattr(self._tool, "__wrapped__", None)
        try:
            self._validate(raw, function)
        except Exception as error:  # also one of a validator's own
            # The same steps as for a valid call, since a validator may judge otherwise after a resume.
            await self._needs_approval(None)
            self._foreign = ForeignTool(partial(_refuse, error), idempotent=True)
        else:
            is_sync = self._arguments is not None and not is_async(self._arguments.function)
            self._foreign = self._options.tool(
                name,
                self._run_in_thread if is_sync else self._run,
                self._arguments.validated if self._arguments else None,
                idempotent=is_agent_tool(function) or _origin(self._tool) is ToolOriginType.AGENT_AS_TOOL,
                needs_approval=await self._needs_approval(raw),
            )
        self._foreign.returns = object
        try:
            result = await current_run().call_tool(name, {"input": text} if raw is None else raw, self._foreign)
        except asyncio.CancelledError:
            if name not in self._options.idempotent:  # also one that runs an agent, whose effects are further down
                note_cut_short(name)
            raise
        return self._outcome.unpack(result)

    def _validate(self, raw: Args | None, function: Callable[..., Any] | None) -> None:
        if raw is None:
            raise ModelBehaviorError(f"Invalid JSON input for tool {self._name}")
        if function:
            self._arguments = Arguments(self._name, function, raw)
        elif is_from_mcp(self._tool) and (missing := set(self._tool.params_json_schema.get("required", ())) - {*raw}):
            # The SDK's own error for this looks like that of a connection that was lost in mid-call.
            raise ModelBehaviorError(f"Invalid JSON input for tool {self._name}: {', '.join(sorted(missing))}")

    async def _needs_approval(self, raw: Args | None) -> bool:
        policy, context = self._tool.needs_approval, self._context
        if not callable(policy):
            return bool(policy)

        async def decide() -> bool:
            # As in the SDK, a callback cannot waive the approval of other values than those it would see.
            if raw is None or (self._arguments and outline(self._arguments.validated) != raw):
                return True
            return bool(await callbacks.call(policy, context, msgspec.to_builtins(raw), context.tool_call_id))

        return bool(await callbacks.step(f"needs_approval {self._name}", context, decide))

    def _run_in_thread(self, judged: Args) -> Any:
        """The step's own thread, so that a result which comes after a cancel is recorded."""
        assert self._arguments
        if self._must_check_again:
            return self._run(judged)
        self._outcome.begin()
        with step_body():
            return self._outcome.pack(self._arguments.bind(self._foreign, judged, self._context)())

    async def _run(self, judged: Args) -> Any:
        self._outcome.begin()
        if self._must_check_again and (rejection := await self._check_again()) is not None:
            return rejection
        seconds = self._tool.timeout_seconds
        try:
            async with asyncio.timeout(seconds) as limit:
                with step_body():
                    return self._outcome.pack(await self._invoke(judged))
        except Exception:  # the function may turn its cancel into another error
            if seconds is None or not limit.expired():
                raise
        if self._name in self._options.idempotent:
            raise ToolTimeoutError(self._name, seconds)
        raise OutcomeUnknownError(f"Tool {self._name!r} did not finish within {seconds:g} s.")

    async def _invoke(self, judged: Args) -> Any:
        if self._arguments:
            call = self._arguments.bind(self._foreign, judged, self._context)
            return await (call() if is_async(self._arguments.function) else asyncio.to_thread(call))
        raising = set_function_tool_failure_error_function(copy(self._tool), None)
        try:
            return await raising.on_invoke_tool(self._context, json.dumps(judged))
        except Exception as error:
            if is_from_mcp(self._tool) and not self._foreign.idempotent and not _is_refusal(error):
                raise OutcomeUnknownError(f"Tool {self._name!r} got no answer from its MCP server.") from error
            raise

    @property
    def _must_check_again(self) -> bool:
        """The SDK runs a tool's input guardrails after its approval, which may come days after they first ran."""
        return self._foreign.needs_approval and bool(self._tool.tool_input_guardrails)

    async def _check_again(self) -> str | None:
        data = ToolInputGuardrailData(self._context, self._context.agent)  # type: ignore[arg-type]
        for guardrail in self._tool.tool_input_guardrails or ():
            output = await guardrail.run(data)
            if output.behavior["type"] == "raise_exception":
                raise ToolInputGuardrailTripwireTriggered(guardrail, output)
            if output.behavior["type"] == "reject_content":
                return output.behavior["message"]
        return None


async def _refuse(error: Exception, _: Args) -> None:
    raise error


def _is_refusal(error: Exception) -> bool:
    """Whether an MCP server has answered that it did nothing."""
    if not isinstance(error, MCPError) or isinstance(error, ConnectionClosedError | RequestTimeoutError):
        return False
    return error.code != INTERNAL_ERROR
