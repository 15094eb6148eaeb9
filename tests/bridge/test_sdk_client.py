"""The official SDK's client against the bridge."""

import sys

import grpc
import pytest
from a2a import types as sdk
from a2a.client import ClientConfig, ClientFactory
from a2a.client.card_resolver import parse_agent_card
from a2a.compat.v0_3.types import AgentCard as OldCard
from a2a.utils.errors import TaskNotCancelableError, TaskNotFoundError
from aiohttp import web
from google.protobuf.json_format import MessageToDict, ParseDict

from protolink_bridges import JWT
from protolink_bridges.a2a.types import State
from protolink_bridges.inbound.bindings.grpc import DEFINITION
from protolink_bridges.inbound.operations import METHODS, STREAMING
from protolink_bus import Agent
from protolink_bus.errors import MissingExtraError
from tests.bridge import crew
from tests.bridge.calling import Screen, message, state, text


@pytest.fixture(params=["JSONRPC 1.0", "HTTP+JSON 1.0", "GRPC 1.0", "JSONRPC 0.3"])
def dialect(request):
    return request.param.split()


@pytest.fixture
def connect(expose, http, stack, dialect):
    async def connect(agent, streaming=False):
        call = await expose(agent, grpc_port=0, allowed_webhooks=["127.0.0.1"])
        card = parse_agent_card(await (await http.get(f"{call.url}/.well-known/agent-card.json")).json())
        (only,) = [
            each for each in card.supported_interfaces if [each.protocol_binding, each.protocol_version] == dialect
        ]
        card.ClearField("supported_interfaces")
        card.supported_interfaces.append(only)
        config = ClientConfig(
            streaming, grpc_channel_factory=grpc.aio.insecure_channel, supported_protocol_bindings=dialect[:1]
        )
        return await stack.enter_async_context(ClientFactory(config).create(card))

    return connect


async def stream(client, *parts, **fields):
    async for update in client.send_message(
        ParseDict({"message": message(*parts, **fields)}, sdk.SendMessageRequest())
    ):
        yield MessageToDict(update)


async def send(client, *parts, **fields):
    (update,) = [each async for each in stream(client, *parts, **fields)]
    return update["task"]


async def test_tasks_are_sent_answered_read_and_canceled(connect, dialect):
    client = await connect(crew.helper())
    parts = [{"text": "é"}, {"data": {"n": 42}}, {"data": [1]}, {"raw": "AAE=", "mediaType": "a/b", "filename": "f"}]
    assert (await send(client, *parts))["artifacts"][0]["parts"] == parts
    asking, dropped = await send(client, "ask"), await send(client, "ask")
    assert state(asking) == "input_required"
    assert text((await send(client, "Ada", taskId=asking["id"]))["artifacts"][0]) == "Hello, Ada."
    read = await client.get_task(sdk.GetTaskRequest(id=asking["id"], history_length=1))
    assert (read.status.state, read.history[0].parts[0].text) == (sdk.TaskState.TASK_STATE_COMPLETED, "Ada")
    assert (
        await client.cancel_task(sdk.CancelTaskRequest(id=dropped["id"]))
    ).status.state == sdk.TaskState.TASK_STATE_CANCELED
    with pytest.raises(TaskNotCancelableError):
        await client.cancel_task(sdk.CancelTaskRequest(id=asking["id"]))
    with pytest.raises(TaskNotFoundError):
        await client.get_task(sdk.GetTaskRequest(id="nope"))
    if dialect[1] == "1.0":
        listed = await client.list_tasks(sdk.ListTasksRequest(page_size=1, status=sdk.TaskState.TASK_STATE_COMPLETED))
        assert ([each.id for each in listed.tasks], listed.total_size) == ([asking["id"]], 2)


async def test_tokens_stream_to_the_sender_and_a_subscriber_ends_with_the_same(connect):
    client = await connect(Agent("teller", llm=(llm := crew.GatedLLM())), streaming=True)
    first = await Screen().follow(updates := stream(client, "Go."), lambda screen: screen.result)
    more = (MessageToDict(each) async for each in client.subscribe(sdk.SubscribeToTaskRequest(id=first.id)))
    second = await Screen().follow(more, lambda screen: screen.states)
    llm.gate.set()
    for screen in await first.follow(updates), await second.follow(more):
        assert (screen.result, screen.states[-1]) == (crew.STORY, "completed")


async def test_webhooks_and_the_extended_card(connect, site):
    async def accept(request):
        return web.Response()

    client = await connect(crew.helper())
    key = {"task_id": (await send(client, "ask"))["id"], "id": "mine"}
    config = sdk.TaskPushNotificationConfig(
        **key, url=await site(accept), authentication={"scheme": "Basic", "credentials": "c"}
    )
    everything = sdk.ListTaskPushNotificationConfigsRequest(task_id=key["task_id"])
    made = await client.create_task_push_notification_config(config)
    assert (made.id, made.url, made.authentication) == ("mine", config.url, config.authentication)
    assert await client.get_task_push_notification_config(sdk.GetTaskPushNotificationConfigRequest(**key)) == made
    assert list((await client.list_task_push_notification_configs(everything)).configs) == [made]
    await client.delete_task_push_notification_config(sdk.DeleteTaskPushNotificationConfigRequest(**key))
    assert not (await client.list_task_push_notification_configs(everything)).configs
    card = await client.get_extended_agent_card(sdk.GetExtendedAgentCardRequest())
    assert "add" in card.capabilities.extensions[0].params["inputSchemas"]


async def test_a_card_is_valid_in_both_versions_or_strictly_in_one(expose, bridge, http):
    auth = {"jwt": JWT("s" * 32), "api_keys": {"ann": "k" * 16}}
    both, new = (
        (await expose(crew.helper(), root="helper", **auth)).bridge,
        await bridge("helper", legacy=False, **auth),
    )
    both, new = [await (await http.get(f"{each.address}/.well-known/agent-card.json")).json() for each in (both, new)]
    assert OldCard.model_validate(both).security_schemes["apiKey"].root.name == "X-API-Key"
    for card in parse_agent_card(both), ParseDict(new, sdk.AgentCard()):
        assert card.security_schemes["bearer"].http_auth_security_scheme.bearer_format == "JWT"


async def test_a_streaming_call_that_is_refused_raises_its_own_error(connect):
    client = await connect(crew.helper(), streaming=True)
    with pytest.raises(TaskNotFoundError):
        await anext(client.subscribe(sdk.SubscribeToTaskRequest(id="nope")))
    with pytest.raises(TaskNotFoundError):
        await anext(stream(client, "Hello", taskId="nope"))


def test_grpc_serves_the_official_definition_whole():
    assert {each.name for each in DEFINITION.methods} == set(METHODS)
    assert {each.name for each in DEFINITION.methods if each.server_streaming} == set(STREAMING)
    assert set(State) == set(sdk.TaskState.keys())


async def test_grpc_without_the_sdk_says_what_to_install(bridge, monkeypatch):
    monkeypatch.delitem(sys.modules, "protolink_bridges.inbound.bindings.grpc")
    monkeypatch.setitem(sys.modules, "a2a.types", None)
    with pytest.raises(MissingExtraError, match=r"protolink-bus\[grpc\]"):
        await bridge(grpc_port=0)
