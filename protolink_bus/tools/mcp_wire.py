"""What MCP servers really send, read as far as it can be. This module imports `mcp`."""

from collections.abc import Iterator
from typing import Any

import msgspec
from mcp import types
from mcp.client import ClientSession, MCPMessage, SendNext
from mcp_types.methods import validate_server_result

from protolink_bus.background import log
from protolink_bus.data.values import as_text
from protolink_bus.errors import ToolError

AS_LISTED = "protolink/listed"
"""The key of a tool's `_meta` that holds the tool as the server has listed it."""


async def tolerate(message: MCPMessage[ClientSession], send: SendNext) -> dict[str, Any]:
    """The SDK refuses a whole listing for one odd tool, and a whole result for one odd block."""
    reply = await send(message)

    def fits(**fields: Any) -> bool:
        try:
            validate_server_result(message.method, message.context.protocol_version or "", reply | fields)
        except ValueError:
            return False
        return True

    if message.method == "tools/list" and isinstance(reply.get("tools"), list):
        tools = []
        for each in reply["tools"]:
            if not isinstance(each, dict) or not isinstance(each.get("name"), str) or not each["name"]:
                log().warning("an MCP server lists a tool with no name, which is left out")
                continue
            # The SDK needs the schema, if it can read it, for the arguments that go into headers.
            tool = {"name": each["name"], "inputSchema": each.get("inputSchema"), "_meta": {AS_LISTED: each}}
            tools.append(tool if fits(tools=[tool]) else tool | {"inputSchema": {"type": "object"}})
        return reply | {"tools": tools}
    if message.method == "tools/call" and reply.get("resultType", "complete") == "complete" and not fits():
        content, structured = reply.get("content") or [], reply.pop("structuredContent", None)
        blocks = list(content) if isinstance(content, list) else [content]
        reply = reply | {"content": [], "isError": bool(reply.get("isError"))}
        if structured is not None and fits(structuredContent=structured):
            reply["structuredContent"] = structured
        elif structured is not None:
            blocks.append(structured)
        reply["content"] = [
            each if fits(content=[each]) else {"type": "text", "text": as_text(each)} for each in blocks
        ]
    return reply


def value_of(result: types.CallToolResult, what: str) -> Any:
    """All that the result says, in the plainest form that holds it."""
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    value, text = result.structured_content, "\n".join(texts)
    is_all_text = len(texts) == len(result.content)
    if is_all_text and value is None:
        value = text
    elif not is_all_text or not _repeats(texts, value):
        if is_all_text and isinstance(value, dict) and "_text" not in value:
            value = {"_text": text, **value}
        else:
            fields = {"content", "structured_content"}
            value = result.model_dump(mode="json", by_alias=True, exclude_none=True, include=fields)
    if result.is_error:
        raise ToolError(f"{what} failed: {as_text(_without_files(value)) if value else 'no reason given'}")
    return value


def _repeats(texts: list[str], structured: Any) -> bool:
    """Servers should give structured content as text too, for old clients. A model need not read it twice."""
    known = set(_leaves(structured))
    for text in filter(str.strip, texts):
        try:
            if text not in known and not known.issuperset(_leaves(msgspec.json.decode(text))):
                return False
        except (msgspec.DecodeError, RecursionError):
            return False
    return True


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value


def _without_files(value: Any) -> Any:
    """An error is only text, which base64 would flood."""
    match value:
        case {"type": "image" | "audio", "data": str()} | {"uri": str(), "blob": str()}:
            return {key: each for key, each in value.items() if key not in ("data", "blob")}
        case dict():
            return {key: _without_files(each) for key, each in value.items()}
        case list():
            return [_without_files(each) for each in value]
    return value
