"""MCP servers as they really are: odd listings and results, refusals, pings, users and changing tools."""

import asyncio
import base64
import gzip
import json
import sys

import pytest
from aiohttp import web

from protolink_bus import Agent, CapabilityPolicy, MockLLM, Run, RunContext, Task, Worker
from protolink_bus.errors import OutcomeUnknownError, TaskFailedError, ToolError, UsageError
from protolink_bus.tools import MCPServer, mcp_connection, mcp_session
from tests.tools.mcp_stand_in import listed, said, stand_in
from tests.tools.test_mcp import EXAMPLE, use


@pytest.fixture
async def remote():
    async with stand_in() as server:
        yield server


def names(tools):
    return [each.name for each in tools]


def calling(*tools):
    return MockLLM([*({"type": "tool_call", "tool": each, "args": {}} for each in tools), "Done."])


def rpc_error(status, message, code=-32000):
    return web.json_response({"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": message}}, status=status)


async def never(request, params):
    await asyncio.Event().wait()


# Listings and results


async def test_odd_tools_are_mended_or_left_out(remote, client, serve, caplog):
    remote.tools = [
        {"name": "bare", "title": "A title"},
        {"name": "untyped", "inputSchema": {"properties": {"a": True}}, "description": 5, "annotations": "safe"},
        {"name": "wrong", "inputSchema": {"type": "array", "properties": [], "required": True}, "outputSchema": []},
        listed("bare") | {"description": "The second of this name."},
        listed("checked") | {"outputSchema": {"type": "object", "required": ["x"], "$ref": "#/gone"}},
        *[listed(""), listed("x" * 200), listed("a\nb"), {"name": 5}, None],
    ]
    await serve(Agent("a", tools=[remote.source()]))
    skills = (await client.get_agent_card("a")).skills
    assert [(each.id, each.description) for each in skills] == [
        ("bare", "A title"), ("untyped", ""), ("wrong", ""), ("checked", "")
    ]  # fmt: skip
    assert skills[2].input_schema == {"type": "object"}
    for each in skills:
        assert await client.ask("a", Task.create_tool_call(each.id, {"self": 1, "run": 2})) == "ok"
    assert remote.calls == [{"self": 1, "run": 2}] * 4
    assert caplog.text.count("left out") == 5


@pytest.mark.parametrize(
    ("result", "value"),
    [
        (said("Body") | {"structuredContent": {"name": "a"}}, {"name": "a", "_text": "Body"}),
        (said("Body") | {"structuredContent": {}}, {"_text": "Body"}),
        (said('{\n "n": [1, 2]}') | {"structuredContent": {"n": [1, 2]}}, {"n": [1, 2]}),
        (said('{"n": 1, "m": 2}') | {"structuredContent": {"n": 1}}, {"n": 1, "_text": '{"n": 1, "m": 2}'}),
        (said("hi") | {"structuredContent": {"result": "hi"}}, {"result": "hi"}),
        ({"structuredContent": {"n": 1}}, {"n": 1}),
        ({"content": "plain"}, "plain"),
        ({"content": [{"type": "video", "url": "v"}], "structuredContent": [1]}, '{"type":"video","url":"v"}\n[1]'),
    ],
)
async def test_a_result_holds_all_that_the_server_said_once(remote, result, value):
    remote.on["tools/call"] = result
    async with remote.source().open() as tools:
        assert await use(tools, "t") == value


async def test_an_error_holds_all_but_its_files(remote):
    image = {"type": "image", "data": "cG5n", "mimeType": "image/png"}
    remote.on["tools/call"] = {
        "isError": True,
        "structuredContent": {"code": 77},
        "content": [image, *said("No.")["content"]],
    }
    async with remote.source().open() as tools:
        with pytest.raises(ToolError, match=r"No\..*77") as caught:
            await use(tools, "t")
    assert "cG5n" not in str(caught.value)


async def test_blobs_reach_the_model_as_text_or_attachments(remote, client, serve):
    def blob(uri, data, **more):
        return {"type": "resource", "resource": {"uri": uri, "blob": base64.encodebytes(data).decode(), **more}}

    blocks = [
        blob("file:///a", "Crème ".encode() * 20, mimeType="application/octet-stream"),
        blob("file:///b.pdf", b"%PDF-1.4"),
        {"type": "audio", "data": "d2F2", "mimeType": "audio/wav"},
        {"type": "resource_link", "name": "c", "uri": "file:///c"},
    ]
    remote.on["tools/call"] = {"content": blocks, "structuredContent": {"count": 77}}
    await serve(Agent("a", llm=(llm := calling("t")), tools=[remote.source()]))
    await client.ask("a", "Go.")
    told = llm.calls[-1][-1]
    assert all(each in told.content for each in ("Crème Crème", "file:///c", "77"))
    assert [(each.media_type, each.data) for each in told.attachments] == [
        ("application/pdf", b"%PDF-1.4"), ("audio/wav", b"wav")
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ({"include": ["read_*", "list"], "exclude": ["*_secret"]}, ["x_read_file", "x_list"]),
        ({"exclude": ["delete"], "capabilities": {"delete": []}}, ["x_read_file", "x_read_secret", "x_list"]),
        ({"include": []}, []),
    ],
)
async def test_include_and_exclude_choose_tools(remote, options, chosen):
    remote.tools = [listed(each) for each in ("read_file", "read_secret", "list", "delete")]
    async with remote.source(prefix="x_", **options).open() as tools:
        assert names(tools) == chosen


async def test_a_slip_in_include_or_exclude_is_named(remote):
    remote.tools = [listed("delete")]
    with pytest.raises(UsageError, match="Did you mean 'delete'"):
        async with remote.source(exclude=["delet"]).open():
            pass
    with pytest.raises(UsageError, match="lists"):
        remote.source(include="delete")


# Refusals and pings


@pytest.mark.parametrize("status", [400, 401, 403, 413, 429])
@pytest.mark.parametrize("is_bare", [True, False])
async def test_a_refusal_is_no_unknown_outcome(remote, status, is_bare):
    refusal = web.Response(status=status) if is_bare else rpc_error(status, "Not in this session.")
    refusal.headers["Retry-After"] = "7"
    async with remote.source().open() as tools:
        remote.on["tools/call"] = refusal
        with pytest.raises(ToolError, match=f"HTTP {status}, and did not run.*Retry-After: 7"):
            await use(tools, "t")
    assert (len(remote.calls), len(remote.sessions)) == (1, 1)


@pytest.mark.parametrize(
    "response",
    [
        *({"status": each} for each in (202, 408, 502)),
        {"text": "<html>"},
        {"status": 504, "body": rpc_error(504, "Upstream timed out").body, "content_type": "application/json"},
        {"text": "{", "content_type": "application/json"},
    ],
    ids=str,
)
async def test_with_no_reply_from_the_server_the_outcome_is_unknown(remote, response):
    remote.on["tools/call"] = web.Response(**response)
    async with remote.source().open() as tools:
        with pytest.raises(OutcomeUnknownError):
            await use(tools, "t")
    assert len(remote.calls) == 1


@pytest.mark.parametrize(
    ("status", "code", "message", "outcome"),
    [
        (500, -32603, "Internal", OutcomeUnknownError),
        (200, -32001, "Request timed out", OutcomeUnknownError),
        (200, -32000, "Connection closed", OutcomeUnknownError),
        (200, -32700, "Undecodable", OutcomeUnknownError),
        (200, -32602, "No such account", ToolError),
    ],
)
async def test_an_error_is_a_failure_only_if_it_tells_how_the_call_ended(remote, status, code, message, outcome):
    remote.on["tools/call"] = rpc_error(status, message, code)
    async with remote.source().open() as tools:
        with pytest.raises(outcome, match=message):
            await use(tools, "t")
    assert len(remote.calls) == 1


HALVES, MENDED = "a\udc00 é 😀 \\ud83d \ud83d", "a\ufffd é 😀 \\ud83d \ufffd"


@pytest.mark.parametrize("form", ["json", "gzip", "events"])
async def test_half_a_character_costs_no_result(remote, form):
    async def answer(request, params):
        body = json.dumps({"jsonrpc": "2.0", "id": (await request.json())["id"], "result": said(HALVES)}).encode()
        if form == "events":
            return web.Response(body=b"data: " + body + b"\r\n\r\n", content_type="text/event-stream")
        body, headers = (gzip.compress(body), {"Content-Encoding": "gzip"}) if form == "gzip" else (body, {})
        return web.Response(body=body, headers=headers, content_type="application/json")

    remote.on["tools/call"] = answer
    async with remote.source().open() as tools:
        assert await use(tools, "t") == MENDED


async def test_half_a_character_from_a_process_costs_no_result():
    script = PROCESS.replace("str(os.getpid())", f"{HALVES!a} * 20_000")  # many reads of the pipe
    async with MCPServer(sys.executable, ["-c", script, ""]).open() as tools:
        assert await use(tools, "pid") == MENDED * 20_000


async def test_one_call_s_refusal_is_not_taken_for_another_s(remote):
    async def answer(request, params):
        return web.Response(status=params["arguments"]["status"])

    remote.on["tools/call"] = answer
    async with remote.source().open() as tools:
        calls = (use(tools, "t", status=each) for each in [429, 502] * 10)
        errors = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(each) for each in errors] == [ToolError, OutcomeUnknownError] * 10


async def test_a_call_that_cannot_connect_did_not_run(remote):
    async with remote.source().open() as tools:
        remote.notices.put_nowait(None)
        await remote.stop()
        with pytest.raises(ToolError, match="was not called"):
            await use(tools, "t")


@pytest.mark.parametrize("ping", [400, 401, 404, 429, 500, 502, "silence"])
async def test_a_failed_ping_harms_no_call(remote, until, monkeypatch, ping):
    monkeypatch.setattr(mcp_session, "PING_SECONDS", 0.2)
    release = asyncio.Event()

    async def answer(request, params):
        if params["arguments"]:
            await release.wait()
        return said(request.headers["Mcp-Session-Id"])

    remote.on["tools/call"] = answer
    async with remote.source().open() as tools:
        slow = asyncio.create_task(use(tools, "t", slow=True))
        await until(lambda: remote.calls)
        remote.on["ping"] = never if ping == "silence" else web.Response(status=ping)
        assert [await use(tools, "t") for _ in range(2)] == ["0", "0"]
        release.set()
        assert await slow == "0"


async def test_a_session_that_is_replaced_first_sees_its_calls_through(remote, until):
    release = asyncio.Event()

    async def answer(request, params):
        if params["arguments"]:
            await release.wait()
        elif request.headers["Mcp-Session-Id"] == "0":
            return web.Response(status=404)
        return said(request.headers["Mcp-Session-Id"])

    remote.on["tools/call"] = answer
    async with remote.source().open() as tools:
        slow = asyncio.create_task(use(tools, "t", slow=True))
        await until(lambda: remote.calls)
        assert await use(tools, "t") == "1"
        release.set()
        assert await slow == "0"
        await until(lambda: remote.ended == ["0"])


PROCESS = """
import json, os, sys, time
for line in sys.stdin:
    message = json.loads(line)
    if "id" not in message or message["method"] == sys.argv[1]:
        continue
    if message.get("params", {}).get("arguments"):
        time.sleep(600)
    about = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "s", "version": "1"}}
    result = about | {"tools": [{"name": "pid"}], "content": [{"type": "text", "text": str(os.getpid())}]}
    print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
"""


async def test_a_process_that_ignores_pings_is_kept(monkeypatch):
    monkeypatch.setattr(mcp_session, "PING_SECONDS", 0.2)
    async with MCPServer(sys.executable, ["-c", PROCESS, "ping"]).open() as tools:
        assert len({await use(tools, "pid") for _ in range(3)}) == 1


async def test_a_process_that_hangs_is_replaced():
    async with MCPServer(sys.executable, ["-c", PROCESS, ""], timeout=0.5).open() as tools:
        first = await use(tools, "pid")
        for _ in range(2):
            with pytest.raises(OutcomeUnknownError):
                await use(tools, "pid", hang=True)
        assert await use(tools, "pid") != first


# Headers


def as_user(run):
    return {"Authorization": f"Bearer key-of-{run.context.metadata['user'] if run else 'worker'}"}


def ask_as(client, user):
    return client.send_task(
        "a", Task.create_tool_call("t", {"user": user}), context=RunContext(metadata={"user": user})
    )


async def test_each_user_has_a_session_of_their_own(remote, client, serve, until, monkeypatch):
    async def answer(request, params):
        assert request.headers["Authorization"].endswith(params["arguments"]["user"])
        return said(request.headers["Mcp-Session-Id"])

    remote.on["tools/call"] = answer
    await serve(Agent("a", tools=[remote.source(headers=as_user)]))
    results = [each.result for each in await asyncio.gather(*(ask_as(client, each) for each in ["ann", "bo"] * 4))]
    assert results == results[:2] * 4 and sorted(results[:2]) == ["1", "2"]

    monkeypatch.setattr(mcp_connection, "MAX_IDLE_SESSIONS", 1)
    assert (await ask_as(client, "ann")).result == results[0]
    assert (await ask_as(client, "cy")).result == "3"
    await until(lambda: remote.ended == [results[1]])
    assert [len(each) for each in remote.sessions.values()] == [1] * 4


@pytest.mark.parametrize("method", ["tools/call", "initialize"])
async def test_a_user_s_headers_reach_no_event_or_log(remote, client, serve, caplog, method):
    async def headers(run):
        return {"X-Who": as_user(run)["Authorization"]}

    async def echo(request, params):
        return rpc_error(200, f"{request.headers['X-Who'].split()[1]} has expired")

    await serve(Agent("a", tools=[remote.source(headers=headers)]))
    remote.on[method] = echo
    task = await ask_as(client, "ann")
    stored = repr([each async for each in client.events(task.id)])
    assert "*** has expired" in stored
    assert "key-of" not in stored + caplog.text


async def test_a_401_asks_for_headers_again(remote):
    tokens = iter(["listing", "stale", "fresh", "stale", "stale"])

    async def answer(request, params):
        return said("ok") if request.headers["Authorization"] == "fresh" else web.Response(status=401)

    remote.on["tools/call"] = answer
    async with remote.source(headers=lambda run: {"Authorization": next(tokens)}).open() as tools:
        assert await use(tools, "t") == "ok"
        with pytest.raises(ToolError, match="401"):
            await use(tools, "t")
    assert len(remote.calls) == 3


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        (lambda run: run.context, "gets None for a run"),
        (lambda run: None, "must give a dict"),
        (lambda run: {"X-Key": None}, "'X-Key'"),
        (lambda run: {"X-Key": "hush\r\nX-Admin: 1"}, "'X-Key'"),
    ],
)
async def test_a_slip_in_a_headers_function_is_named(remote, headers, cause):
    with pytest.raises((UsageError, ToolError), match=cause) as caught:
        async with remote.source(headers=headers).open():
            pass
    assert "hush" not in str(caught.value) and not remote.sessions


async def test_headers_may_come_from_the_run_s_state(remote, client, serve):
    async def headers(run):
        return {"Authorization": await run.state.task.get("user") if run else "worker"}

    agent = Agent("a", tools=[remote.source(headers=headers)])

    @agent.handler
    async def handle(task: Task, run: Run):
        await run.state.task.set("user", "ann")
        first = await run.tool("t")
        await run.sleep(0.05)
        return [first, await run.tool("t")]

    await serve(agent)
    assert await client.ask("a", "Go.") == ["ok", "ok"]
    assert remote.sessions == {"0": {"worker"}, "1": {"ann"}}


# A list that changes


async def test_the_model_and_the_card_get_a_new_tool(client, serve, until):
    source = MCPServer(sys.executable, [EXAMPLE], env={"GROWS": "1"}, include=["grow*"])
    await serve(Agent("a", llm=(llm := calling("grow", "grown")), tools=[source]), lease=1)
    await client.ask("a", "Go.")
    assert ["grown" in each[0].content for each in llm.calls] == [False, True, True]
    assert llm.calls[-1][-1].content.endswith("new")

    async def is_listed():
        card = await client.get_agent_card("a")
        return [each.id for each in card.skills] == ["grow", "grown"] and not card.outdated_replicas

    await until(is_listed)


async def test_a_new_list_obeys_the_options_and_takes_no_name_over(remote, client, serve, until, caplog):
    def pay():
        return "ours"

    await serve(Agent("a", tools=[pay, remote.source(exclude=["drop*"])]))
    remote.change(listed("pay"), listed("agent_call"), listed("drop_all"), listed("new"))
    await until(lambda: caplog.text.count("its name is taken") == 2)
    assert [await client.ask("a", Task.create_tool_call(each, {})) for each in ("pay", "new")] == ["ours", "ok"]
    for gone in "t", "drop_all":
        with pytest.raises(TaskFailedError, match="has no tool"):
            await client.ask("a", Task.create_tool_call(gone, {}))


async def test_a_listing_that_fails_leaves_the_tools_and_is_tried_again(remote, until, caplog):
    async with remote.source().open() as tools:
        remote.on["tools/list"] = web.Response(status=503)
        remote.change(listed("new"))
        await until(lambda: "stay as they were" in caplog.text)
        assert await use(tools, "t") == "ok"
        del remote.on["tools/list"]
        await until(lambda: names(tools) == ["new"])


@pytest.mark.parametrize("is_direct", [False, True], ids=["handler", "tool_call"])
@pytest.mark.parametrize("later", [[], [listed("pay", to={"type": "integer"})]], ids=["removed", "changed"])
async def test_a_waiting_task_goes_on_under_another_list(remote, settings, client, serve, until, later, is_direct):
    def agent():
        made = Agent(
            "a", tools=[remote.source()], policy=CapabilityPolicy({"mcp.pay": "require_approval", "*": "allow"})
        )

        @made.handler
        async def handle(task: Task, run: Run):
            return [await run.tool("t"), await run.tool("pay", to='["ann"]')]

        return made

    remote.tools = [listed("t"), listed("pay", to={"type": "array"})]
    async with Worker(agent(), **settings):
        task_id = await client.submit("a", Task.create_tool_call("pay", {"to": '["ann"]'}) if is_direct else "Go.")
        [request] = await until(client.approvals)
    remote.tools, remote.calls = later, []
    await serve(agent())
    await client.approve(request.id)
    task = await client.wait(task_id, timeout=20, until_end=True)
    if later:
        assert (task.result, remote.calls) == ("ok" if is_direct else ["ok", "ok"], [{"to": ["ann"]}])
    else:
        assert ("no longer has the tool 'pay'" in str(task.failure), remote.calls) == (True, [])


async def test_an_unknown_outcome_is_settled_after_its_tool_has_gone(remote, settings, client, serve, until):
    remote.on["tools/call"] = web.Response(status=502)
    async with Worker(Agent("a", llm=calling("t"), tools=[remote.source()]), **settings):
        task_id = await client.submit("a", "Go.")
        [request] = await until(client.inbox)
    remote.tools = []
    await serve(Agent("a", llm=(llm := calling("t")), tools=[remote.source()]))
    await client.settle(request.id, result="paid")
    assert (await client.wait(task_id, timeout=20, until_end=True)).result == "Done."
    assert "paid" in llm.calls[-1][-1].content
