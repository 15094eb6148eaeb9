"""The tenant that a bridge gives each caller's tasks."""

import asyncio

import pytest

from protolink_bridges import JWT, Bridge
from protolink_bus.errors import UsageError
from tests.bridge import crew
from tests.bridge.calling import Caller, Refused, Screen, message, state
from tests.bridge.doors import KEYS, SIGN_IN, Chat, filling, mcp_client, openai_client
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
