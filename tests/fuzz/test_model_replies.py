"""Whatever a model writes becomes calls, an answer or a problem to tell it, and can be stored."""

import json
from collections import Counter
from random import Random

import msgspec
import pytest

from protolink_bus.llm.chat import ChatMessage, Reply, Request, ToolSpec
from protolink_bus.llm.parser import check_native, parse_reply
from tests.fuzz import damage

ACTIONS = [
    {"type": "final", "content": "It is {done}."},
    {"type": "tool_call", "tool": "add", "args": {"a": 1, "b": [2, {"c": "d"}]}},
    {"type": "agent_call", "agent": "bank", "action": "tool_call", "tool": "pay", "args": {"to": "ada"}},
    {"type": "agent_call", "agent": "bank", "action": "infer", "prompt": "Pay."},
    {"name": "add", "arguments": '{"a": 1}'},
    {"tool_calls": [{"function": {"name": "add", "parameters": {"a": 1}}}]},
]
WRAPPERS = [b"%b", b"%b", b"```json\n%b\n```", b"<think>Hm.</think>%b", b"<tool_call>%b</tool_call>", b"So: %b Done."]
SCRAPS = [*damage.SCRAPS, b"<think>", b"\n</think>", b"```", b"//", b"<tool_call>", b"True", b'{"a":' * 2000]
TOOLS = (ToolSpec("add", "Adds.", {"type": "object"}),)
REQUESTS = [Request([]), Request([], TOOLS), Request([], TOOLS, {"type": "object"})]


def natively(text, request):
    return check_native(ChatMessage("assistant", text), request)


@pytest.mark.parametrize("parse", [parse_reply, natively])
def test_a_damaged_reply_is_calls_an_answer_or_a_problem(parse):
    random, outcomes = Random(1), Counter()
    for _ in range(4000):
        actions = [json.dumps(damage.in_shape(random, each)) for each in random.sample(ACTIONS, random.randint(1, 2))]
        data = random.choice(WRAPPERS) % "\n".join(actions).encode()
        text = (damage.in_bytes(random, data, SCRAPS) if random.random() < 0.5 else data).decode(errors="replace")
        reply = parse(text, random.choice(REQUESTS))
        calls = reply.message.tool_calls
        assert not (calls and reply.problem), text
        assert calls or reply.problem or reply.message.content.strip(), text
        assert len({call.id for call in calls}) == len(calls), text
        msgspec.json.decode(msgspec.json.encode(reply), type=Reply)
        outcomes["calls" if calls else "problem" if reply.problem else "answer"] += 1
    assert len(outcomes) == 3
