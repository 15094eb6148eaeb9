"""What the model is told of a call that was denied, has failed or has timed out."""

from copy import copy
from functools import partial
from typing import Any

from agents import (
    FunctionTool,
    ToolErrorFormatterArgs,
    ToolInputGuardrailTripwireTriggered,
    ToolTimeoutError,
)
from agents.tool import (
    default_tool_timeout_error_message,
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext

from protolink_bus.adapters.openai_agents import callbacks
from protolink_bus.errors import DeniedError


async def message_for(error: Exception, tool: FunctionTool, context: ToolContext[Any], is_garbled: bool) -> Any:
    """What the SDK would tell its model of this error, or None if it would raise it."""
    handle = partial(maybe_invoke_function_tool_failure_error_function, context=context, error=error)
    if isinstance(error, DeniedError):
        message = await _denial(str(error), tool, context)
    elif isinstance(error, ToolTimeoutError) and error.tool_name == tool.qualified_name:
        if tool.timeout_behavior == "raise_exception":
            return None
        if tool.timeout_error_function:
            return await callbacks.call(tool.timeout_error_function, context, error)
        message = default_tool_timeout_error_message(tool_name=tool.name, timeout_seconds=error.timeout_seconds)
    elif isinstance(error, ToolInputGuardrailTripwireTriggered) and tool.tool_input_guardrails:
        return None
    else:  # a FunctionTool that was made by hand has no handling of errors
        is_handled = is_garbled or hasattr(tool.on_invoke_tool, "__agents_bind_function_tool__")
        return await handle(function_tool=tool) if is_handled else None
    if tool.output_json_schema is not None:  # from which the SDK exempts only a call that its default has handled
        await handle(function_tool=set_function_tool_failure_error_function(copy(tool)))
    return message


async def _denial(message: str, tool: FunctionTool, context: ToolContext[Any]) -> str:
    if not (context.run_config and (formatter := context.run_config.tool_error_formatter)):
        return message
    about = ToolErrorFormatterArgs(
        "approval_rejected", "function", tool.qualified_name, context.tool_call_id, message, context
    )
    return await callbacks.call(formatter, about) or message
