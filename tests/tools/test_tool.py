import asyncio
import threading

import pytest
from pydantic import BaseModel

from protolink_bus.errors import InvalidArgumentsError, ToolError
from protolink_bus.tools.tool import Tool


class Point(BaseModel):
    x: int


def move(point: Point, json: int = 1) -> Point:
    """Move a point.

    Args:
        json: How far.
    """
    return Point(x=point.x + json)


async def test_schema_and_checks_come_from_the_signature():
    tool = Tool(move)
    assert tool.description == "Move a point."
    assert tool.input_schema["properties"]["json"] == {"default": 1, "description": "How far.", "type": "integer"}
    assert await tool.call(tool.validate({"point": {"x": "2"}})) == Point(x=3)
    with pytest.raises(InvalidArgumentsError, match=r"point\.x: Field required; far: Extra"):
        tool.validate({"point": {}, "far": 1})


def test_a_declared_schema_is_enforced():
    by_schema = Tool(lambda **kw: kw, name="t", input_schema={"type": "object", "required": ["a"]})
    by_types = Tool(lambda **kw: kw, name="t", input_schema={"a": int})
    for tool in by_schema, by_types:
        assert tool.validate({"a": 1}) == {"a": 1}
        with pytest.raises(InvalidArgumentsError, match="required"):
            tool.validate({})


async def test_sync_tools_run_off_the_loop_and_slow_ones_time_out():
    assert await Tool(threading.current_thread, name="where").call({}) is not threading.current_thread()

    async def hang():
        await asyncio.Event().wait()

    with pytest.raises(ToolError, match=r"0\.01 s"):
        await Tool(hang, timeout=0.01).call({})
