"""A tool that the user's code invokes gives its recorded result. No callback can give one, so `run` is wrapped."""

from functools import wraps
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool

from protolink_bus.adapters.langgraph.messages import tool_message
from protolink_bus.adapters.langgraph.values import TAG, decode, encode, has_tag
from protolink_bus.errors import UsageError

_run, _arun = BaseTool.run, BaseTool.arun


class Answered(BaseException):
    """From the callback at a tool's start. LangChain would log an `Exception`."""

    def __init__(self, recorded: Any) -> None:
        self.recorded = recorded


def install() -> None:
    BaseTool.run, BaseTool.arun = run, arun  # type: ignore[method-assign,assignment]


@wraps(_run)
def run(tool: BaseTool, *args: Any, **kwargs: Any) -> Any:
    try:
        return _run(tool, *args, **kwargs)
    except Answered as answered:
        return _output(answered.recorded, tool.name, kwargs.get("tool_call_id"))


@wraps(_arun)
async def arun(tool: BaseTool, *args: Any, **kwargs: Any) -> Any:
    try:
        return await _arun(tool, *args, **kwargs)
    except Answered as answered:
        return _output(answered.recorded, tool.name, kwargs.get("tool_call_id"))


def to_record(output: Any, name: str, call_id: str | None) -> Any:
    """The plain value if the same output can be made from that, as a person who settles the call gives one."""
    try:
        if call_id is None:
            return encode(output)
        if isinstance(output, ToolMessage) and output == _output(plain := encode(output.content), name, call_id):
            return plain
        return {TAG: "answer", "value": encode(output)}
    except UsageError:
        return {TAG: "lost", "text": str(output)}


def is_lost(recorded: Any) -> bool:
    return has_tag(recorded, "lost")


def _output(recorded: Any, name: str, call_id: str | None) -> Any:
    if has_tag(recorded, "answer"):
        return decode(recorded["value"])
    if call_id is None:
        return decode(recorded)
    return tool_message(decode(recorded), name, call_id)
