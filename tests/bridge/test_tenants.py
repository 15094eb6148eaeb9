"""The tenant that a bridge gives each caller's tasks."""

import asyncio
import json
import re
from contextlib import AsyncExitStack
from functools import partial

import pytest
from mcp.types import ElicitResult

from protolink_bridges import JWT, Bridge
from protolink_bus.errors import UsageError
from tests.bridge import crew
from tests.bridge.calling import Caller, Refused, Screen, message, state
from tests.bridge.doors import KEYS, SIGN_IN, Chat, filling, mcp_client, openai_client
from tests.bridge.test_mcp import HELLO, rpc
from tests.bridge.test_push import LOCAL
from tests.bridge.test_safety import SECRET, bearer

BY_CALLER = SIGN_IN | {"tenant_from": "caller"}
BY_CLAIM = {"jwt": JWT(SECRET, audience="bridge"), "tenant_from": "claim:org"}


def as_ann(call):
    return Caller(call.http, call.url, **{"X-API-Key": KEYS["ann"]})


async def tenants(client):
    return [row.context.tenant for row in await client.list_tasks()]


async def test_a2a_names_the_task_as_it_is_stored_in_replies_streams_and_pushes(expose, client, hook, until):
    ann = as_ann(await expose(crew.helper(), **BY_CALLER, allowed_webhooks=LOCAL))
    sent, started = await ann.send("Hello"), await ann.start("Hello")
    pushed = await ann.send("ask", configuration={"taskPushNotificationConfig": {"url": hook.url}})
    assert state(await ann.send("Ada", taskId=pushed["id"], contextId=pushed["contextId"])) == "completed"
    await until(lambda: hook.screen.result == "Hello, Ada.")
    async with ann.stream("SendStreamingMessage", message=message("Hello")) as updates:
        screen = await Screen().follow(updates)
    assert screen.states[-1] == "completed"
    ids = {sent["id"], started["id"], hook.screen.id, screen.id}
    assert {row.id for row in await client.list_tasks(tenant="key:ann")} == ids
    assert {task["id"] for task in (await ann("ListTasks"))["tasks"]} == ids


async def test_a_conversation_under_a_tenant_takes_turns(expose, client, until):
    ann = as_ann(await expose(crew.helper(), **BY_CALLER))
    first = await ann.send("ask")
    second = await ann.start("Hello", contextId=first["contextId"])

    async def waits():
        return first["id"] in ((await client.get_task(second["id"])).status_message or "")

    await until(waits)
    await ann.send("Ada", taskId=first["id"])
    assert (await client.wait(second["id"])).state == "completed"


async def test_one_persons_tokens_for_two_tenants_share_nothing(expose, client, http):
    call = await expose(crew.helper(), **BY_CLAIM)
    acme, other = (Caller(http, call.url, **bearer(org=org)) for org in ("Acme & Söhne", 42))
    asking = await acme.send("ask", contextId="same")
    assert state(await other.send("Hello", contextId="same")) == "completed"
    assert await tenants(client) == ["42", "Acme & Söhne"]
    assert (await other("ListTasks"))["totalSize"] == 1
    with pytest.raises(Refused, match="TASK_NOT_FOUND"):
        await other("GetTask", id=asking["id"])


@pytest.mark.parametrize("org", [None, "", ["acme"], True, "x" * 201])
async def test_a_token_that_names_no_tenant_is_refused(expose, client, http, org):
    call = await expose(crew.helper(), **BY_CLAIM)
    with pytest.raises(Refused, match=r"UNAUTHENTICATED.*(the claim 'org'|no valid tenant)"):
        await Caller(http, call.url, **bearer(org=org)).send("Hello")
    assert await tenants(client) == []


async def test_a_task_from_before_tenants_can_still_be_answered(expose, bridge, http, client):
    task = await as_ann(await expose(crew.helper(), **SIGN_IN)).send("ask")
    ann = as_ann(Caller(http, (await bridge("helper", **BY_CALLER)).address))
    assert state(await ann.send("Ada", taskId=task["id"])) == "completed"
    assert await tenants(client) == [None]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_chat_under_a_tenant_asks_and_is_answered(expose, client, stream):
    call = await expose(crew.helper(), **BY_CALLER, openai=True)
    async with openai_client(call.bridge.address) as api:
        chat = Chat(api, "helper", stream)
        assert "Who are you?" in await chat.say("ask")
        assert "Who are you?" in await Chat(api, "helper", stream).say("ask")  # a repeat, which its receipt finds
        assert await chat.say("Ada") == "Hello, Ada."
        for _ in range(2):
            await Chat(api, "helper", stream).say("Hi", extra_headers={"Idempotency-Key": "one"})
    assert await tenants(client) == ["key:ann"] * 2


async def test_an_mcp_call_under_a_tenant_asks_and_names_its_task(expose, client):
    call = await expose(crew.helper(), **BY_CALLER, mcp=True)
    async with mcp_client(call.bridge.address, "bob", elicitation_callback=filling(answer="Ada")) as tools:
        result = await tools.call_tool("helper", {"prompt": "ask", "conversation": "one"})
    [row] = await client.list_tasks(tenant="key:bob")
    assert (result.content[0].text, result.meta["protolink/task_id"]) == ("Hello, Ada.", row.id)


async def post_mcp(call, body, headers):
    accept = {"Accept": "application/json, text/event-stream"}
    return await call.http.post(f"{call.bridge.address}/mcp", json=body, headers=accept | headers)


async def next_message(response):
    async for line in response.content:
        if line.startswith(b"data: {"):
            return json.loads(line.removeprefix(b"data: "))
    return None


@pytest.mark.parametrize(
    "claims", [{"org": "globex", "scope": "a2a:approve"}, {"org": "acme"}], ids=["another tenant", "no right"]
)
async def test_an_mcp_session_takes_no_token_of_another_tenant_or_right(expose, http, claims):
    manager, clerk, paid = crew.office()
    call, approver = await expose(manager, clerk, **BY_CLAIM, mcp=True), {"org": "acme", "scope": "a2a:approve"}
    opened = await post_mcp(
        call, rpc("initialize", **HELLO | {"capabilities": {"elicitation": {}}}), bearer(**approver)
    )
    await opened.read()
    session = {"Mcp-Session-Id": opened.headers["Mcp-Session-Id"]}
    pay = rpc("tools/call", name="manager", arguments={"prompt": "70"})
    calling = await post_mcp(call, pay, session | bearer(**approver))
    form = await next_message(calling)
    yes = {"jsonrpc": "2.0", "id": form["id"], "result": {"action": "accept", "content": {"decision": "approve"}}}
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": pay["id"]}}

    other = session | bearer(**claims)
    assert [(await post_mcp(call, body, other)).status for body in (yes, cancel)] == [404, 404]
    assert (await http.delete(f"{call.bridge.address}/mcp", headers=other)).status == 404
    assert paid == []
    await post_mcp(call, yes, session | bearer(**approver, jti="renewed"))
    assert ((await next_message(calling))["result"]["content"][0]["text"], paid) == ("paid", [70])


async def test_a_round_of_mcp_goes_by_the_token_that_brings_the_answer(expose):
    manager, clerk, paid = crew.office()
    address = (await expose(manager, clerk, **BY_CLAIM, mcp=True)).bridge.address
    call = {"name": "manager", "arguments": {"prompt": "70"}, "allow_input_required": True}

    async def send(**claims):
        async with mcp_client(address, headers=bearer(**claims), elicitation_callback=filling()) as tools:
            return await tools.session.call_tool(**call)

    asked = await send(org="acme", scope="a2a:approve")
    yes = {id: ElicitResult(action="accept", content={"decision": "approve"}) for id in asked.input_requests}
    call |= {"input_responses": yes, "request_state": asked.request_state}
    assert "There is no task" in (await send(org="globex", scope="a2a:approve")).content[0].text
    assert "is not finished" in (await send(org="acme")).content[0].text and paid == []
    assert (await send(org="acme", scope="a2a:approve")).content[0].text == "paid"


async def test_a_subject_has_its_sessions_streams_and_webhooks_for_each_tenant(expose, http, hook):
    call = await expose(crew.helper(), **BY_CLAIM, mcp=True, max_streams=1, allowed_webhooks=LOCAL)
    acme, globex = bearer(org="acme"), bearer(org="globex")
    hello = rpc("initialize", **HELLO)
    assert [(await post_mcp(call, hello, who)).status for who in (acme, acme, globex)] == [200, 429, 200]
    async with AsyncExitStack() as streams:
        for who in acme, globex:
            caller = Caller(http, call.url, **who)
            task = await caller.send("ask", configuration={"taskPushNotificationConfig": {"url": hook.url}})
            assert await anext(await streams.enter_async_context(caller.stream("SubscribeToTask", id=task["id"])))


async def test_a_subject_has_its_rate_for_each_tenant(expose, http):
    call = await expose(crew.helper(), **BY_CLAIM, rate=0.001)
    acme, globex = (Caller(http, call.url, **bearer(org=org)) for org in ("acme", "globex"))
    await acme("ListTasks")
    with pytest.raises(Refused, match="LIMIT_EXCEEDED"):
        await acme("ListTasks")
    await globex("ListTasks")


async def test_a_conversation_is_erased_by_the_session_that_task_get_shows(expose, client, shell):
    sent = await as_ann(await expose(crew.helper(), **BY_CALLER)).send("Hello", contextId="desk")
    erase = partial(asyncio.to_thread, shell, "erase", "--agent", "helper", "--tenant", "key:ann", "--yes", "--session")
    missed = await erase("desk")
    assert "No task was found" in missed.stderr and "contextId" in missed.stderr
    assert "Memory" in missed.stdout and "0 task trees" not in missed.stdout
    shown = (await asyncio.to_thread(shell, "task", "get", sent["id"])).stdout
    erased = await erase(re.search(r"^Session +(\S+)$", shown, re.MULTILINE)[1])
    assert "1 task tree" in erased.stdout and "Memory" in erased.stdout and not erased.stderr
    assert await client.list_tasks() == []


async def test_the_command_takes_the_tenant_from_the_caller(serve, bridge_process, http, client):
    await serve(crew.helper())
    keys = {"PROTOLINK_API_KEYS": f"ann={KEYS['ann']}"}
    process = await asyncio.to_thread(bridge_process, "--agent", "helper", "--tenant-from", "caller", **keys)
    await as_ann(Caller(http, process.url)).send("Hello")
    assert await tenants(client) == ["key:ann"]


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"tenant_from": "caller"}, "tenants need one of those"),
        (SIGN_IN | {"tenant_from": "claim:org"}, "takes no JWT"),
        (SIGN_IN | {"tenant_from": "org"}, "'caller' or 'claim:NAME'"),
        (SIGN_IN | {"tenant_from": ""}, "'caller' or 'claim:NAME'"),
    ],
)
def test_a_source_of_tenants_that_cannot_work_is_refused(options, why):
    with pytest.raises(UsageError, match=why):
        Bridge(**options)
