"""What is particular to one provider."""

import json

import pytest
from aiohttp import web
from msgspec.structs import replace

from protolink_bus.llm import Attachment, ChatMessage, ToolSpec
from protolink_bus.llm.parser import CUT_OFF
from tests.llm.fakes import ADD, WIRE_APIS, Say, answered, asking, block_events, chunk, error

SUM = ("add", '{"a": 1}')
THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "sig"}
THINKING = [
    *block_events(
        0,
        {"type": "thinking", "thinking": "", "signature": ""},
        {"type": "thinking_delta", "thinking": "Hm."},
        {"type": "signature_delta", "signature": "sig"},
    ),
    *block_events(1, {"type": "redacted_thinking", "data": "opaque"}),
    *block_events(2, {"type": "thinking", "thinking": ""}, {"type": "signature_delta", "signature": "only"}),
]


async def round_trip(fake, model, provider, first):
    """The body that another replica sends after this reply. The reader must have seen no reasoning."""
    fake.script, request, tokens = [first], asking("Add.", ADD), []
    reply = await model(provider).respond(request, tokens.append)
    assert "".join(tokens) == reply.message.content == ""
    await model(provider).respond(answered(request, reply))
    return fake.bodies[-1]


async def test_anthropic_gets_its_thinking_back_in_place(fake, model):
    body = await round_trip(fake, model, "anthropic", Say(calls=[SUM], before=THINKING))
    assert body["messages"][1]["content"] == [
        THOUGHT,
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "thinking", "thinking": "", "signature": "only"},
        {"type": "tool_use", "id": "id_0", "name": "add", "input": {"a": 1}},
    ]


@pytest.mark.parametrize("change", ["tools", "system", "history"])
async def test_anthropic_thinking_goes_back_only_behind_its_own_prefix(fake, model, change):
    fake.script = [Say(calls=[SUM], before=THINKING) for _ in range(3)]
    llm, request = model("anthropic"), asking("Add.", ADD)
    request = answered(request, await llm.respond(request))
    if change == "tools":
        request.tools = (ADD, ToolSpec("new", "", ADD.parameters))
    else:
        place = 0 if change == "system" else 1
        request.messages[place] = replace(request.messages[place], content="Changed.")
    for _ in range(3):
        request = answered(request, await llm.respond(request))
    assert [THOUGHT in turn["content"] for turn in fake.bodies[-1]["messages"][1::2]] == [False, True, True]


async def test_anthropic_caches_and_takes_what_its_sdk_would_refuse(fake, model):
    await model("anthropic", model_params={"temperature": 0, "max_tokens": 64000}).respond(asking())
    body = fake.bodies[0]
    assert (body["cache_control"], body["temperature"], body["max_tokens"]) == ({"type": "ephemeral"}, 0, 64000)


@pytest.mark.parametrize("reason", ["pause_turn", "model_context_window_exceeded", "schema_enforcement_failed"])
async def test_anthropic_stop_reasons_that_run_nothing(fake, model, reason):
    fake.script = [Say("So", [SUM], reason)]
    reply = await model("anthropic").respond(asking("Add.", ADD))
    assert reply.problem and not reply.message.tool_calls


async def test_anthropic_schemas_are_made_strict_unless_that_would_empty_a_map(fake, model):
    llm = model("anthropic")
    for field in ({"type": "integer", "minimum": 1}, {"type": "object", "additionalProperties": {"type": "integer"}}):
        await llm.respond(asking(schema={"type": "object", "properties": {"type": field}}))
    strict = fake.bodies[0]["output_config"]["format"]["schema"]
    assert strict["additionalProperties"] is False and "minimum" not in strict["properties"]["type"]
    assert "output_config" not in fake.bodies[1]


async def test_openai_gets_its_reasoning_and_phase_back(fake, model):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "whole"}
    message = {"type": "message", "id": "msg_1", "role": "assistant", "phase": "commentary", "content": []}
    before = [
        {"type": "response.output_item.added", "item": reasoning | {"encrypted_content": "par"}},
        *({"type": "response.output_item.done", "item": item} for item in (reasoning, message)),
    ]
    body = await round_trip(fake, model, "openai", Say(calls=[SUM], before=before))
    call = {"type": "function_call", "id": "fc_0", "call_id": "id_0", "name": "add", "arguments": '{"a":1}'}
    assert body["input"][2:5] == [reasoning, message, call]
    assert body["prompt_cache_key"] == fake.bodies[0]["prompt_cache_key"]


async def test_a_response_that_used_all_its_tokens_was_cut_off(model):
    assert (await model("openai", model_params={"max_tokens": 7}).respond(asking())).problem == CUT_OFF


@pytest.mark.parametrize("index", [{"index": 0}, {}])
@pytest.mark.parametrize("ids", [("x", "y"), ("", "")])
async def test_parallel_calls_with_a_repeated_or_missing_index(fake, model, index, ids):
    fake.script = [[]]
    for number, call_id in enumerate(ids):
        fake.script[0] += [
            chunk(tool_calls=[{**index, "id": call_id, "function": {"name": "add", "arguments": '{"a":'}}]),
            chunk(tool_calls=[{**index, "function": {"arguments": f"{number}}}"}}]),
        ]
    fake.script[0].append(chunk("stop"))
    calls = (await model("gemini").respond(asking("Add.", ADD))).message.tool_calls
    assert [call.args for call in calls] == [{"a": 0}, {"a": 1}] and len({call.id for call in calls} - {""}) == 2


async def test_gemini_gets_its_signature_back(fake, model):
    extra, call = {"google": {"thought_signature": "sig"}}, {"id": "", "function": {"name": "add", "arguments": "{}"}}
    body = await round_trip(fake, model, "gemini", [chunk("stop", tool_calls=[call | {"extra_content": extra}, call])])
    assert [call.get("extra_content") for call in body["messages"][2]["tool_calls"]] == [extra, None]


async def test_deepseek_gets_its_reasoning_back(fake, model):
    before = [chunk(reasoning_content="Let me "), chunk(reasoning_content="add.")]
    body = await round_trip(fake, model, "deepseek", Say(calls=[SUM], before=before))
    assert body["messages"][2]["reasoning_content"] == "Let me add."


async def test_openrouter_gets_whole_reasoning_blocks_back(fake, model):
    block = {"type": "reasoning.text", "index": 0}
    before = [chunk(reasoning_details=[block | part]) for part in ({"text": "a"}, {"text": "b"}, {"signature": "s"})]
    body = await round_trip(fake, model, "openrouter", Say(calls=[SUM], before=before))
    assert body["messages"][2]["reasoning_details"] == [block | {"text": "ab", "signature": "s"}]


async def test_ollama_gets_its_thinking_back(fake, model):
    body = await round_trip(fake, model, "ollama", Say(calls=[SUM], before=[{"message": {"thinking": "Hm."}}]))
    assert body["messages"][2]["thinking"] == "Hm."


async def test_grok_reasoning_counts_as_output(fake, model):
    usage = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 112}
    fake.script = [[chunk("stop", content="Hi"), {"choices": [], "usage": usage}]]
    assert (await model("grok").respond(asking())).output_tokens == 102


async def test_missing_usage_is_estimated(fake, model):
    fake.script = [[chunk("a_new_reason", content="word " * 80)]]
    reply = await model("lmstudio").respond(asking("word " * 800))
    assert reply.problem is None and 1000 <= reply.input_tokens < 1100 and 100 <= reply.output_tokens < 110


async def test_a_server_that_ignores_stream(fake, model):
    fake.script = [web.json_response({"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]})]
    assert (await model("openai-compatible").respond(asking())).message.content == "Hi"


@pytest.mark.parametrize(
    ("provider", "failure"),
    [
        ("groq", error(400, "Failed to call a function.", code="tool_use_failed", failed_generation="<function=add")),
        ("llama.cpp-server", [{"error": {"code": 500, "message": "Failed to parse input at pos 12"}}]),
    ],
)
async def test_a_call_that_the_server_could_not_parse_goes_back_to_the_model(fake, model, provider, failure):
    fake.script = [failure]
    assert "not valid" in (await model(provider).respond(asking("Add.", ADD))).problem


@pytest.mark.parametrize("wrap", ["<tool_call>{}</tool_call>", "<think>Hm.</think>\n{}"])
async def test_a_call_left_in_the_text_is_a_call(fake, model, wrap):
    fake.script, tokens = [Say(wrap.format('{"name": "add", "arguments": {"a": 1}}'))], []
    reply = await model("lmstudio").respond(asking("Add.", ADD), tokens.append)
    assert [call.args for call in reply.message.tool_calls] == [{"a": 1}] and not tokens


async def test_a_call_that_a_native_model_only_quotes_is_text(fake, model):
    text = 'Send this:\n```json\n{"type": "tool_call", "tool": "add", "args": {}}\n```'
    fake.script = [Say(text)]
    assert (await model("anthropic").respond(asking("How?", ADD))).message == ChatMessage("assistant", text)


async def test_ollama_is_shown_all_of_a_schema(fake, model):
    rich = {"type": "object", "properties": {"p": {"$ref": "#/$defs/P"}}, "$defs": {"P": {"maximum": 9}}}
    await model("ollama").respond(asking("Go.", ADD, ToolSpec("plot", "Plot.", rich)))
    add, plot = (tool["function"] for tool in fake.bodies[0]["tools"])
    assert add["description"] == "Add."
    assert plot["parameters"] == json.loads(plot["description"].partition("Arguments: ")[2]) == rich


async def test_ollama_settings_go_where_the_server_reads_them(fake, model):
    llm = model("ollama", model_params={"num_ctx": 2048, "think": False, "options": {"seed": 1}})
    await llm.respond(asking())
    assert fake.bodies[0]["options"] == {"num_ctx": 2048, "seed": 1} and fake.bodies[0]["think"] is False
    assert llm.context_window == 2048


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "reasoning_opaque"])
async def test_any_server_gets_back_the_reasoning_that_it_sent(fake, model, field):
    extra, call = {"google": {"thought_signature": "sig"}}, {"id": "c", "function": {"name": "add", "arguments": "{}"}}
    first = [chunk(**{field: "Let me "}), chunk(**{field: "add."}, tool_calls=[call | {"extra_content": extra}])]
    closing = {
        "choices": [{"delta": {}, "message": {field: "Let me add.", "tool_calls": [call]}, "finish_reason": "stop"}]
    }
    said = (await round_trip(fake, model, "openai-compatible", [*first, closing]))["messages"][2]
    assert (said[field], said["tool_calls"][0]["extra_content"]) == ("Let me add.", extra)


async def test_a_server_that_refuses_its_own_reasoning_is_spared_it(fake, model):
    fake.script = [Say(calls=[SUM], before=[chunk(reasoning="Hm.")]) for _ in range(3)]
    llm, request = model("groq"), asking("Add.", ADD)
    for _ in range(3):
        request = answered(request, await llm.respond(request))
    assert ["Hm." in str(body) for body in fake.bodies] == [False, True, False, False]


@pytest.mark.parametrize("api", WIRE_APIS)
async def test_tools_in_model_params_stay(fake, model, api):
    await model(api).respond(asking("Go.", ADD, ToolSpec("own", "", ADD.parameters)))
    add, own = fake.bodies[0]["tools"]
    llm = model(api, model_params={"tools": [own, add]})
    for tools in (ADD,), (ADD,), ():
        await llm.respond(asking("Go.", *tools))
    assert [body["tools"] for body in fake.bodies[1:]] == [[add, own], [add, own], [own, add]]


async def test_anthropic_gets_back_what_its_own_tools_did(fake, model):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
    before = [*block_events(0, search, {"type": "input_json_delta", "partial_json": '{"query": "q"}'})]
    fake.script = [Say(calls=[SUM], before=[*before, *block_events(1, found)])]
    llm = model("anthropic", model_params={"tools": [{"type": "web_search_20250305", "name": "web_search"}]})
    reply = await llm.respond(request := asking("Add.", ADD))
    await llm.respond(answered(request, reply))
    assert [call.name for call in reply.message.tool_calls] == ["add"]
    assert fake.bodies[1]["messages"][1]["content"][:2] == [search | {"input": {"query": "q"}}, found]


@pytest.mark.parametrize("provider", ["mistral", "deepseek", "gemini", *WIRE_APIS])
async def test_a_tools_file_reaches_the_model(fake, model, provider):
    fake.script = [Say(calls=[SUM])]
    llm, request = model(provider), asking("Add.", ADD)
    request = answered(request, await llm.respond(request))
    request.messages[-1].attachments = [Attachment("image/png", b"picture")]
    await llm.respond(request)
    assert "cGljdHVyZQ==" in str(fake.bodies[1])
