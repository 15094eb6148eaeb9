"""The MCP door, through the official client."""

import asyncio
import json

import pytest
from mcp import MCPError
from mcp.client import session
from mcp.types import ElicitResult
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, KNOWN_PROTOCOL_VERSIONS

from protolink_bridges import Bridge
from protolink_bus import Agent, MockLLM, Part
from tests.bridge import crew
from tests.bridge.doors import KEYS, SIGN_IN, filling, mcp_client

both_eras = pytest.mark.parametrize("mode", ["legacy", "auto"])
HEADERS = {"Accept": "application/json, text/event-stream", "X-API-Key": KEYS["ann"]}
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


@pytest.fixture
def door(serve, bridge):
    async def door(*agents, **options):
        if agents:
            await serve(*agents, linger=0)
        return (await bridge(mcp=True, **SIGN_IN | options)).address

    return door


def text(result):
    return "".join(each.text for each in result.content)


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


@pytest.mark.parametrize("version", KNOWN_PROTOCOL_VERSIONS)
async def test_each_version_calls_an_agent_through_an_approval(door, client, monkeypatch, version):
    manager, clerk, paid = crew.office()
    mode, fill = version, filling(decision="approve")
    if version in HANDSHAKE_PROTOCOL_VERSIONS:
        mode = "legacy"
        monkeypatch.setattr(session, "LATEST_HANDSHAKE_VERSION", version)
    async with mcp_client(await door(manager, clerk), mode=mode, elicitation_callback=fill) as ann:
        assert ann.protocol_version == version
        assert [(each.name, each.description) for each in (await ann.list_tools()).tools] == [
            ("manager", "Has bills paid.")
        ]
        result = await ann.call_tool("manager", {"prompt": "70"})
        if version < "2025-06-18":  # which has no elicitation
            assert result.is_error and not fill.forms
            await client.approve((await client.approvals())[0].id)
            assert text(await ann.call_tool("manager", {"task_id": result.meta["protolink/task_id"]})) == "paid"
            return
    assert (text(result), result.is_error, paid) == ("paid", False, [70])
    assert [each.message for each in fill.forms] == ['clerk needs approval for: pay {"amount":70}\n\nPay 70 euros']
    events = client.events(result.meta["protolink/task_id"])
    assert [each.payload["answer"]["decided_by"] async for each in events if "decided" in each.type] == ["mcp key:ann"]


@both_eras
async def test_progress_comes_once_round_questions(door, mode):
    agent, heard = Agent("Büro / 2"), []

    @agent.handler
    async def work(task, run):
        for name in "first", "second":
            run.progress(name)
            answer = await run.ask(name)
        return {"name": answer}

    async def hear(progress, total, message):
        heard.append((progress, message))

    async with mcp_client(await door(agent), "bob", mode=mode, elicitation_callback=filling(answer="Bob")) as bob:
        (tool,) = (await bob.list_tools()).tools
        result = await bob.call_tool(tool.name, {"prompt": "Go."}, progress_callback=hear)
    assert tool.name.startswith("B_ro___2_") and result.structured_content == json.loads(text(result)) == {
        "name": "Bob"
    }
    assert heard == [(1, f"Task {result.meta['protolink/task_id']} has begun."), (2, "first"), (3, "second")]


@both_eras
@pytest.mark.parametrize(
    ("who", "fill"),
    [("ann", None), ("ann", filling("cancel")), ("ann", filling()), ("bob", filling(decision="approve"))],
    ids=["cannot be asked", "dismissed", "accepted blindly", "no right"],
)
async def test_an_approval_that_gets_no_decision_stays_open_and_says_how_to_go_on(door, client, mode, who, fill):
    manager, clerk, paid = crew.office()
    async with mcp_client(await door(manager, clerk), who, mode=mode, elicitation_callback=fill) as caller:
        result = await caller.call_tool("manager", {"prompt": "70"})
        (request,), id = await client.approvals(), result.meta["protolink/task_id"]
        assert result.is_error and "Pay 70 euros" in text(result) and f'{{"task_id": "{id}"}}' in text(result)
        assert paid == [] and not (who == "bob" and fill.forms)
        await client.approve(request.id)
        assert (text(await caller.call_tool("manager", {"task_id": id})), paid) == ("paid", [70])


@both_eras
async def test_declining_denies_and_an_outcome_can_be_settled(door, mode):
    manager, clerk, paid = crew.office()

    async def fill(context, params):
        if "70" in params.message:
            return ElicitResult(action="decline")
        settles = "does not know" in params.message
        return ElicitResult(action="accept", content={"decision": "result" if settles else "approve", "value": "done"})

    async with mcp_client(await door(manager, clerk), mode=mode, elicitation_callback=fill) as ann:
        denied = await ann.call_tool("manager", {"prompt": "70"})
        assert denied.is_error and "denied" in text(denied)
        assert (text(await ann.call_tool("manager", {"prompt": "13"})), paid) == ("done", [])


async def test_a_form_is_withdrawn_when_someone_else_decides(door, client):
    manager, clerk, paid = crew.office()

    async def dither(context, params):
        await client.approve((await client.approvals())[0].id)
        await asyncio.Event().wait()

    async with mcp_client(await door(manager, clerk), mode="legacy", elicitation_callback=dither) as ann:
        assert (text(await ann.call_tool("manager", {"prompt": "70"})), paid) == ("paid", [70])


async def test_a_round_goes_on_at_another_replica_and_only_for_its_caller_with_the_right(door, client):
    manager, clerk, paid = crew.office()
    call = {"name": "manager", "arguments": {"prompt": "70"}, "allow_input_required": True}
    async with mcp_client(await door(manager, clerk), elicitation_callback=filling()) as ann:
        asked = await ann.session.call_tool(**call)
    yes = {id: ElicitResult(action="accept", content={"decision": "approve"}) for id in asked.input_requests}
    call |= {"input_responses": yes, "request_state": asked.request_state}
    for who, approvers, words in (
        ("bob", ["key:bob"], "There is no task"),
        ("ann", [], "is not finished"),
        ("ann", ["key:ann"], "paid"),
        ("ann", ["key:ann"], "paid"),
    ):
        async with mcp_client(await door(approvers=approvers), who, elicitation_callback=filling()) as caller:
            assert words in text(await caller.session.call_tool(**call))
        assert paid == ([70] if words == "paid" else [])
    assert len(await client.list_tasks()) == 1


@both_eras
async def test_cancelling_a_call_cancels_its_task(door, client, until, mode):
    async with mcp_client(await door(crew.helper()), mode=mode) as ann:
        calling = asyncio.create_task(ann.call_tool("helper", {"prompt": "wait"}))
        (task,) = await until(client.list_tasks)
        calling.cancel()
        assert (await client.wait(task.id, timeout=20)).state == "canceled"


@both_eras
async def test_a_bridge_that_stops_cancels_nothing(serve, settings, client, until, mode):
    await serve(crew.helper())

    async def call(address):
        async with mcp_client(address, mode=mode) as ann:
            await ann.call_tool("helper", {"prompt": "wait"})

    async with Bridge(port=0, mcp=True, drain_timeout=0.1, **settings) as bridge:
        calling = asyncio.create_task(call(bridge.address))
        (task,) = await until(client.list_tasks)
    calling.cancel()
    await asyncio.gather(calling, return_exceptions=True)
    assert not (await client.get_task(task.id)).state.ended


async def test_conversations_are_each_callers_own(door):
    address = await door(Agent("counter", llm=MockLLM([lambda said: str(sum(m.role == "user" for m in said))])))
    async with mcp_client(address) as ann, mcp_client(address, "bob") as bob:
        named = {"prompt": "Hi", "conversation": "c"}
        calls = (ann, named), (ann, named), (bob, named), (ann, {"prompt": "Hi"})
        results = [await who.call_tool("counter", arguments) for who, arguments in calls]
        assert list(map(text, results)) == ["1", "2", "1", "1"]
        assert "no task" in text(await bob.call_tool("counter", {"task_id": results[0].meta["protolink/task_id"]}))


async def test_files_failures_and_bad_calls(door):
    painter = Agent("painter")

    @painter.handler
    async def paint(task, run):
        return Part.file(b"hi", task.prompt, "a b")

    async with mcp_client(await door(painter, crew.helper(), crew.office()[1])) as ann:
        assert (await ann.call_tool("painter", {"prompt": "image/png"})).content[0].data == "aGk="
        assert (await ann.call_tool("painter", {"prompt": "text/csv"})).content[0].resource.blob == "aGk="
        for arguments, words in (
            ({"prompt": "crash"}, "The agent failed"),
            ({}, "either a prompt"),
            ({"prompt": 1}, "Expected `str"),
            ({"promt": "x"}, "unknown field"),
        ):
            result = await ann.call_tool("helper", arguments)
            assert result.is_error and words in text(result) and "postgres" not in text(result)
        with pytest.raises(MCPError, match="no tool 'clerk'"):
            await ann.call_tool("clerk", {"prompt": "1"})


async def test_sign_in_sessions_and_limits(door, http):
    url = f"{await door(crew.helper(), max_streams=1, max_body=1000)}/mcp"

    async def post(body, **headers):
        async with http.post(url, json=body, headers=HEADERS | headers) as response:
            await response.read()
            return response

    hello, bob = rpc("initialize", **HELLO), {"X-API-Key": KEYS["bob"]}
    assert (await post(hello, **{"X-API-Key": "wrong"})).status == 401
    assert (await post(hello, Origin="https://page.invalid")).status == 403
    assert (await post(hello, Host="name.invalid")).status == 403
    assert (await post(rpc("ping", pad="x" * 1000))).status == 413
    own = {"Mcp-Session-Id": (await post(hello)).headers["Mcp-Session-Id"]}
    assert [(await post(rpc("ping"), **own | who)).status for who in ({}, bob)] == [200, 404]
    assert [(await post(hello, **who)).status for who in ({}, bob)] == [429, 200]
    async with http.get(url, headers=HEADERS | own):
        assert (await post(rpc("tools/call", name="helper", arguments={"prompt": "Hi"}), **own)).status == 429
    await http.delete(url, headers=HEADERS | own)
    assert (await post(hello)).status == 200


async def test_a_dropped_connection_in_a_session_cancels_nothing(door, client, http, until):
    url = f"{await door(crew.helper())}/mcp"
    opened = await http.post(url, json=rpc("initialize", **HELLO), headers=HEADERS)
    await opened.read()
    own = HEADERS | {"Mcp-Session-Id": opened.headers["Mcp-Session-Id"]}
    calling = await http.post(url, json=rpc("tools/call", name="helper", arguments={"prompt": "wait"}), headers=own)
    (task,) = await until(client.list_tasks)
    calling.close()

    async def is_dropped():
        return "open_streams 0" in await (await http.get(url.replace("/mcp", "/metrics"), headers=HEADERS)).text()

    await until(is_dropped)
    with pytest.raises(TimeoutError):
        await client.wait(task.id, timeout=0.3)
    await http.delete(url, headers=own)
    assert (await client.wait(task.id, timeout=20)).state == "canceled"


@both_eras
async def test_a_reply_that_does_not_fit_says_how_to_go_on(door, mode):
    agent, fill = Agent("clerk"), filling(answer="many")

    @agent.handler
    async def work(task, run):
        return await run.ask("How much?", output=int)

    async with mcp_client(await door(agent), mode=mode, elicitation_callback=fill) as ann:
        result = await ann.call_tool("clerk", {"prompt": "Refund."})
    assert "integer" in fill.forms[0].message
    assert result.is_error and "does not fit" in text(result) and result.meta["protolink/task_id"] in text(result)
