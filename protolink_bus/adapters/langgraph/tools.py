"""A ToolNode whose calls are tool calls of the task."""

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from copy import copy
from functools import partial
from types import MethodType
from typing import Any

import msgspec
from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command, Interrupt
from pydantic import ValidationError

from protolink_bus.adapters.delegates import is_agent_tool
from protolink_bus.adapters.langgraph.arguments import Arguments
from protolink_bus.adapters.langgraph.bodies import Body, result_from
from protolink_bus.adapters.langgraph.inner_calls import wait_from_thread
from protolink_bus.adapters.langgraph.messages import tool_message
from protolink_bus.adapters.langgraph.progress import FATAL, current_progress, finished
from protolink_bus.adapters.langgraph.values import TAG, encode, has_tag
from protolink_bus.data.failure import Failure
from protolink_bus.data.ids import short_hash
from protolink_bus.data.values import canonical, to_json
from protolink_bus.errors import DeniedError, UsageError

Execute = Callable[[ToolCallRequest], Awaitable[Any]]


def durable_tool_node(node: ToolNode) -> ToolNode:
    """`awrap_tool_call` is public, but only the constructor takes it, and no public name gives the other options."""
    made = copy(node)
    for name, value in vars(node).items():
        if isinstance(value, MethodType) and value.__self__ is node:
            setattr(made, name, MethodType(value.__func__, made))
    made._awrap_tool_call = partial(_answer_call, node._wrap_tool_call, node._awrap_tool_call)
    return made


async def _answer_call(wrap: Any, awrap: Any, request: ToolCallRequest, execute: Execute) -> Any:
    progress, call = current_progress(), request.tool_call
    progress.calls.append((call, results := []))  # type: ignore[var-annotated]
    with progress.at(f"call {call['id']} {_digest(call)}") as place:

        def run_tool(request: ToolCallRequest) -> Awaitable[Any]:
            stand_in: Any = request.tool and _StandIn(request.tool, request.tool_call, place, results)
            return execute(request.override(tool=stand_in))

        if wrap or awrap:
            answer = await _through_middleware(wrap, awrap, request, run_tool, place)
        else:
            answer = await run_tool(request)
    results[:] = _messages_in(answer, call) or results
    return answer


async def _through_middleware(wrap: Any, awrap: Any, request: ToolCallRequest, run_tool: Execute, place: str) -> Any:
    """Middleware may change, refuse or repeat a call, so it is a recorded step around the tool's own."""
    progress, call = current_progress(), request.tool_call

    def approve(asked: Interrupt) -> Any:
        """As in `find_approvals`, for a HumanInTheLoopMiddleware that asks about each call by itself."""
        value = asked.value if isinstance(asked.value, dict) else {}
        is_approval = (value.get("type"), value.get("tool_call_id")) == ("tool_approval", call["id"])
        if not (is_approval and '"approve"' in json.dumps(asked.response_schema)):
            return None
        progress.needs_approval.add(call["id"])
        return {"type": "approve"}

    async def guarded(request: ToolCallRequest) -> Any:
        progress.check()
        return await run_tool(request)

    async def run_body() -> Any:
        try:
            answer = await body.on_loop()
            progress.check()
        except (*FATAL, GraphBubbleUp):
            raise
        except Exception as error:
            # Should the node be tried again, even in another process, the tool must not run again.
            if not (done := {key: each for key, each in finished.get().items() if key.startswith(f"{place}/")}):
                raise
            return {TAG: "failure", "failure": Failure.of(error), "finished": done}
        return answer

    async def record() -> Any:
        found: Any = await progress.run.record("wrap_tool_call", run_body)
        if has_tag(found, "failure"):
            finished.get().update(found["finished"])
            raise msgspec.convert(found["failure"], Failure).exception()
        return found

    invoke = wrap and (lambda _: wrap(request, lambda each: wait_from_thread(progress.loop, guarded(each))))
    body = Body("wrap_tool_call", request.runtime.config, invoke, awrap and (lambda _: awrap(request, guarded)), True)
    body.answer_itself, body.finished = approve, finished.get()
    return result_from(await progress.once(place, record))


class _StandIn:
    """What ToolNode takes for the tool. The node's error handling lies around it, and sees only recorded errors."""

    def __init__(self, tool: BaseTool, call: ToolCall, place: str, results: list[ToolMessage]) -> None:
        self._tool, self._call, self._place, self._results = tool, call, place, results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tool, name)

    async def ainvoke(self, injected: ToolCall, config: RunnableConfig) -> Any:
        progress, tool, call = current_progress(), self._tool, self._call
        try:
            arguments = Arguments(tool, call, injected["args"])
        except ValidationError as error:
            if not (handle := tool.handle_validation_error):
                raise
            text = handle(error) if callable(handle) else "Tool input validation error" if handle is True else handle
            return self._message(text, "error")
        key = f"{self._place}/{_digest(call)}"
        try:
            with progress.at("tool"):
                recorded = await progress.once(key, partial(self._take_step, arguments, config))
        except DeniedError as error:
            return self._message(str(error), "error")
        answer = result_from(recorded)
        if not has_tag(recorded, "answer"):
            answer = self._message(answer, "success")
        self._results[:] = _messages_in(answer, call)
        return answer

    def _take_step(self, arguments: Arguments, config: RunnableConfig) -> Awaitable[Any]:
        progress, tool, call = current_progress(), self._tool, self._call
        idempotent = tool.name in progress.options.idempotent or is_agent_tool(getattr(tool, "coroutine", None))
        is_sync = _is_sync(tool)

        def body_for(args: dict[str, Any]) -> Body:
            runner, given = arguments.to_run(args)
            ainvoke = None if is_sync else partial(runner.ainvoke, given)
            body = Body(f"The tool {tool.name!r}", config, partial(runner.invoke, given), ainvoke, idempotent)
            body.encode, body.calls.own_tool = self._encode, tool.name
            return body

        async def on_loop(args: dict[str, Any]) -> Any:
            return await body_for(args).on_loop()

        function: Any = (lambda args: body_for(args).in_thread()) if is_sync and not idempotent else on_loop
        needs_approval = call["id"] in progress.needs_approval
        foreign = progress.options.tool(
            tool.name, function, arguments.validated, idempotent=idempotent, needs_approval=needs_approval
        )
        return progress.run.call_tool(tool.name, to_json(call["args"], "The arguments"), foreign)

    def _message(self, value: Any, status: str) -> ToolMessage:
        return tool_message(value, self._tool.name, self._call["id"], status)

    def _encode(self, answer: Any) -> Any:
        """The value that the tool returned, if the same message can be made from that."""
        if isinstance(answer, ToolMessage):
            function = getattr(self._tool, "func", None) or getattr(self._tool, "coroutine", None)
            values = [answer.content]
            if getattr(function, "__annotations__", {}).get("return") not in (str, "str"):
                with suppress(TypeError, ValueError):
                    values.insert(0, json.loads(answer.content))  # type: ignore[arg-type]
            for value in values:
                with suppress(UsageError):
                    if self._message(value, "success") == answer and to_json(encode(value), "It") == value:
                        return value
        return {TAG: "answer", "value": encode(answer)}


def _is_sync(tool: BaseTool) -> bool:
    if isinstance(tool, StructuredTool | Tool):
        return tool.coroutine is None
    return type(tool)._arun is BaseTool._arun  # the method that a subclass is told to write


def _digest(call: ToolCall) -> str:
    return short_hash(canonical([call["name"], call["args"]]))


def _messages_in(answer: Any, call: ToolCall) -> list[ToolMessage]:
    if isinstance(answer, Command):
        return _messages_in(answer.update.get("messages") if isinstance(answer.update, dict) else None, call)
    if isinstance(answer, list):
        return [message for each in answer for message in _messages_in(each, call)]
    return [answer] if isinstance(answer, ToolMessage) and answer.tool_call_id == call["id"] else []
