import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from protolink_bus.errors import InvalidArgumentsError
from protolink_bus.llm import AGENT_CALL, ChatMessage, Request, ToolSpec, parse_reply
from protolink_bus.llm.actions import action_schema
from protolink_bus.llm.parser import check_native
from protolink_bus.llm.tokens import TokenFilter
from protolink_bus.tools.tool import Tool


def scale(value: int, by: int): ...
def save(path: str, text: str): ...


TOOLS = {tool.name: tool for tool in (Tool(scale), Tool(save))}
REQUEST = Request([], tuple(ToolSpec(name, "", tool.input_schema) for name, tool in TOOLS.items()))
CALL = '{"type": "tool_call", "tool": "scale", "args": {"value": 3, "by": 4}}'
OTHER = CALL.replace("3", "9")
SCALE = ("scale", {"value": 3, "by": 4})
RETRY = object()

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
texts = st.lists(st.sampled_from([*"{}[]\"'\\,:\n\t/ aé😀", "True", "</think>", "<think>", "```", ",}", CALL])).map(
    "".join
)
WRAPPERS = [
    "{}",
    "\ufeff {}\r\n",
    "```json\n{}\n```",
    "I'll use {{value, by}} here:\n{}\nThat's it.",
    "<tool_call>\n{}\n</tool_call>",
    "[TOOL_CALLS] [{}]",
    "<think>Maybe {{'type': 'tool_call', 'tool': 'save'}}?</think>{}",
    'Maybe {{"type": "final", "content": "no"}}, or not.\n</think>\n\n{}',
    'Maybe {{"type": "final", "cont\n</think>\n\n{}',
]


def outcome(text):
    """What the runtime would do: the calls with validated arguments, the answer, or RETRY."""
    reply = parse_reply(text, REQUEST)
    assert not (reply.problem and reply.message.tool_calls)
    try:
        calls = [(call.name, TOOLS[call.name].validate(call.args)) for call in reply.message.tool_calls]
    except (KeyError, InvalidArgumentsError):
        return RETRY
    return RETRY if reply.problem else calls or reply.message.content


@pytest.mark.parametrize(
    "text",
    [
        "{'type': 'tool_call', 'tool': 'scale', 'args': {'value': 3, 'by': 4}, 'thought': None, 'last': True}",
        '{type: "tool_call", tool: "scale", args: {value: 3, by: 4,},}',
        '{"type": "tool_call", // it\'s the } one\n"tool": "scale", "args": {"value": "3", "by": "4"}}',
        r'{"type": "tool_call", "tool": "scale", "args": "{\"value\": 3, \"by\": 4}"}',
        '{"name": "scale", "arguments": {"value": 3, "by": 4}}',
        '{"tool": "scale", "args": {"value": 3, "by": 4}}',
        '{"type": "function", "name": "scale", "parameters": {"value": 3, "by": 4}}',
        '{"type": "tool_use", "id": "1", "name": "scale", "input": {"value": 3, "by": 4}}',
        '{"tool_calls": [{"type": "function", "function": {"name": "scale", "arguments": {"value": 3, "by": 4}}}]}',
        '{"type": "scale", "args": {"value": 3, "by": 4}}',
        '{"action": "tool_call", "tool": "scale", "args": {"value": 3, "by": 4}, "why": "asked"}',
        '{"function": "scale", "arguments": {"value": 3, "by": 4}}',
        '{"tool_name": "scale", "params": {"value": 3, "by": 4}}',
        '{"action": "scale", "action_input": {"value": 3, "by": 4}}',
        '{"tool_call": {"name": "scale", "arguments": {"value": 3, "by": 4}}}',
        '{"type": "tool_call", "function": {"name": "scale", "arguments": {"value": 3, "by": 4}}}',
        f"I will send {CALL}. Here it is: {CALL}",
    ],
)
def test_the_ways_to_write_a_call(text):
    assert outcome(text) == [SCALE]


@pytest.mark.parametrize(
    "text",
    [
        "",
        " \n",
        "<think>Done.</think>",
        f"<think>One way is {CALL}, but",
        '{"type": "final"}',
        '{"type": "final", "content": ""}',
        '{"type": "final", "content": "She said "no" twice"}',
        '{"type": "tool_call", "args": {}}',
        '{"type": "tool_call", "tool": "scale", "args": [3, 4]}',
        '{"type": "tool_call", "tool": "scale", "args": {"value": NaN, "by": ...}}',
        CALL.replace("scale", "shrink"),
        CALL.replace(', "by": 4', ""),
        CALL.replace("3", '"a number"'),
        f"I could send {CALL} but {OTHER} is better.",
        f'{CALL}\n{{"type": "final", "content": "It is 12."}}',
        f"[{CALL}, {OTHER[:-5]}",
        re.sub(r'"(\w+)"', "\u201c\\1\u201d", CALL),
        "<tool_call>scale(3, 4)</tool_call>",
        r'{"type": "final", "content": "\ud83d"}',
        pytest.param('{"type": "tool_call", "args": ' + "[" * 100_000 + "]" * 100_000 + "}", id="deep"),
    ],
)
def test_nothing_runs_and_nothing_is_answered(text):
    assert outcome(text) is RETRY


@pytest.mark.parametrize(
    "text",
    [
        "It's 12.",
        "Open a block with { and a set with {1, 2}.",
        "In CSS: a { color: red; }",
        "The tag `</think>` ends it, and `<tool_call>` begins one.",
        '{"name": "Ada", "born": 1815}',
        '{"type": "circle", "radius": 2}',
        f'{{"example": {CALL}}}',
        'The file starts with {"name": "app", and goes on.',
        '{"name": "scale", "description": "Multiplies.", "calls": 3}',
        "[1, 2]",
        '{"action": "buy", "params": {"shares": 3}}',
        '{"action": "scale"}',
        "Some models write `<think>a draft</think>` first.",
        "So:\n```xml\n<think>\nA draft.\n</think>\n```\nThat is all.",
        "Use scale(value=3, by=4)",
        "shrink(value=3)",
    ],
)
def test_what_is_not_an_action_is_the_answer(text):
    assert outcome(text) == natively(text).message.content == text


NAMED = '{"name": "scale", "arguments": {"value": 3, "by": 4}}'


def natively(text):
    return check_native(ChatMessage("assistant", text), REQUEST)


@pytest.mark.parametrize(
    "form",
    [
        "```json\n{0}\n```",
        "{0}\n{0}",
        "[{0}, {0}]",
        "<|python_tag|>{0}; {0}",
        "functools[{0}]",
        "<tools>\n{0}\n</tools>",
        "[TOOL_REQUEST]{0}[END_TOOL_REQUEST]",
        "One moment.\n<tool_call>{0}",
        "Perhaps scale it.\n</think>\n\n{0}",
    ],
)
def test_a_call_that_the_server_left_in_the_text_runs(form):
    calls = natively(form.format(NAMED)).message.tool_calls
    assert [(call.name, call.args) for call in calls] == [SCALE] * form.count("{0}")


@pytest.mark.parametrize(
    "text",
    [
        NAMED[:-1],
        NAMED.replace("3", "three"),
        "[scale(value=3, by=4)]",
        'scale({"value": 3, "by": 4})',
        "```tool_code\nprint(scale(3, 4))\n```",
        "<|tool_call_start|>[scale(3, 4)]<|tool_call_end|>",
        "One moment.\n<function=scale>\n<parameter=value>\n3\n</parameter>\n</function>",
    ],
)
def test_a_call_that_cannot_be_read_is_no_answer(text):
    assert natively(text).problem and outcome(text) is RETRY


@pytest.mark.parametrize(
    "form", ["```json\n{}\n```\nThat is the form.", "So:\n```\n<tool_call>{}\n```", "It writes <tool_call>{} first."]
)
def test_a_call_that_is_only_quoted_does_not_run_natively(form):
    assert natively(form.format(NAMED)).message == ChatMessage("assistant", form.format(NAMED))


def test_thinking_that_the_template_opened_is_not_part_of_a_native_answer():
    assert natively("3 times 4.\n</think>\n\nIt is 12.").message.content == "It is 12."


def test_arguments_in_the_wrong_place_are_not_dropped():
    assert "value" in parse_reply('{"type": "tool_call", "tool": "scale", "value": 3}', REQUEST).problem


@pytest.mark.parametrize("form", ["[{}, {}]", "{}\n{}", "<tool_call>{}</tool_call>\n<tool_call>{}</tool_call>"])
def test_calls_side_by_side_are_parallel(form):
    calls = parse_reply(form.format(CALL, OTHER), REQUEST).message.tool_calls
    assert [(call.id, call.args["value"]) for call in calls] == [("call_0_0", 3), ("call_0_1", 9)]


@pytest.mark.parametrize(
    "args", [{"action": "infer", "prompt": "Hi"}, {"action": "tool_call", "tool": "t", "args": {}}]
)
def test_delegation_parses_even_when_not_on_offer(args):
    text = json.dumps({"type": "agent_call", "agent": "coder", "thought": "Ask.", **args})
    [call] = parse_reply(text, Request([])).message.tool_calls
    assert (call.name, call.args) == (AGENT_CALL, {"agent": "coder", **args})


def test_a_typed_answer_is_json_text_even_if_it_looks_like_a_call():
    request, answer = Request([], REQUEST.tools, {"type": "object"}), {"name": "f", "parameters": {}}
    for text in (
        json.dumps(answer),
        json.dumps({"type": "final", "content": answer}),
        f"```json\n{json.dumps(answer)}\n```",
    ):
        assert json.loads(parse_reply(text, request).message.content) == answer


@seeded
@given(texts, st.sampled_from(WRAPPERS), st.sampled_from(["json", "python", "raw newlines"]))
def test_a_strings_text_is_never_changed(text, wrapper, style):
    action = {"type": "tool_call", "tool": "save", "args": {"path": "a", "text": text}}
    written = repr(action) if style == "python" else json.dumps(action)
    if style == "raw newlines":
        written = "\\\\".join(part.replace("\\n", "\n") for part in written.split("\\\\"))
    assert outcome(wrapper.format(written)) == [("save", action["args"])]


@seeded
@given(texts, st.sampled_from(["", "```json\n", "<tool_call>"]))
def test_no_truncated_call_runs_or_passes_for_an_answer(text, opening):
    written = json.dumps({"type": "tool_call", "tool": "save", "args": {"path": "a", "text": text}})
    assert all(outcome(opening + written[:length]) is RETRY for length in range(1, len(written), 3))


@pytest.mark.parametrize("unit", ['{"a":', "{a:1}", "'", "{ ", "</think>", '{"a": \n</think>', "{a:b}", '"\\'])
def test_much_junk_is_read_without_a_call(unit):
    junk = unit * (250_000 // len(unit))
    assert not parse_reply(f"x {junk}", REQUEST).message.tool_calls and not natively(junk).message.tool_calls


def streamed(text, size):
    tokens = []
    stream = TokenFilter(tokens.append, json_actions=True, has_tools=True)
    for start in range(0, len(text), size):
        stream.feed(text[start : start + size])
    early = "".join(tokens)
    stream.finish(parse_reply(text, REQUEST))
    return early, "".join(tokens)


@seeded
@given(texts, st.sampled_from(["{}", "```json\n{}\n```", "<think>Hm {{}}</think>\n{}"]), st.integers(1, 9))
def test_a_final_streams_as_its_text(text, wrapper, size):
    answer = f"So {text}"
    assert streamed(wrapper.format(json.dumps({"type": "final", "content": answer})), size) == (answer, answer)


@pytest.mark.parametrize("size", [1, 4, 1000])
def test_the_reader_sees_prose_and_never_a_call(size):
    for wrapper in ("{}", "```json\n{}\n```", "<tool_call>{}</tool_call>", "[{}]", "<think>Hm.</think>{}"):
        assert streamed(wrapper.format(CALL), size)[1] == ""
    assert streamed(f"One moment.\n```json\n{CALL}\n```", size)[1] == "One moment.\n"
    prose = "Use `x[0] < 1` or {1}. " + "Then go on. " * 10
    assert streamed(prose, size) == (prose, prose)
    assert streamed('It holds {"a": 1} now.', size)[1] == 'It holds {"a": 1} now.'


def test_the_action_schema_keeps_same_named_definitions_apart():
    def spec(name, kind):
        point = type("Point", (BaseModel,), {"__annotations__": {"x": kind}})
        return ToolSpec(name, "", type("Args", (BaseModel,), {"__annotations__": {"p": point}}).model_json_schema())

    tools = (spec("whole", int), spec("text", str), ToolSpec(AGENT_CALL, "", {}))
    fits = jsonschema.Draft202012Validator(action_schema(Request([], tools))).is_valid
    tried = [
        fits({"type": "tool_call", "tool": tool, "args": {"p": {"x": x}}})
        for tool in ("whole", "text")
        for x in (1, "a")
    ]
    assert tried == [True, False, False, True]
    assert fits({"type": "agent_call", "agent": "a", "action": "tool_call", "tool": "t", "args": {"k": 1}})
    assert fits({"type": "final", "content": "Done."}) and not fits({"type": "final"})
