"""Arguments as models send them, against schemas as servers write them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from protolink_bus import Agent, AgentClient, CapabilityPolicy, MockLLM, Task, Tool
from protolink_bus.errors import InvalidArgumentsError
from tests.web_server import serve as serve_web


def declared(x, **root):
    schema = {"type": "object", "properties": {"x": x, "n": {"type": "integer"}}, **root}
    return Tool(lambda **args: args, name="t", input_schema=schema)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"^\p{L}+$"}, "Łódź", "a1"),
        ({"pattern": r"^[\w-.]+$"}, "a-b.c", "a b"),
        ({"pattern": r"^(?<word>[[:alpha:]]+)$"}, "abc", "1"),
        ({"type": "string", "nullable": True}, None, 1),
        ({"allOf": [{"enum": ["a"]}], "nullable": True}, None, "b"),
        ({"type": "string", "nullable": False}, "a", None),
        ({"multipleOf": 0.01}, 19.99, 19.991),
        ({"multipleOf": 1e-8}, 1e300, 1e-9),
        ({"items": [{"type": "number"}, {"type": "string"}]}, [1, "a"], [1, 2]),
        ({"$ref": "#"}, {"x": {"n": 1}}, {"x": {"n": "one"}}),
        ({"$ref": "#/$defs/Gone", "maximum": 5}, 5, 6),
        ({"$ref": "#/properties/x", "maximum": 5}, 5, 6),
        ({"pattern": "(", "maxLength": 1}, "a", "ab"),
        ({"type": "int", "maximum": 5}, 5, 6),
        ({"minimum": 0, "exclusiveMinimum": True}, 0.5, -1),
        ({"required": "name", "type": "object"}, {"name": 1}, 1),
        ({"required": True, "type": "object"}, {}, 1),
        ({"oneOf": [{"pattern": "("}, {"pattern": "[a"}], "type": "string"}, "a", 1),
        ({"not": {"$ref": "#/gone"}, "type": "string"}, "a", 1),
        ({"if": {"$ref": "#/gone"}, "then": False, "else": False, "type": "string"}, "a", 1),
        ({"anyOf": [{"type": "int"}, {"type": "null"}], "maximum": 5}, 5, 6),
        ({"patternProperties": {r"\p{L}": {}}, "additionalProperties": False, "type": "object"}, {"a": 1}, 1),
    ],
)
def test_what_cannot_be_judged_refuses_nothing_and_the_rest_holds(schema, good, bad):
    tool = declared(schema, **{"$schema": "https://json-schema.org/draft/2020-12/schema"})
    assert tool.validate({"x": good}) == {"x": good}
    with pytest.raises(InvalidArgumentsError, match=": x"):
        tool.validate({"x": bad})
    with pytest.raises(InvalidArgumentsError, match="n: 'one' is not"):
        tool.validate({"x": good, "n": "one"})


async def test_a_reference_is_never_fetched():
    async with serve_web(None) as server:
        assert declared({"$ref": f"{server.url}/x"}).validate({"x": 1}) == {"x": 1}
    assert not server.seen


def test_depth_is_no_way_past_a_schema():
    value = {"n": "one"}
    for _ in range(190):
        value = {"x": value}
    with pytest.raises(InvalidArgumentsError):
        declared({"$ref": "#"}).validate(value)


KEYWORDS = ["type", "items", "$ref", "$id", "$schema", "enum", "required", "properties", "oneOf", "not", "pattern",
            "multipleOf", "minimum", "contains", "if", "unevaluatedProperties", "$dynamicRef"]  # fmt: skip
ANYTHING = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "", "#", "(", "string"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.dictionaries(st.sampled_from(KEYWORDS), ANYTHING, max_size=3), ANYTHING)
def test_no_schema_crashes_the_check(schema, value):
    try:
        assert declared(schema, **schema).validate({"x": value}) == {"x": value}
    except InvalidArgumentsError as error:
        assert "nested too deeply" not in str(error)


class Line(BaseModel):
    sku: str
    sizes: list[int] = []


def order(lines: list[Line] | None, note: str, either: list[int] | str = ""):
    return {"sizes": lines[0].sizes, "note": note, "either": either}


@pytest.mark.parametrize("input_schema", [None, Tool(order).input_schema], ids=["signature", "schema"])
def test_json_text_is_read_only_where_text_does_not_fit(input_schema):
    tool = Tool(order, input_schema=input_schema)
    plain = {"lines": [{"sku": "[1]", "sizes": [1]}], "note": "[1]", "either": "[1]"}
    nested = json.dumps([json.dumps({"sku": "[1]", "sizes": " [1]"})])
    assert tool.validate(plain | {"lines": nested}) == tool.validate(plain)
    assert tool.validate(plain)["either"] == "[1]"
    for wrong, said in [("[{", "lines"), ("[{}]", "lines"), ("[" * 100_000, "lines"), ("[" * 500 + "]" * 500, "lines")]:
        with pytest.raises(InvalidArgumentsError, match=said):
            tool.validate(plain | {"lines": wrong})


@pytest.mark.parametrize("input_schema", [None, {"properties": {"to": {"type": "array"}}}], ids=["signature", "schema"])
async def test_the_approver_and_the_tool_get_the_list_that_was_read(settings, serve, input_schema):
    seen = []

    def mail(to: list[str]):
        seen.append({"to": to})

    def approve(request):
        seen.append(request.action.payload)
        return True

    tool = Tool(mail, input_schema=input_schema, capabilities=["mail"])
    await serve(Agent("mailer", tools=[tool], policy=CapabilityPolicy({"mail": "require_approval"})))
    async with AgentClient(**settings, approval_handler=approve) as client:
        await client.ask("mailer", Task.create_tool_call("mail", {"to": '["ann", "bo"]'}))
    assert seen == [{"to": ["ann", "bo"]}] * 2


async def test_a_delegate_s_arguments_may_be_json_text(client, serve):
    def total(amounts: list[int]):
        return sum(amounts)

    args = {"agent": "clerk", "tool": "total", "args": '{"amounts": "[40, 2]"}'}
    llm = MockLLM([{"type": "tool_call", "tool": "agent_call", "args": args}, lambda seen: seen[-1].content])
    await serve(Agent("clerk", tools=[total]), Agent("boss", llm=llm))
    assert (await client.ask("boss", "Add up.")).endswith("42")
