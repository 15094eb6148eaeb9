"""Searching an agent's knowledge before its model is asked."""

import asyncio

from protolink_bus.errors import NotFoundError
from protolink_bus.inference.setup import Setup
from protolink_bus.inference.toolbox import Toolbox
from protolink_bus.llm import ChatMessage, ToolCall
from protolink_bus.run.run import Run

_QUERY_CHARS = 4000


async def retrieve(run: Run, toolbox: Toolbox, setup: Setup, prompt: str) -> list[ChatMessage]:
    """The searches are tool calls like any other, under the policy and the budget."""
    query = prompt if len(prompt) <= _QUERY_CHARS else f"{prompt[: _QUERY_CHARS // 2]} {prompt[-_QUERY_CHARS // 2 :]}"
    calls = [ToolCall("", name, {"query": query}) for name in setup.knowledge]
    results = await asyncio.gather(*(toolbox.act(run, call, setup.max_result_chars) for call in calls))
    if setup.retrieval == "required" and all(each.is_error or each.content == "[]" for each in results):
        why = " ".join(each.content for each in results if each.is_error) if results else "This agent has no knowledge."
        raise NotFoundError(f"Retrieval is required, and no passage was found for the prompt. {why}".strip())
    return [ChatMessage("user", _report(result)) for result in results]


def _report(result: ChatMessage) -> str:
    if result.is_error:
        return f"{result.name} failed for the request below: {result.content}"
    if result.content == "[]":
        return f"{result.name} found nothing for the request below."
    return f"{result.name} found these passages for the request below. Cite those that you use.\n{result.content}"
