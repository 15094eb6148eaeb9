"""The JSON-action protocol: tools for a model that can only read and write text."""

from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from protolink_bus.llm.chat import AGENT_CALL, ChatMessage, Request, ToolCall, ToolSpec
from protolink_bus.llm.lenient_json import dump

_PROTOCOL = """\
Reply with exactly one JSON object and nothing else. After a call, stop: its result comes in the next message.
To give your answer: {"type": "final", "content": "your answer"}"""
_TOOLS = """\
To use a tool: {"type": "tool_call", "tool": "tool name", "args": {"argument name": "value"}}
Tools:"""
_AGENTS = """\
To ask another agent: {"type": "agent_call", "agent": "agent name", "action": "infer", "prompt": "your request"}
To use another agent's tool: \
{"type": "agent_call", "agent": "agent name", "action": "tool_call", "tool": "tool name", "args": {}}"""


def as_text(request: Request) -> list[ChatMessage]:
    """The conversation with its tools, calls and results spelt out. A result becomes a user message."""
    messages: list[ChatMessage] = []
    for message in request.messages:
        if message.role == "tool":
            text = f"{'Error from' if message.is_error else 'Result of'} {message.name}:\n{message.content}"
            message = ChatMessage(
                "user", text, message.attachments, (), message.call_id, message.name, message.is_error
            )
        elif message.tool_calls:
            text = "\n".join([_spell(call) for call in message.tool_calls])
            message = ChatMessage("assistant", f"{message.content}\n{text}" if message.content else text)
        messages.append(message)
    if request.tools:
        instruct(messages, _protocol(request.tools))
    if request.output_schema is not None:
        instruct(messages, schema_instruction(request.output_schema))
    return messages


def schema_instruction(schema: dict[str, Any]) -> str:
    return f"Your final answer must be JSON that fits this schema, with no other text: {dump(schema)}"


def instruct(messages: list[ChatMessage], instruction: str) -> None:
    """Add to the system prompt of this list, leaving the message that was there as it is."""
    if messages and messages[0].role == "system":
        messages[0] = replace(messages[0], content=f"{messages[0].content}\n\n{instruction}")
    else:
        messages.insert(0, ChatMessage("system", instruction))


def action_schema(request: Request) -> dict[str, Any]:
    """Every valid action, for a server that can constrain what the model writes."""
    definitions: dict[str, Any] = {}

    def embed(schema: dict[str, Any]) -> dict[str, str]:
        name = f"s{len(definitions)}"
        own = {key: value for key, value in schema.items() if key != "$defs"}
        definitions[name] = _rebase(own, name)
        definitions.update({f"{name}_{key}": _rebase(value, name) for key, value in schema.get("$defs", {}).items()})
        return {"$ref": f"#/$defs/{name}"}

    text = {"type": "string"}
    choices = []
    for tool in request.tools:
        if tool.name == AGENT_CALL:
            agent = tool.parameters.get("properties", {}).get("agent", text)
            choices.append(_shape(AGENT_CALL, agent=agent, action={"const": "infer"}, prompt=text))
            free = {"type": "object", "additionalProperties": True}
            choices.append(_shape(AGENT_CALL, agent=agent, action={"const": "tool_call"}, tool=text, args=free))
        else:
            choices.append(_shape("tool_call", tool={"const": tool.name}, args=embed(tool.parameters)))
    choices.append(_shape("final", content=text if request.output_schema is None else embed(request.output_schema)))
    return {"anyOf": choices, "$defs": definitions}


def _shape(kind: str, **fields: Any) -> dict[str, Any]:
    properties = {"type": {"const": kind}, **fields}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _rebase(schema: Any, name: str) -> Any:
    """Point a schema's references at its new place among the definitions."""
    if isinstance(schema, list):
        return [_rebase(item, name) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _rebase(value, name) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        defined = target.removeprefix("#/$defs/")
        moved["$ref"] = f"#/$defs/{name}{target[1:]}" if defined == target else f"#/$defs/{name}_{defined}"
    return moved


def _spell(call: ToolCall) -> str:
    if call.name == AGENT_CALL:
        return dump({"type": AGENT_CALL, **call.args})
    return dump({"type": "tool_call", "tool": call.name, "args": call.args})


@lru_cache(maxsize=256)
def _protocol(tools: tuple[ToolSpec, ...]) -> str:
    lines = [_PROTOCOL]
    if own := [tool for tool in tools if tool.name != AGENT_CALL]:
        lines += [_TOOLS, *(f"- {tool.name}: {tool.description} Arguments: {dump(tool.parameters)}" for tool in own)]
    lines += [f"{_AGENTS}\n{tool.description}" for tool in tools if tool.name == AGENT_CALL]
    return "\n".join(lines)
