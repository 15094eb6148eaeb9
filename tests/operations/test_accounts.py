"""The limits that hosted accounts have, and a mesh behind a leaf node."""

import json
import shutil

import pytest

from protolink_bus import Agent, AgentClient, MockLLM, Task, Worker
from protolink_bus.doctor import diagnose
from protolink_bus.errors import BusError, BusUnavailableError
from subjects.permissions import permissions
from tests.nats_server import NatsServer, free_port

BIG = "x" * 200_000


def account(limits="", jetstream=""):
    users = "users: [{user: a, password: secret-a}]"
    return f"accounts {{ A {{ {users}, limits {{ {limits} }}, jetstream {{ {jetstream} }} }} }}\nno_auth_user: a"


def agents():
    clerk = Agent("clerk")

    @clerk.handler
    async def handle(task, run):
        if task.prompt == "ask":
            return await run.ask("Sure?")
        await run.state.task.set("big", BIG)
        return await run.step("big", str, BIG)

    clerk.tool(lambda text: text, name="echo")
    return clerk, Agent("chat", llm=MockLLM([lambda seen: f"{len(seen)} messages"]), delegates=[])


async def assert_it_works(client):
    assert await client.ask("clerk", "big", timeout=30) == BIG
    assert await client.ask("clerk", Task.create_tool_call("echo", {"text": BIG}), timeout=30) == BIG
    task = await client.send_task("clerk", "ask", timeout=30)
    await client.reply(task.id, BIG)
    assert (await client.wait(task.id, timeout=30)).result == BIG
    turns = [await client.ask("chat", Task.create_infer("Hi", session_id=task.id), timeout=30) for _ in range(2)]
    assert turns == ["2 messages", "4 messages"]


@pytest.mark.parametrize(
    "config",
    [
        account(limits="max_payload: 65536"),
        account(jetstream="max_consumers: 4"),
        account(jetstream="max_ack_pending: 10"),
        account(jetstream="max_bytes_required: true, max_file: 100MB"),
        account(jetstream="max_bytes_required: true, disk_max_stream_bytes: 20MB, max_streams: 6"),
        "jetstream { limits { max_request_batch: 50 } }",
        "jetstream { limits { max_request_batch: 1, max_ack_pending: 10 } }",
    ],
)
async def test_a_mesh_works_within_a_limit(tmp_path, config):
    with NatsServer(tmp_path, config) as server:
        async with Worker(*agents(), url=server.url, linger=0) as worker, AgentClient(server.url) as client:
            await assert_it_works(client)
            assert worker.ready


async def test_a_limit_that_a_reload_lowers_is_kept(tmp_path):
    with NatsServer(tmp_path, "max_payload: 1MB") as server:
        async with Worker(*agents(), url=server.url, linger=0, lease=1), AgentClient(server.url) as client:
            server.reload("max_payload: 64KB")
            server.restart()
            await client.discover()
            await assert_it_works(client)


@pytest.mark.parametrize(
    ("config", "cause"),
    [(account(jetstream="max_consumers: 3"), "maximum consumers"), (account(jetstream="max_streams: 5"), "streams")],
)
async def test_an_account_that_is_too_small_says_so(tmp_path, config, cause):
    with NatsServer(tmp_path, config) as server, pytest.raises(BusError, match=cause):
        await Worker(*agents(), url=server.url).start()


@pytest.mark.parametrize("has_own_jetstream", [False, True])
async def test_a_mesh_works_through_a_leaf_node(tmp_path, until, has_own_jetstream):
    port = free_port()
    hub = NatsServer(
        tmp_path / "hub", f"jetstream {{ domain: hub }}\nleafnodes {{ listen: 127.0.0.1:{port} }}\nmax_payload: 64KB"
    )
    config = f'leafnodes {{ reconnect: 1, remotes: [{{url: "nats://127.0.0.1:{port}"}}] }}\n'
    config += "jetstream { domain: edge }" if has_own_jetstream else ""
    with hub, NatsServer(tmp_path / "leaf", config, jetstream=has_own_jetstream) as leaf:
        settings = {"url": leaf.url, "domain": "hub"}

        async def is_linked():
            try:
                async with AgentClient(**settings):
                    return True
            except BusUnavailableError:
                return False

        async def is_up():
            return len(await client.discover()) == 2

        await until(is_linked)
        with pytest.raises(BusUnavailableError, match="reaches no domain 'other'"):
            await AgentClient(leaf.url, domain="other").__aenter__()
        async with Worker(*agents(), **settings, linger=0, lease=2), AgentClient(**settings) as client:
            await assert_it_works(client)
            async with AgentClient(hub.url) as at_the_hub:
                await assert_it_works(at_the_hub)
            assert not [each for each in await diagnose(**settings) if each.status == "problem"]
            hub.kill()
            shutil.rmtree(hub.folder / "jetstream")
            hub.start()
            await until(is_linked)
            await until(is_up)
            await assert_it_works(client)


async def test_roles_work_in_a_domain(tmp_path):
    roles = {"w": (["worker"], ["clerk", "chat"]), "c": (["submitter"], [])}
    users = [
        {"user": name, "password": "secret-a", "permissions": permissions(name, *role, domain="hub")}
        for name, role in roles.items()
    ]
    users.append({"user": "admin", "password": "secret-a"})
    config = f"jetstream {{ domain: hub }}\nauthorization {json.dumps({'users': users})}"
    with NatsServer(tmp_path, config) as server:

        def login(user):
            return {
                "url": server.url,
                "domain": "hub",
                "user": user,
                "password": "secret-a",
                "inbox_prefix": f"_INBOX.{user}",
            }

        async with AgentClient(**login("admin")), Worker(*agents(), **login("w")), AgentClient(**login("c")) as client:
            await assert_it_works(client)
