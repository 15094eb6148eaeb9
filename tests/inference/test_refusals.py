"""No refusal costs a conversation its future, and none that is not about it costs its past."""

import json
import re
from types import SimpleNamespace

import pytest
from aiohttp import web

from protolink_bus import Agent, Message, MockLLM, Part, Task
from protolink_bus.errors import ModelError
from protolink_bus.inference import asking
from protolink_bus.llm import RetryPolicy, create_llm
from tests import web_server
from tests.inference.scripts import call, events, session
from tests.llm.fakes import Say, chat_events, chunk, error

LINK = "https://x.test/a.png"


@pytest.fixture
async def api():
    """Refuses a request if `api.refuses(text)` gives a status. A prompt "call N" asks for N rounds of the tool."""

    async def handle(request):
        messages = (await request.json())["messages"]
        api.requests.append(text := json.dumps(messages))
        if status := api.refuses(text):
            return error(status, "Nope.")
        prompt = [each["content"] for each in messages if each["role"] == "user"][-1]
        if text.startswith('[{"role": "system", "content": "Summarize'):
            say = Say("She is Ann." if "Ann" in text else "Chat.")
        elif (rounds := re.search(r"call (\d+)", str(prompt))) and len(api.ran) < int(rounds[1]):
            say = Say(calls=[("work", "{}")])
        else:
            say = Say("ok", before=api.before)
        body = "".join(f"data: {json.dumps(each)}\n\n" for each in chat_events(say))
        return web.Response(text=body, content_type="text/event-stream")

    def agent():
        llm = create_llm("openai-compatible", base_url=server.url, retry=RetryPolicy(max_attempts=2, initial_delay=0))
        made = Agent("a", llm=llm, delegates=[])
        made.tool(lambda: api.ran.append(1) or api.result, name="work")
        return made

    api = SimpleNamespace(requests=[], ran=[], before=[], result="done", refuses=lambda text: None, agent=agent)
    async with web_server.serve(handle) as server:
        yield api


def showing(*parts):
    return Task.create(Message.user("I am Ann.", *parts), session_id="s")


@pytest.mark.parametrize("status", [400, 413, 422, 500])
async def test_an_overflow_in_any_words(client, serve, api, status):
    api.refuses = lambda text: len(text) > 5000 and status
    await serve(api.agent())
    for prompt in ["I am Ann.", *["word " * 150] * 14]:
        assert await client.ask("a", prompt, **session()) == "ok"
        assert "Ann" in api.requests[-1]
    assert len(await client.export_conversation("a", "s")) == 15


async def test_an_overflow_within_one_turn(client, serve, api):
    api.refuses, api.result = lambda text: len(text) > 5000 and 400, "data " * 200
    await serve(api.agent())
    assert await client.ask("a", "call 12") == "ok" and len(api.ran) == 12


async def test_a_conversation_many_times_too_long_for_a_new_model(client, serve, api):
    await serve(api.agent())
    for prompt in ["I am Ann.", *["word " * 2000] * 6]:
        await client.ask("a", prompt, **session())
    api.refuses = lambda text: len(text) > 3000 and 400
    assert await client.ask("a", "Who am I?", **session()) == "ok" and "Ann" in api.requests[-1]


@pytest.mark.parametrize("status", [400, 404, 500])
async def test_an_expired_link_is_dropped_once_and_nothing_else_is(client, serve, api, status):
    await serve(api.agent())
    await client.ask("a", showing(Part.uri(LINK), Part.file(b"picture", "image/png")))
    api.refuses = lambda text: LINK in text and status
    assert await client.ask("a", showing(Part.uri("https://x.test/new.png"))) == "ok"
    api.requests.clear()
    await client.ask("a", "And?", **session())
    [sent] = api.requests
    assert "is not shown" in sent and "cGljdHVyZQ==" in sent and "new.png" in sent and "summary" not in sent
    assert (await client.export_conversation("a", "s"))[0].messages[0].attachments[0].url == LINK


async def test_a_link_that_expires_in_the_middle_of_its_turn(client, serve, api):
    api.refuses = lambda text: api.ran and LINK in text and 400
    await serve(api.agent())
    assert await client.ask("a", Task.create(Message.user("call 2", Part.uri(LINK)))) == "ok" and len(api.ran) == 2


async def test_an_expired_link_in_a_chat_that_is_sent_whole_each_time(client, serve, api):
    api.refuses = lambda text: LINK in text and 400
    await serve(api.agent())
    chat = [Message.user("See.", Part.uri(LINK)), Message.agent("Nice."), Message.user("call 2")]
    assert await client.ask("a", Task(messages=chat), **session()) == "ok" and len(api.ran) == 2
    api.requests.clear()
    chat += [Message.agent("ok"), Message.user("More.")]
    assert await client.ask("a", Task(messages=chat), **session()) == "ok"
    assert len(api.requests) == 1 and api.requests[0].count("See.") == 1


async def test_old_pictures_give_way_to_a_limit_in_bytes(client, serve, api):
    api.refuses = lambda text: len(text) > 30_000 and 413
    await serve(api.agent())
    for _ in range(4):
        assert await client.ask("a", showing(Part.file(b"x" * 9000, "image/png"))) == "ok"
    assert api.requests[-1].count("I am Ann.") == 4 and api.requests[-1].count("base64") == 2


async def test_reasoning_that_the_server_no_longer_takes(client, serve, api):
    api.before = [chunk(reasoning_opaque="sealed")]
    await serve(api.agent())
    await client.ask("a", showing(Part.uri(LINK)))
    api.refuses, api.before = lambda text: "sealed" in text and 400, []
    assert await client.ask("a", "And?", **session()) == "ok" and LINK in api.requests[-1]


async def test_words_that_a_firewall_has_begun_to_block(client, serve, api):
    await serve(api.agent())
    for prompt in "I am Ann. " + "word " * 900, "word " * 900, "DROP TABLE":
        await client.ask("a", prompt, **session())
    api.refuses = lambda text: "DROP TABLE" in text and 403
    assert await client.ask("a", "And?", **session()) == "ok" and "Ann" in api.requests[-1]


@pytest.mark.parametrize(("status", "requests"), [(400, 2), (401, 1), (404, 2), (500, 3), (503, 2)])
async def test_a_server_that_refuses_everything_costs_the_conversation_nothing(client, serve, api, status, requests):
    await serve(api.agent())
    await client.ask("a", "I am Ann.", **session())
    api.refuses, api.requests = lambda text: status, []
    failed = await client.send_task("a", "And?", **session())
    assert f"answered {status}" in failed.failure.message and len(api.requests) == requests
    api.refuses = lambda text: None
    assert (await client.wait(await client.retry(failed.id))).result == "ok"
    assert not any(turn.summary or turn.dropped for turn in await client.export_conversation("a", "s"))


@pytest.mark.parametrize(
    ("status", "pattern", "has_picture"),
    [
        *((status, "F", True) for status in (400, 403, 404)),
        (404, "FF", True),
        (404, "F.F.F.F", True),
        (500, "FF.F.F.FF", True),
        (403, "F.F", False),
        (404, "F.F.F.F.F.F.F", False),
        (404, "F.F.FFF", False),
        (500, "FF.FF", False),
    ],
)
async def test_a_server_that_flaps_costs_the_conversation_nothing(client, serve, api, status, pattern, has_picture):
    """It fails at each F, whatever it is sent."""
    await serve(api.agent())
    await client.ask("a", showing(*[Part.file(b"picture", "image/png")] * has_picture))
    turns = iter(pattern)
    api.refuses = lambda text: next(turns, ".") == "F" and status
    await client.send_task("a", "And?", **session())
    api.refuses = lambda text: None
    await client.ask("a", "Again.", **session())
    assert "I am Ann." in api.requests[-1] and ("cGljdHVyZQ==" in api.requests[-1]) == has_picture
    assert not any(turn.summary or turn.dropped for turn in await client.export_conversation("a", "s"))


async def test_one_refusal_costs_one_more_call_and_no_tools_file(client, serve, api):
    api.result, turns = Part.file(b"picture", "image/png"), iter(".F")
    api.refuses = lambda text: next(turns, ".") == "F" and 400
    await serve(api.agent())
    assert await client.ask("a", "call 1") == "ok"
    assert len(api.requests) == 3 and "cGljdHVyZQ==" in api.requests[-1]


async def test_a_summary_skips_no_words_for_one_failure(client, serve, api):
    await serve(api.agent())
    await client.ask("a", "I am Ann.", **session())
    blips = iter([400])
    api.refuses = lambda text: next(blips, None) if "Summarize" in text else "I am Ann." in text and 403
    assert await client.ask("a", "And?", **session()) == "ok" and "She is Ann." in api.requests[-1]


async def test_a_prompt_with_a_dead_link_fails_and_the_past_keeps_its_own(client, serve, api):
    await serve(api.agent())
    await client.ask("a", showing(Part.uri(LINK)))
    api.refuses = lambda text: "dead" in text and 400
    assert (await client.send_task("a", showing(Part.uri("https://x.test/dead.png")))).state == "failed"
    assert await client.ask("a", "And?", **session()) == "ok" and LINK in api.requests[-1]


@pytest.mark.parametrize("refused", ['"role": "tool"', "the end"])
async def test_a_refused_result_does_not_hide_its_call_from_the_model(client, serve, api, refused):
    api.result = "x" * 170 + " the end " + "x" * 300
    api.refuses = lambda text: refused in text and 400
    await serve(api.agent())
    assert (await client.send_task("a", "call 5", **session())).state == "failed" and len(api.ran) == 1
    assert await client.ask("a", "Hello.", **session()) == "ok"


@pytest.mark.parametrize("first_recovers", [True, False], ids=["recovered", "as release 0.1.0 left it"])
async def test_a_resume_takes_the_steps_that_were_taken(client, serve, until, monkeypatch, first_recovers):
    def reply(messages):
        if messages[-1].content == "two" and any(each.attachments for each in messages):
            raise ModelError("Gone.")
        return "ok"

    agent = Agent("a", llm=(llm := MockLLM(reply)))

    @agent.handler
    async def work(task, run):
        await run.infer(showing(Part.uri(LINK)))
        try:
            answer = await run.infer("two")
        except ModelError:
            answer = "failed"
        return answer + await run.ask("Done?")

    with monkeypatch.context() as patch:
        if not first_recovers:
            patch.setattr(asking.Asker, "_has_history", False)
        worker = await serve(agent, linger=0)
        task = await client.send_task("a", "go", **session())
        await until(lambda: not worker._running)
    llm.calls.clear()
    await client.reply(task.id, "!")
    assert (await client.wait(task.id, until_end=True)).result == ("ok!" if first_recovers else "failed!")
    assert not llm.calls


def listing() -> list[str]:
    return ["caf\udce9.txt", "\ud83d\ude00"]


@pytest.mark.parametrize("tool", [listing, lambda: listing()], ids=["annotated", "bare"])
async def test_a_lone_surrogate_in_a_result_costs_one_character(client, serve, tool):
    agent = Agent("a", llm=MockLLM([call("ls"), lambda messages: messages[-1].content]))
    agent.tool(tool, name="ls")
    await serve(agent)
    task = await client.send_task("a", "go")
    assert task.result.endswith('["caf\ufffd.txt","😀"]') and not await events(client, task.id, "action.failed")
