"""The four wire APIs against a real server and a real model."""

import asyncio
import json
import re

import jsonschema
import pytest

from protolink_bus.errors import ModelError
from protolink_bus.llm import ChatMessage, ContextOverflowError, Request, ToolSpec, create_llm
from protolink_bus.llm.parser import CUT_OFF

pytestmark = pytest.mark.real_model

APIS = ["openai", "openai-compatible", "anthropic", "ollama"]
NUMBERS = {"a": {"type": "integer"}, "b": {"type": "integer"}}
ADD = ToolSpec("add", "Add two numbers.", {"type": "object", "properties": NUMBERS, "required": ["a", "b"]})
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}, "is_capital": {"type": "boolean"}},
    "required": ["city", "is_capital"],
    "additionalProperties": False,
}


@pytest.fixture
async def model(local_model):
    made = []

    def make(provider, name="smollm2", params=(), **options):
        params = {"temperature": 0, "max_tokens": 300, **dict(params)}
        options = {"context_window": 4096, **options}
        made.append(create_llm(provider, name, base_url=local_model, model_params=params, **options))
        return made[-1]

    yield make
    for llm in made:
        await llm.aclose()


def asking(prompt, *args):
    return Request([ChatMessage("system", "You are a helpful assistant."), ChatMessage("user", prompt)], *args)


@pytest.mark.parametrize("api", APIS)
async def test_plain_and_streamed_answers(model, api):
    llm, request, tokens = model(api), asking("What is the capital of France?"), []
    plain, streamed = await llm.respond(request), await llm.respond(request, tokens.append)
    assert "Paris" in plain.message.content and plain.problem is None
    assert len(tokens) > 2 and "".join(tokens) == streamed.message.content
    assert plain.input_tokens > 10 and plain.output_tokens > 2


@pytest.mark.parametrize("api", APIS)
async def test_tool_round_trip(model, api):
    llm, request = model(api), asking("Add 17 and 25.", (ADD,))
    reply = await llm.generate(request, None)  # `respond` would also find a call that came as text
    [call] = reply.message.tool_calls
    assert (call.name, call.args) == ("add", {"a": 17, "b": 25})
    request.messages += [reply.message, ChatMessage("tool", "42", call_id=call.id, name="add")]
    answer = await llm.respond(request)
    assert "42" in answer.message.content and not answer.message.tool_calls


@pytest.mark.parametrize("api", ["openai", "openai-compatible", "ollama"])
async def test_output_is_bound_to_the_schema(model, api):
    reply = await model(api).respond(asking("Name the capital of France.", (), CITY))
    jsonschema.validate(json.loads(reply.message.content), CITY)


@pytest.mark.parametrize("api", ["openai-compatible", "ollama"])
async def test_json_actions_are_constrained(model, api):
    reply = await model(api, supports_tool_calling=False).respond(asking("Add 17 and 25.", (ADD,), CITY))
    assert reply.problem is None
    for call in reply.message.tool_calls:
        jsonschema.validate(call.args, ADD.parameters)
    if not reply.message.tool_calls:
        jsonschema.validate(json.loads(reply.message.content), CITY)


@pytest.mark.parametrize("api", APIS)
async def test_a_cut_off_reply_is_no_answer(model, api):
    reply = await model(api, params={"max_tokens": 3}).respond(asking("Tell a long story."))
    assert reply.problem == CUT_OFF


@pytest.mark.parametrize("api", APIS)
async def test_an_unknown_model_is_named_and_not_retried(model, api):
    with pytest.raises(ModelError, match=r"404.*absent") as raised:
        await model(api, "absent").respond(asking("Hello"))
    assert not raised.value.retryable


@pytest.mark.parametrize("turns", [1, 300])
async def test_ollama_never_cuts_the_input(model, turns):
    messages = [ChatMessage(("user", "assistant")[turn % 2], "word " * (6000 // turns)) for turn in range(turns)]
    with pytest.raises(ContextOverflowError):
        await model("ollama").respond(Request([*messages, ChatMessage("user", "Hello")]))


async def test_a_cancelled_stream_frees_the_server(model):
    llm, started = model("ollama", params={"max_tokens": 4000}), asyncio.Event()
    story = asyncio.create_task(llm.respond(asking("Count from 1 to 2000."), lambda _: started.set()))
    await started.wait()
    story.cancel()
    with pytest.raises(asyncio.CancelledError):
        await story
    assert "Paris" in (await llm.respond(asking("What is the capital of France?"))).message.content


async def test_a_model_that_takes_no_tools_is_found_out(model, local_model):
    import ollama

    template = (
        "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
    )
    async with ollama.AsyncClient(local_model) as client:
        await client.create("toolless", from_="smollm2", template=template)
    llm, tokens = model("ollama", "toolless"), []
    # Left free, this model may write until it is cut off. The schema leaves it only short replies.
    reply = await llm.respond(asking("Add 17 and 25.", (ADD,), CITY), tokens.append)
    assert llm.supports_tool_calling is False and reply.problem is None
    assert "".join(tokens) == reply.message.content


async def test_a_missing_model_says_how_to_pull_it(model):
    with pytest.raises(ModelError, match="`ollama pull absent`"):
        await model("ollama", "absent").respond(asking("Hello."))


async def test_llama_cpp_in_process(local_model):
    pytest.importorskip("llama_cpp", reason="needs the llama-cpp extra, which is compiled when installed")
    import ollama

    async with ollama.AsyncClient(local_model) as client:
        gguf = re.search(r"^FROM (.+)", (await client.show("smollm2")).modelfile, re.MULTILINE)[1]
    params, load_params = {"temperature": 0, "max_tokens": 200}, {"n_threads": 1, "n_threads_batch": 1}
    llm = create_llm("llama.cpp-local", gguf, context_window=1024, model_params=params, load_params=load_params)

    started = asyncio.Event()
    story = asyncio.create_task(llm.respond(asking("Tell a long story."), lambda _: started.set()))
    await started.wait()
    story.cancel()
    tokens = []
    reply = await llm.respond(asking("What is the capital of France?"), tokens.append)
    assert story.cancelled() and "Paris" in reply.message.content == "".join(tokens)
    assert reply.input_tokens > 10 and reply.output_tokens == len(tokens) > 2

    typed = await llm.respond(asking("Name the capital of France.", (), CITY))
    jsonschema.validate(json.loads(typed.message.content), CITY)
    assert (await llm.respond(asking("Add 17 and 25.", (ADD,), CITY))).problem is None
    with pytest.raises(ContextOverflowError):
        await llm.respond(asking("word " * 2000))
    await llm.aclose()
