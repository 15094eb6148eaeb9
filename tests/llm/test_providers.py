"""What holds for every provider, through its real SDK."""

import asyncio
import base64
import json

import pytest

from protolink_bus.errors import ModelError
from protolink_bus.llm import PROVIDERS, Attachment, ChatMessage, Request, ToolCall, ToolSpec
from protolink_bus.llm.parser import CUT_OFF, EMPTY
from protolink_bus.llm.providers.draft import BAD_CALL
from tests.llm.fakes import ADD, WIRE_APIS, Say, answered, asking, error

REMOTE = sorted(PROVIDERS.keys() - {"mock", "llama.cpp-local"})
SUM = ("add", '{"a": 17, "b": 25}')
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
every_api = pytest.mark.parametrize("api", WIRE_APIS)


@pytest.mark.parametrize("provider", REMOTE)
async def test_parallel_calls_then_a_streamed_answer(fake, model, provider):
    fake.script = [Say("Adding.", [SUM, ("add", "{}")]), Say("The sum is 42.")]
    llm, request, tokens = model(provider, model_params={"max_tokens": 99}), asking("Add.", ADD), []
    reply = await llm.respond(request)
    calls = reply.message.tool_calls
    assert [(call.name, call.args) for call in calls] == [("add", {"a": 17, "b": 25}), ("add", {})]
    assert len({call.id for call in calls} - {""}) == 2
    assert (reply.input_tokens, reply.output_tokens, reply.cached_tokens) == (11, 7, 0 if provider == "ollama" else 5)

    answer = await llm.respond(answered(request, reply), tokens.append)
    assert answer.message.content == "".join(tokens) == "The sum is 42." and len(tokens) > 3
    assert json.dumps(fake.bodies[1]).count('"42"') == 2
    caps = {"openai": "max_output_tokens", "ollama": "num_predict", "groq": "max_completion_tokens"}
    assert fake.bodies[0].get("options", fake.bodies[0])[caps.get(provider, "max_tokens")] == 99


@pytest.mark.parametrize("provider", REMOTE)
async def test_a_history_from_anywhere_is_accepted(fake, model, provider):
    def calling(*ids):
        calls = [ToolCall(call_id, "files.read", {}) for call_id in ids]
        return ChatMessage("assistant", tool_calls=calls, native={"other:m": {"reasoning_content": "private"}})

    history = [
        *asking().messages,
        calling("call_0_0", "a b/c"),
        ChatMessage("tool", "second", call_id="a b/c"),
        ChatMessage("user", "Never mind."),
        ChatMessage("assistant", ""),
        ChatMessage("tool", "orphan", call_id="gone"),
        ChatMessage("system", "A summary."),
        calling("call_0_0"),
        ChatMessage("tool", "third", call_id="call_0_0"),
    ]
    await model(provider).respond(Request(history, (ADD,)))
    sent = json.dumps(fake.bodies[0])
    assert sent.index("interrupted") < sent.index("second") < sent.index("Never mind.") < sent.index("third")
    assert "A summary." in sent and "orphan" not in sent and "private" not in sent


@every_api
async def test_refused_tool_names_are_mapped_both_ways(fake, model, api):
    names = ["files.read", "files_read", "files/read", "x" * 128, "x" * 127, "größe", "3d"]
    llm, request = model(api), asking("Go.", *(ToolSpec(name, "", ADD.parameters) for name in names))
    await llm.respond(request)
    fake.script = [Say(calls=[(tool.get("function", tool)["name"], "{}") for tool in fake.bodies[0]["tools"]])]
    assert [call.name for call in (await llm.respond(request)).message.tool_calls] == names


@every_api
async def test_any_schema_that_mcp_allows_is_accepted_and_shown(fake, model, api):
    either = ADD.parameters | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}
    await model(api).respond(asking("Go.", ToolSpec("bare", "", {"type": "object"}), ToolSpec("either", "", either)))
    sent = fake.bodies[0]["tools"][1]
    assert '{"oneOf":[{"required":["a"]},' in sent.get("function", sent)["description"] and "oneOf" in either


@every_api
@pytest.mark.parametrize(("say", "problem"), [(Say("Half", [SUM], "length"), CUT_OFF), (Say(" "), EMPTY)])
async def test_an_unusable_reply_has_a_problem_and_no_calls(fake, model, api, say, problem):
    fake.script = [say]
    llm, request = model(api), asking("Add.", ADD)
    reply = await llm.respond(request)
    assert (reply.problem, list(reply.message.tool_calls), reply.output_tokens) == (problem, [], 7)
    assert (await llm.respond(answered(request, reply))).problem is None


@pytest.mark.parametrize("api", ["openai", "openai-compatible", "anthropic"])
async def test_one_broken_call_stops_its_siblings(fake, model, api):
    fake.script = [Say(calls=[SUM, ("add", '{"a": 1, "b": 2')])]
    reply = await model(api).respond(asking("Add.", ADD))
    assert reply.problem == BAD_CALL and not reply.message.tool_calls


@pytest.mark.parametrize("api", ["openai", "openai-compatible", "anthropic"])
async def test_a_refusal_is_final(fake, model, api):
    fake.script = [Say("I", [SUM], "refusal")]
    with pytest.raises(ModelError, match="refused") as raised:
        await model(api).respond(asking("Add.", ADD))
    assert not raised.value.retryable


@every_api
@pytest.mark.parametrize("end", ["early", "drop", "error", "hang"])
async def test_a_broken_stream_is_retryable(fake, model, api, end):
    fake.script = [Say("Adding.", [SUM], end)]
    with pytest.raises(ModelError, match="Overloaded" if end == "error" else None) as raised:
        await model(api, timeout=0.2 if end == "hang" else 60).respond(asking("Add.", ADD))
    assert raised.value.retryable


@every_api
async def test_cancelling_hangs_up(fake, model, api):
    fake.script, started = [Say("Once upon", end="hang")], asyncio.Event()
    call = asyncio.create_task(model(api).respond(asking(), lambda _: started.set()))
    await started.wait()
    call.cancel()
    await fake.hung_up.wait()
    with pytest.raises(asyncio.CancelledError):
        await call


@pytest.mark.parametrize(
    ("provider", "refusal"),
    [
        ("ollama", error(400, "registry.ollama.ai/library/gemma3:latest does not support tools")),
        ("vllm", error(400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set')),
        ("llama.cpp-server", error(500, "tools param requires --jinja flag")),
        ("openrouter", error(404, "No endpoints found that support tool use.")),
    ],
)
async def test_a_model_without_tools_gets_json_actions(fake, model, provider, refusal):
    action, final = '{"type":"tool_call","tool":"add","args":{"a":1}}', '{"type":"final","content":"It is 42."}'
    fake.script, tokens = [refusal, Say(action), Say(final)], []
    llm, request = model(provider), asking("Add.", ADD)
    reply = await llm.respond(request, tokens.append)
    assert [(call.name, call.args) for call in reply.message.tool_calls] == [("add", {"a": 1})]
    assert (
        (await llm.respond(answered(request, reply), tokens.append)).message.content == "".join(tokens) == "It is 42."
    )
    assert ["tools" in body for body in fake.bodies] == [True, False, False]
    last = fake.bodies[2]
    assert "anyOf" in (last.get("format") or last["response_format"]["json_schema"]["schema"])
    assert [message["content"] for message in last["messages"][2:]] == [action, "Result of add:\n42"]


async def test_no_fallback_when_native_tools_were_demanded(fake, model):
    fake.script = [error(400, "m does not support tools")]
    with pytest.raises(ModelError, match="does not support tools"):
        await model("ollama", supports_tool_calling=True).respond(asking("Add.", ADD))


@every_api
@pytest.mark.parametrize("tools", [(), (ADD,)])
async def test_a_schema_is_enforced_unless_that_would_rule_out_tools(fake, model, api, tools):
    fake.script = [Say('```json\n{"n": 1}\n```')]
    reply = await model(api).respond(asking("Count.", *tools, schema=SCHEMA))
    assert reply.message.content == '{"n": 1}'
    enforced = bool({"text", "response_format", "output_config", "format"} & fake.bodies[0].keys())
    assert enforced == (not tools or api in ("openai", "anthropic"))
    assert "fits this schema" in json.dumps(fake.bodies[0])


async def test_a_refused_schema_is_left_to_the_prompt(fake, model):
    fake.script = [error(400, "response_format json_schema is not supported by this model"), Say('{"n": 1}')]
    assert (await model("huggingface").respond(asking(schema=SCHEMA))).message.content == '{"n": 1}'
    assert ["response_format" in body for body in fake.bodies] == [True, False]


@every_api
async def test_images_and_files(fake, model, api):
    files = [Attachment("image/png", b"\x89PNG"), Attachment("text/csv", "\ufeffa,b".encode(), filename="t.csv")]
    if api != "ollama":
        files += [Attachment("application/pdf", b"%PDF"), Attachment("image/png", url="https://example.com/a.png")]
    await model(api).respond(Request([ChatMessage("user", "Look.", files)]))
    sent = json.dumps(fake.bodies[0])
    assert r"File t.csv:\na,b" in sent
    assert all((file.url or base64.b64encode(file.data).decode()) in sent for file in files if not file.filename)


async def test_a_file_of_unknown_type_is_text_or_an_error_that_names_it(fake, model):
    def attaching(data):
        return Request([ChatMessage("user", "", [Attachment("application/octet-stream", data, None, "notes.md")])])

    llm = model("ollama")
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        await llm.respond(attaching("Grüße".encode(encoding)))
        assert fake.bodies.pop()["messages"][0]["content"] == "File notes.md:\nGrüße"
    with pytest.raises(ModelError, match=r"notes\.md.*binary"):
        await llm.respond(attaching(b"\0\1"))


@pytest.mark.parametrize("api", ["anthropic", "ollama"])
async def test_a_file_that_the_api_cannot_take_is_named(fake, model, api):
    with pytest.raises(ModelError, match=r"video/mp4.*clip\.mp4"):
        await model(api).respond(Request([ChatMessage("user", "", [Attachment("video/mp4", b"0", None, "clip.mp4")])]))
    assert not fake.bodies


@every_api
async def test_one_model_serves_successive_event_loops(fake, model, api):
    llm = model(api, max_concurrency=1)

    async def twice():
        replies = await asyncio.gather(llm.respond(asking()), llm.respond(asking()))
        return [reply.message.content for reply in replies]

    for _ in range(2):
        assert await asyncio.to_thread(asyncio.run, twice()) == ["Hi there."] * 2
