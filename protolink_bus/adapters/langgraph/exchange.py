"""How a task becomes a graph's input, and its final state the task's result."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, convert_to_messages
from msgspec.structs import replace

from protolink_bus.adapters.langgraph.values import shown
from protolink_bus.data.task import Task
from protolink_bus.data.values import as_text
from protolink_bus.errors import RejectedError
from protolink_bus.inference.opening import opening
from protolink_bus.llm import ChatMessage


def input_keys(graph: Any) -> list[str]:
    return [key for key in graph.builder.schemas[graph.builder.input_schema] if key in graph.builder.channels]


def read_task(task: Task, keys: list[str]) -> tuple[dict[str, Any], list[ChatMessage]]:
    """The values that it gives the state, and the messages that it adds."""
    parts = task.messages[-1].parts if task.messages else []
    data = next((part for part in parts if isinstance(part.content, dict) and part.content.keys() <= {*keys}), None)
    if "messages" in keys:
        if data is None:
            return {}, opening(task)
        rest = [part for part in parts if part is not data]
        if not rest:
            return dict(data.content), []
        last = replace(task.messages[-1], parts=rest)
        return dict(data.content), opening(replace(task, messages=[*task.messages[:-1], last]))
    if data is not None:
        return dict(data.content), []
    with suppress(ValueError):
        if isinstance(value := json.loads(task.prompt), dict) and value.keys() <= {*keys}:
            return value, []
    if len(keys) == 1:
        return {keys[0]: task.prompt}, []
    raise RejectedError(f"This graph takes a JSON object with some of these keys: {', '.join(keys)}.")


def result_of(state: dict[str, Any], keys: Sequence[str], is_prebuilt: bool) -> Any:
    output = {key: state[key] for key in keys if key in state}
    if output.get("structured_response") is not None:
        return shown(output["structured_response"])
    if is_prebuilt or list(keys) == ["messages"]:
        return "".join(each.text for each in convert_to_messages(output.get("messages", [])[-1:]))
    return shown(output)


def said_in(state: dict[str, Any], known: list[Any], task: Task, result: Any = None) -> list[BaseMessage]:
    """This task's messages. For a graph that has none, they are the prompt and the result."""
    with suppress(KeyError, TypeError, ValueError, NotImplementedError):  # its "messages" may be anything
        old = {each.id for each in convert_to_messages(known)}
        return [each for each in convert_to_messages(state["messages"]) if each.id not in old]
    return [HumanMessage(task.prompt), *([] if result is None else [AIMessage(as_text(result))])]
