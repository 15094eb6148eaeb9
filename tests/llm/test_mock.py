"""MockLLM, create_llm, and models that users write."""

import asyncio
import importlib.util
import subprocess
import sys

import pytest

from protolink_bus.errors import MissingExtraError, UsageError
from protolink_bus.llm import LLM, ChatMessage, MockLLM, Reply, Request, create_llm
from tests.llm.fakes import ADD, answered, asking

CALL = {"type": "tool_call", "tool": "add", "args": {"a": 1, "b": 2}}


async def said(llm, user="Hello", system="Be exact.", number=0):
    request = Request([ChatMessage("system", system), ChatMessage("user", user)], call_number=number)
    return (await llm.respond(request)).message.content


async def test_the_call_number_picks_the_entry_and_the_last_repeats():
    async def late(messages):
        return {"type": "final", "content": messages[-1].content}

    llm = MockLLM(["first", {"n": 1}, late])
    assert [await said(llm, number=n) for n in (1, 0, 0, 2, 9)] == ['{"n":1}', "first", "first", "Hello", "Hello"]
    assert await said(MockLLM("one reply")) == "one reply"


async def test_a_function_sees_tools_calls_and_results_as_text():
    llm, request = MockLLM([lambda messages: repr(messages) if len(messages) > 2 else CALL]), asking("Add.", ADD)
    reply = await llm.respond(request)
    llm.replies = ["Done."]
    await llm.respond(answered(request, reply))
    system, _, assistant, result = llm.calls[1]
    assert "- add: Add." in system.content and request.messages[0].content == "Be exact."
    assert (assistant.role, '"tool":"add"' in assistant.content) == ("assistant", True)
    assert "Result of add:\\n42" in repr(result)


async def test_only_the_answer_is_streamed():
    llm, tokens = MockLLM([CALL, {"type": "final", "content": "It is  3.\n"}]), []
    replies = [await llm.respond(Request(asking().messages, call_number=n), tokens.append) for n in (0, 1)]
    assert tokens == ["It ", "is ", " ", "3.\n"]
    assert all(reply.input_tokens and reply.output_tokens for reply in replies)


async def test_replies_by_keyword():
    table = {"Reviewer": {"tests": "Add tests.", "*": "Fine."}, "poet": "A verse.", "weather": {"sky": "clear"}}
    llm = create_llm("mock", mock_responses=table, default_response="No idea.", model_params={"temperature": 0})
    assert await said(llm, "Any TESTS?", "You are a reviewer.") == "Add tests."
    assert await said(llm, "The weather?", "You are a reviewer.") == "Fine."
    assert await said(llm, "The weather?", "You are a poet.") == "A verse."
    assert await said(llm, "The weather?") == '{"sky":"clear"}'
    assert await said(llm) == "No idea."
    assert await said(MockLLM(sequential_responses=["Listed."], mock_responses=table), "poet") == "Listed."


async def test_of_several_keywords_in_the_system_prompt_the_message_picks_one():
    llm, system = MockLLM(mock_responses={"billing": "Pay.", "tech": "Reboot."}), "Choose billing or tech."
    assert [await said(llm, text, system) for text in ("Tech, please", "Hello")] == ["Reboot.", "Pay."]


async def test_the_record_of_calls_is_bounded():
    llm = MockLLM()
    for number in range(5000):
        await said(llm, str(number))
    assert 1000 <= len(llm.calls) <= 2000 and llm.calls[-1][1].content == "4999"


async def test_max_concurrency():
    running, most = 0, 0

    async def slow(messages):
        nonlocal running, most
        running += 1
        most = max(most, running)
        await asyncio.sleep(0)
        running -= 1
        return "Done."

    llm = MockLLM([slow], max_concurrency=3)
    await asyncio.gather(*(said(llm) for _ in range(10)))
    assert most == 3


async def test_a_users_text_only_model_gets_tools():
    class Parrot(LLM):
        supports_tool_calling = False

        async def generate(self, request, on_token):
            assert not request.tools and "- add:" in request.messages[0].content
            return Reply(ChatMessage("assistant", str(CALL)))

    assert (await Parrot().respond(asking("Add.", ADD))).message.tool_calls[0].args == CALL["args"]


def test_a_model_name_may_hold_colons():
    llm = create_llm("Ollama:gemma3:4b")
    assert (llm.provider, llm.model) == ("ollama", "gemma3:4b")


@pytest.mark.parametrize(
    ("host", "url"), [("box", "http://box:11434"), ("box:99", "http://box:99"), ("https://box/", "https://box")]
)
def test_ollama_host(monkeypatch, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert create_llm("ollama").base_url == url


@pytest.mark.parametrize(
    ("provider", "options", "message"),
    [
        ("antropic", {}, "Did you mean 'anthropic'"),
        ("ollama:a", {"model": "b"}, "Two models"),
        ("vllm", {}, "no default model"),
        ("openai-compatible", {}, "needs a base_url"),
        ("lmstudio", {"base_url": "localhost:1234"}, "http://"),
        ("ollama", {"base_url": "localhost:port"}, "http://"),
        ("openai", {"temperature": 0}, "model_params"),
        ("openai", {"baseurl": "x"}, "Did you mean 'base_url'"),
        ("mock", {"max_concurrency": 0}, "max_concurrency"),
        ("mock", {"retry": 3}, "RetryPolicy"),
    ],
)
def test_a_mistake_is_named(provider, options, message):
    with pytest.raises(UsageError, match=message):
        create_llm(provider, **options)


@pytest.mark.skipif(importlib.util.find_spec("llama_cpp") is not None, reason="the extra is installed")
def test_a_missing_extra_says_what_to_install():
    with pytest.raises(MissingExtraError, match=r"protolink-bus\[llama-cpp\]"):
        create_llm("llama.cpp-local:model.gguf")


def test_making_models_imports_no_sdk():
    code = (
        "import sys; from protolink_bus.llm import create_llm\n"
        "for name in ('openai', 'anthropic', 'ollama', 'gemini'): create_llm(name)\n"
        "print([name for name in ('openai', 'anthropic', 'ollama', 'httpx', 'httpx2') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
