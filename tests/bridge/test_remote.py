"""Remote agents in the mesh."""

import asyncio
import json
import time

import pytest
from aiohttp import web

from protolink_bridges import RemoteAgent, RemoteError
from protolink_bus import Agent, AgentClient, MockLLM, RunContext, Task, Worker
from protolink_bus.errors import UsageError
from protolink_bus.flows import Pipeline
from tests.bridge import crew, sdk_agent
from tests.bridge.calling import Caller, Refused
from tests.proxy import proxy_to

KEY = "a-key-that-must-not-leak"


@pytest.fixture(params=["JSONRPC 1.0", "HTTP+JSON 1.0", "JSONRPC 0.3", "JSONRPC 1.0 polled"])
async def any_oracle(request):
    binding, version, *polled = request.param.split()
    async with sdk_agent.served(binding, version, streaming=not polled) as oracle:
        yield oracle


@pytest.fixture
async def oracle():
    async with sdk_agent.served() as oracle:
        yield oracle


@pytest.fixture
def stranger(site):
    """`await stranger(handler)` serves a card of 0.3, and gives every other request to `handler`."""

    async def stranger(handler, endpoint="/"):
        async def answer(request):
            return web.json_response({"url": endpoint}) if request.method == "GET" else await handler(request)

        return await site(answer)

    return stranger


async def first_token(events):
    async for event in events:
        if event.type == "llm.stream":
            return event.payload["text"]
    return None


async def test_answers_questions_tokens_and_cancels_pass_through(any_oracle, serve, client, until):
    await serve(RemoteAgent("weather", any_oracle.url), linger=0)
    (card,) = await client.discover()
    assert (card.description, card.skills[0].id) == ("Tells the weather.", "forecast")
    assert await client.ask("weather", "Oslo") == "Sunny in Oslo."
    assert await client.ask("weather", "quick") == "Done."
    assert "No forecast." in (await client.send_task("weather", "fail")).error

    task = await client.send_task("weather", "ask")
    for question, answer in ("Which city? (ask)", "again"), ("Which city? (again)", "Rome"):
        assert task.requests[0].prompt == question
        await client.reply(task.id, answer)
        task = await client.wait(task.id)
    assert task.result == "Sunny in Rome."

    slow = Task.create("slow")
    async with client.watch(slow.id) as events:
        await client.submit("weather", slow)
        assert await first_token(events) == "Sunny "
    await client.cancel_task(slow.id)
    await client.cancel_task((await client.send_task("weather", "ask")).id)
    await until(lambda: len(set(any_oracle.canceled)) == 2)
    assert any_oracle.heard == ["Oslo", "quick", "fail", "ask", "again", "Rome", "slow", "ask"]


async def test_models_and_flows_call_it_and_a_session_keeps_its_context(oracle, serve, client):
    call = {"type": "agent_call", "agent": "weather", "action": "infer", "prompt": "Oslo"}
    planner = Agent("planner", llm=MockLLM([call, lambda messages: "Oslo" if "Sunny" in messages[-1].content else ""]))
    await serve(RemoteAgent("weather", oracle.url), Pipeline([planner, "weather"], name="trip"))
    assert await client.ask("trip", "Plan.") == "Sunny in Oslo."
    for session in "a", "a", "b":
        await client.ask("weather", "Rome", context=RunContext(session_id=session))
    assert oracle.contexts[-3] == oracle.contexts[-2] != oracle.contexts[-1]


async def test_a_remote_context_is_shared_only_by_calls_that_remember(oracle, serve, client):
    planner = Agent("planner")

    @planner.handler
    async def plan(task, run):
        await run.call("weather", "Rome", remember=task.prompt == "remember")

    await serve(RemoteAgent("weather", oracle.url), planner)
    context = RunContext(session_id="a")
    for prompt in "remember", "remember", "forget", "forget":
        await client.ask("planner", prompt, context=context)
    await client.ask("weather", "Rome", context=context)
    await client.delete_conversation("planner", "a")
    await client.ask("planner", "remember", context=context)
    assert oracle.contexts[0] == oracle.contexts[1] and len(set(oracle.contexts)) == 5


async def test_after_a_kill_we_attach_again_and_send_nothing_twice(oracle, bridge_process, serve, client, http):
    doomed = await asyncio.to_thread(bridge_process, "--remote", f"weather={oracle.url}", "--lease", "1")
    with pytest.raises(Refused, match="AGENT_NOT_FOUND"):  # its credentials are not for outside callers
        await Caller(http, f"{doomed.url}/agents/weather").send("Oslo")
    task = Task.create("slow")
    async with client.watch(task.id) as events:
        await client.submit("weather", task)
        await first_token(events)
        doomed.kill()
        await serve(RemoteAgent("weather", oracle.url), lease=1)
        assert await first_token(events) == "Sunny "
    oracle.gate.set()
    assert ((await client.wait(task.id)).result, oracle.heard) == ("Sunny in slow.", ["slow"])


@pytest.mark.parametrize("cut_by", ["a kill", "the network"])
async def test_a_send_without_an_answer_is_an_unknown_outcome(cut_by, stranger, bridge_process, serve, client, until):
    sends = []

    async def answer(request):
        if (body := await request.json())["method"] == "tasks/get":
            made = [{"artifactId": "a", "parts": [{"kind": "text", "text": f"Found {body['params']['id']}."}]}]
            return web.json_response(
                {"result": {"kind": "task", "id": "t", "status": {"state": "completed"}, "artifacts": made}}
            )
        sends.append(body)
        if cut_by == "the network":
            request.transport.abort()
        return await asyncio.Future()

    url = await stranger(answer)
    if cut_by == "a kill":
        doomed = await asyncio.to_thread(bridge_process, "--remote", f"shop={url}", "--lease", "1")
        id = await client.submit("shop", "Buy.")
        await until(lambda: sends)
        doomed.kill()
        await serve(RemoteAgent("shop", url), lease=1)
    else:
        await serve(RemoteAgent("shop", url))
        id = await client.submit("shop", "Buy.")
    assert [each.kind for each in (await client.wait(id)).requests] == ["outcome"]
    await client.settle(id, result="order-7")
    assert ((await client.wait(id)).result, len(sends)) == ("Found order-7.", 1)


async def test_a_cancel_that_comes_before_the_remote_id_is_passed_on(stranger, serve, client, until):
    methods, gate = [], asyncio.Event()

    async def answer(request):
        methods.append((await request.json())["method"])
        await gate.wait()
        return web.json_response({"result": {"kind": "task", "id": "t", "status": {"state": "working"}}})

    await serve(RemoteAgent("shop", await stranger(answer)))
    id = await client.submit("shop", "Buy.")
    await until(lambda: methods)
    canceling = asyncio.create_task(client.cancel_task(id))
    async for event in client.events(id):
        if event.type == "action.canceled":
            gate.set()
    assert ((await canceling).state, methods) == ("canceled", ["message/send", "tasks/cancel"])


async def test_one_mesh_calls_another_with_a_key_and_a_refused_answer_is_asked_again(expose, settings, monkeypatch):
    manager, clerk, paid = crew.office()
    url = (await expose(manager, clerk, api_keys={"partner": KEY}, approvers=["key:partner"])).url
    monkeypatch.setenv("OFFICE_KEY", KEY)
    here = settings | {"namespace": f"{settings['namespace']}-2"}
    async with Worker(RemoteAgent("office", url, api_key_env="OFFICE_KEY"), **here), AgentClient(**here) as client:
        task = await client.send_task("office", "70")
        await client.reply(task.id, "yes")
        refusal, *_, data = (await client.wait(task.id)).requests[0].prompt.splitlines()
        assert "Free text cannot" in refusal and paid == []
        await client.reply(task.id, {"request": json.loads(data)["requests"][0]["id"], "decision": "approve"})
        assert ((await client.wait(task.id)).result, paid) == ("paid", [70])
        assert KEY not in str([each async for each in client.stored_events(follow=False)])


async def test_a_credential_is_neither_recorded_nor_sent_elsewhere(stranger, serve, client, monkeypatch):
    heard = []

    async def refuse(request):
        heard.append(request.headers["Authorization"])
        return web.json_response({"error": {"message": f"Bad {heard[-1]}"}}, status=401)

    url = await stranger(refuse)
    with pytest.raises(UsageError, match=r"\$SHOP_TOKEN"):
        await serve(RemoteAgent("shop", url, token_env="SHOP_TOKEN"))
    monkeypatch.setenv("SHOP_TOKEN", KEY)
    with pytest.raises(RemoteError, match="credentials go only to the URL given"):
        await serve(RemoteAgent("shop", await stranger(refuse, endpoint=url), token_env="SHOP_TOKEN"))
    await serve(RemoteAgent("shop", url, token_env="SHOP_TOKEN"))
    assert "HTTP 401" in (await client.send_task("shop", "Buy.")).error
    assert heard == [f"Bearer {KEY}"]
    assert KEY not in str([each async for each in client.stored_events(follow=False)])


def old_task(state, **fields):
    return {"kind": "task", "id": "t", "status": {"state": state}, **fields}


def old_message(role, text):
    return {"kind": "message", "messageId": text, "role": role, "parts": [{"kind": "text", "text": text}]}


def old_status(state, **fields):
    return {"kind": "status-update", "taskId": "t", "contextId": "c", "status": {"state": state, **fields}}


@pytest.fixture
def scripted(site, serve):
    """Serves `shop`, which answers with each of `script` in turn: a result, a stream's list, or an HTTP status.

    A pair is a status and its Retry-After. What it gives grows by the method and the time of each request.

    In a stream, a number is a silence of that many seconds and a cut, and bytes go as they are.
    """

    async def scripted(*script, streaming=False, **settings):
        rest, heard = list(script), []

        async def answer(request):
            if request.method == "GET":
                return web.json_response({"url": "/", "capabilities": {"streaming": streaming}})
            heard.append(((await request.json())["method"], time.monotonic()))
            if isinstance(turn := rest.pop(0) if rest else 404, int):
                return web.Response(status=turn)
            if isinstance(turn, tuple):
                return web.Response(status=turn[0], headers={"Retry-After": turn[1]})
            if isinstance(turn, dict):
                return web.json_response({"result": turn})
            await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
            for each in turn:
                if isinstance(each, float):
                    await asyncio.sleep(each)
                    request.transport.abort()
                else:
                    data = json.dumps({"result": each}).encode() if isinstance(each, dict) else each
                    await response.write(b"data: " + data + b"\n\n")
            return response

        await serve(RemoteAgent("shop", await site(answer)), **settings)
        return heard

    return scripted


BOUGHT = old_task("completed", artifacts=[{"artifactId": "a", "parts": [{"kind": "text", "text": "Bought."}]}])


async def test_an_agent_that_answers_at_once_need_not_keep_its_tasks(scripted, client):
    await scripted(BOUGHT)
    assert await client.ask("shop", "Buy.") == "Bought."


async def test_an_empty_event_in_a_stream_is_passed_over(scripted, client):
    await scripted([b"", BOUGHT], streaming=True)
    assert await client.ask("shop", "Buy.") == "Bought."


async def test_patience_counts_from_the_cut_however_long_the_task_was_quiet(scripted, client, monkeypatch):
    monkeypatch.setattr("protolink_bridges.outbound.relay.PATIENCE", 0.3)
    await scripted([old_task("working"), 0.5], BOUGHT, streaming=True)
    assert await client.ask("shop", "Buy.") == "Bought."


async def test_patience_ends(scripted, client, monkeypatch):
    monkeypatch.setattr("protolink_bridges.outbound.relay.PATIENCE", 0.1)
    monkeypatch.setattr("protolink_bridges.outbound.agent._CANCEL_WITHIN", 0.1)
    await scripted(old_task("working"), *[503] * 20)
    assert "HTTP 503" in (await client.send_task("shop", "Buy.")).error


async def test_an_answered_question_is_not_the_result(scripted, client):
    history = [old_message("user", "Buy."), old_message("agent", "Which?"), old_message("user", "Red.")]
    asks, done = old_task("input-required"), old_task("completed", history=history)
    await scripted([asks], [done], streaming=True)
    task = await client.send_task("shop", "Buy.")
    await client.reply(task.id, "Red.")
    task = await client.wait(task.id)
    assert (task.state, task.result) == ("completed", None)


async def test_without_artifacts_the_last_thing_streamed_is_the_result(scripted, client):
    said = old_status("working", message=old_message("agent", "Bought."))
    await scripted([old_task("submitted"), said, old_status("completed")], streaming=True)
    assert await client.ask("shop", "Buy.") == "Bought."


async def test_the_same_question_may_come_again(scripted, client):
    asks, works = old_task("input-required"), old_task("working")
    await scripted(asks, works, asks)
    task = await client.send_task("shop", "Buy.")
    await client.reply(task.id, "Red.")
    (again,) = (await client.wait(task.id)).requests
    assert again.id != task.requests[0].id


async def test_a_card_with_a_broken_endpoint_is_a_clear_error(stranger, serve):
    with pytest.raises(RemoteError, match="no URL"):
        await serve(RemoteAgent("shop", await stranger(None, endpoint="http://127.0.0.1:PORT/")))


def made(id, *parts, **fields):
    parts = [
        {"kind": "text", "text": each} if isinstance(each, str) else {"kind": "data", "data": each} for each in parts
    ]
    return {"artifactId": id, "parts": parts, **fields}


def says(*texts):
    return [old_status("working", message=old_message("agent", each)) for each in texts]


def done(closing=None, **fields):
    status = {"state": "completed", **({"message": old_message("agent", closing)} if closing else {})}
    return old_task("completed", **fields) | {"status": status}


def chunk(artifact, append=False):
    return {"kind": "artifact-update", "taskId": "t", "contextId": "c", "artifact": artifact, "append": append}


WORKING = old_task("working")
ASKED, ONE, TWO = old_message("user", "Buy."), old_message("agent", "One."), old_message("agent", "Two.")
ANSWERS = {
    "two artifacts": ([[done(artifacts=[made("a", "One."), made("b", {"n": 2})])]], ["One.", {"n": 2}]),
    "named artifacts": (
        [[done(artifacts=[made("a", {"n": 1}, name="in"), made("b", {"n": 2}, name="out")])]],
        ["[in]", {"n": 1}, "[out]", {"n": 2}],
    ),
    "a closing message": ([[done("Mind the fee.", artifacts=[made("a", {"n": 1})])]], ["Mind the fee.", {"n": 1}]),
    "a closing repeat": ([[done("One.\n", artifacts=[made("a", "One.")])]], ["One."]),
    "an empty artifact": ([[done("One.", artifacts=[made("a")])]], ["One."]),
    "progress": ([[WORKING, *says("Looking."), done(artifacts=[made("a", "One.")])]], ["One."]),
    "words and data": ([[WORKING, *says("One."), done(artifacts=[made("a", {"n": 1})])]], ["One.", {"n": 1}]),
    "sentences": ([[WORKING, *says("One.", "Two."), done("Three.")]], ["One.", "Two.", "Three."]),
    "the last one again": ([[WORKING, *says("One.", "Two."), done("Two.")]], ["One.", "Two."]),
    "tokens": ([[WORKING, *says("It", " is", " 1", "0", "0", "."), old_status("completed")]], ["It is 100."]),
    "tokens with no spaces": ([[WORKING, *says("合计", "是", "1", "00", "元"), done()]], ["合计是100元"]),
    "sentences with no spaces": ([[WORKING, *says("合计100。", "5件"), done()]], ["合计100。", "5件"]),
    "chunks with no spaces": (
        [[WORKING, chunk(made("a", "是1")), chunk(made("a", "00"), True), chunk(made("a", "元"), True), done()]],
        ["是100元"],
    ),
    "tokens and their sum": ([[WORKING, *says("晴", "れ"), done("晴れ")]], ["晴れ"]),
    "a growing text": ([[WORKING, *says("It", "It is", "It is so."), done()]], ["It is so."]),
    "bare messages": ([[WORKING, ONE, TWO, done()]], ["One.", "Two."]),
    "a bare last snapshot": ([[WORKING, chunk(made("a", "On")), chunk(made("a", "e."), True), done()]], ["One."]),
    "no first snapshot": ([[*says("One.", "Two."), old_status("completed")], done()], ["One.", "Two."]),
    "a cut, and history": ([[WORKING, *says("Two."), 0.0], done(history=[ASKED, ONE, TWO])], ["One.", "Two."]),
    "a cut, and no history": ([[WORKING, *says("One."), 0.05], done("Two.")], ["One.", "Two."]),
    "earlier turns": (
        [[done("Two.", history=[ASKED, old_message("agent", "Old."), ASKED, ONE, TWO])]],
        ["One.", "Two."],
    ),
}


@pytest.mark.parametrize(("script", "whole"), ANSWERS.values(), ids=ANSWERS)
async def test_a_model_gets_the_whole_answer_once(scripted, serve, client, script, whole):
    await scripted(*script, streaming=True)
    call = {"type": "agent_call", "agent": "shop", "action": "infer", "prompt": "Buy."}
    seen = []
    await serve(Agent("buyer", llm=MockLLM([call, lambda messages: seen.append(messages[-1].content) or "Done."])))
    await client.ask("buyer", "Go.")
    shown = seen[0].removeprefix("Result of agent_call:\n")
    assert (json.loads(shown) if len(whole) > 1 else [shown]) == whole
    (child,) = await client.list_tasks(agent="shop", children=True)
    assert (await client.get_task(child.id)).result == whole[-1]


async def test_a_flows_next_step_gets_the_whole_answer_and_the_artifacts_stay(scripted, serve, client):
    await scripted(*[done("Mind the fee.", artifacts=[made("a", "One.", name="a"), made("b", "Two.", name="b")])] * 2)
    reader = Agent("reader", llm=MockLLM(lambda messages: {"type": "final", "content": messages[-1].content}))
    await serve(Pipeline(["shop", reader], name="flow"))
    assert "Mind the fee.\n\n[a]\n\nOne.\n\n[b]\n\nTwo." in await client.ask("flow", "Buy.")
    assert [each.name for each in (await client.send_task("shop", "Buy.")).artifacts] == ["a", "b", "answer"]


async def test_what_was_said_before_a_question_is_no_part_of_the_answer(scripted, client):
    asks = old_task("input-required", history=[ASKED, ONE])
    await scripted([WORKING, *says("One."), asks], [asks, *says("Two."), done()], streaming=True)
    task = await client.send_task("shop", "Buy.")
    await client.reply(task.id, "Red.")
    assert [part.content for part in (await client.wait(task.id)).artifacts[-1].parts] == ["Two."]


@pytest.mark.parametrize(
    ("before", "status", "method"),
    [([], 429, "message/stream"), ([[WORKING]], 503, "tasks/get"), ([[WORKING], WORKING], 429, "tasks/resubscribe")],
)
async def test_retry_after_is_obeyed(scripted, client, before, status, method):
    heard = await scripted(*before, (status, "1"), BOUGHT, streaming=True, linger=0)
    assert await client.ask("shop", "Buy.") == "Bought."
    (refused, at), (_, again) = heard[-2:]
    assert (refused, len(heard)) == (method, len(before) + 2)
    assert again - at >= 0.99


async def test_a_send_that_was_turned_away_is_in_no_doubt_after_a_kill(site, bridge_process, serve, client):
    sends = []

    async def answer(request):
        if request.method == "GET":
            return web.json_response({"url": "/"})
        sends.append((await request.json())["params"])
        return web.json_response({"result": BOUGHT}, status=200 if sends[1:] else 429, headers={"Retry-After": "2"})

    doomed = await asyncio.to_thread(bridge_process, "--remote", f"shop={(url := await site(answer))}", "--lease", "1")
    async for event in client.events(id := await client.submit("shop", "Buy.")):
        if event.type == "timer.started":
            break
    doomed.kill()
    await serve(RemoteAgent("shop", url), lease=1)
    assert (await client.wait(id)).result == "Bought."
    assert sends == [sends[0]] * 2


async def test_a_wait_of_days_fails_the_task_and_a_503_sends_nothing_twice(scripted, client):
    heard = await scripted((429, "200000"), (503, "0"), BOUGHT)
    assert "HTTP 429" in (await client.send_task("shop", "Buy.")).error
    assert [each.kind for each in (await client.send_task("shop", "Buy.")).requests] == ["outcome"]
    assert len(heard) == 2


async def test_a_card_is_waited_for_as_long_as_is_reasonable(site, serve, client):
    waits = ["0", None, "600"]

    async def answer(request):
        if wait := waits.pop(0):
            return web.Response(status=503, headers={"Retry-After": wait})
        return web.json_response({"url": "/", "description": "Sells."})

    await serve(RemoteAgent("shop", url := await site(answer)))
    assert (await client.discover())[0].description == "Sells."
    with pytest.raises(RemoteError, match=r"busy .* 600 s"):
        await serve(RemoteAgent("other", url))


@pytest.mark.usefixtures("no_proxy_variables")
async def test_the_proxy_variables_are_obeyed(stranger, serve, client, monkeypatch):
    async def answer(request):
        return web.json_response({"result": BOUGHT})

    async with proxy_to(url := await stranger(answer)) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        await serve(RemoteAgent("far", url))
        assert await client.ask("far", "Buy.") == "Bought."
        assert proxy.requests[0] == f"GET {url}/.well-known/agent-card.json"
        proxy.requests.clear()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        await serve(RemoteAgent("near", url))
        assert (await client.ask("near", "Buy."), proxy.requests) == ("Bought.", [])


@pytest.mark.usefixtures("no_proxy_variables")
async def test_a_proxy_that_refuses_the_tunnel_leaves_no_doubt(stranger, serve, client, monkeypatch):
    secure = (await stranger(None)).replace("http:", "https:")
    async with proxy_to(secure) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        await serve(RemoteAgent("shop", await stranger(None, endpoint=secure)))
        assert "ClientHttpProxyError" in (await client.send_task("shop", "Buy.")).error
    assert proxy.requests == [f"CONNECT {secure.removeprefix('https://')}"]
    assert "s3cret" not in str([each async for each in client.stored_events(follow=False)])
