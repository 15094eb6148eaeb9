import asyncio
import json
import subprocess
import sys
from pathlib import Path

import nats as nats_py
import pytest

from protolink_bus import Agent, AgentClient, Task, Worker
from protolink_bus.doctor import diagnose
from protolink_bus.errors import BusUnavailableError, OutcomeUnknownError, UsageError
from tests.nats_server import NatsServer, free_port
from tests.operations import cluster


def told(findings, check, status):
    return " ".join(
        f"{each.message} {each.subjects}" for each in findings if (each.check, each.status) == (check, status)
    )


async def test_a_sound_mesh_has_no_problem_and_the_doctor_stores_nothing(empty, nats):
    for _ in range(2):
        assert "no mesh here yet" in told(await diagnose(**nats), "streams", "warning")
    async with Worker(Agent("a", llm="mock"), **nats), AgentClient(**nats) as client:
        await client.ask("a", "hi")
        streams = client.mesh.subjects.tasks_stream, client.mesh.subjects.journal_stream
        before = [(await client.mesh.bus.bounds(each))[1] for each in streams]
        found = await asyncio.to_thread(empty.json, "doctor")
        assert [(await client.mesh.bus.bounds(each))[1] for each in streams] == before
    fine = {each["check"] for each in found if each["status"] == "ok"}
    assert fine - {"version", "clock"} == {"streams", "limits", "permissions", "queues", "tasks", "consumers"}
    (version,) = (each["status"] for each in found if each["check"] == "version")
    assert version == ("warning" if cluster.VERSION < (2, 10) else "ok")
    assert ("clock" in fine) == (cluster.VERSION >= (2, 10))
    assert "Cannot connect" in empty("doctor", "--url", f"nats://127.0.0.1:{free_port()}", status=4).stderr


async def test_work_that_is_held_up_is_named(empty, nats, until):
    def version(step, **card):
        agent = Agent("changed", **card)

        @agent.handler
        async def handle(task, run):
            await run.step(step, len, "")
            return await run.ask("Go on?")

        return agent

    async def hang():
        await asyncio.Event().wait()

    def post():
        raise OutcomeUnknownError("The line went dead.")

    sleeper = Agent("sleeper")

    @sleeper.handler
    async def sleep(task, run):
        await run.sleep(3600)

    quick = {**nats, "drain_timeout": 0, "linger": 0}
    async with AgentClient(**nats) as client:
        async with Worker(version("old"), Agent("gone"), **quick):
            blocked = await client.send_task("changed", "go")
        await client.submit("gone", "go")
        workers = Worker(version("new"), sleeper, Agent("a", tools=[hang, post]), **quick)
        async with workers, Worker(version("new", version="2"), **quick):
            await client.reply(blocked.id, "yes")
            stuck, asleep = await client.submit("a", Task.create_tool_call("hang")), await client.submit("sleeper", "z")
            unknown = await client.send_task("a", Task.create_tool_call("post"))
            await client.mesh.cursors.save("billing", "1.1")

            async def at_rest():  # until it has parked, the sleeper counts as at work
                found = await diagnose(**nats, stuck_after=0, retention=0.001)
                slow = told(found, "tasks", "warning")
                return blocked.id in told(found, "tasks", "problem") and stuck in slow and asleep not in slow and found

            found = await until(at_rest)
            patient = await diagnose(**nats)
            assert blocked.id in (await asyncio.to_thread(empty, "doctor", status=1)).stdout
    assert "'gone'" in told(found, "queues", "problem")
    assert workers.id in told(found, "queues", "warning")
    assert "'old'" in told(found, "tasks", "problem")
    assert unknown.id in told(found, "tasks", "warning")
    assert "'billing'" in told(found, "consumers", "warning")
    assert stuck not in told(patient, "tasks", "warning") and told(patient, "consumers", "ok")


@pytest.mark.parametrize("synced", [False, True])
async def test_the_monitor_tells_what_a_client_cannot_see(tmp_path, shared_server, synced):
    async with AgentClient(shared_server.url) as client:
        if synced and client.mesh.bus.version.startswith("2.9."):
            pytest.skip("This server has no sync setting.")
    port, sync = free_port(), ", sync_interval: always" * synced
    with NatsServer(tmp_path, f"http: 127.0.0.1:{port}\njetstream {{ max_file_store: 2MB{sync} }}") as server:
        async with AgentClient(server.url) as client:
            assert "max_file_store" in told(await diagnose(url=server.url), "limits", "unknown")
            for key in "abcd":
                await client.storage("s").put(key, b"x" * 450_000)
        found = await diagnose(url=server.url, monitor_url=f"http://127.0.0.1:{port}/")
        assert told(found, "sync", "ok" if synced else "warning")
        assert "of 2.0 MiB" in told(found, "limits", "warning")
        with pytest.raises(UsageError, match="no /varz"):
            await diagnose(url=server.url, monitor_url=f"http://127.0.0.1:{port}/elsewhere")


async def test_a_stream_that_drops_messages_and_a_server_with_no_jetstream(server, tmp_path):
    async with AgentClient(server.url), await nats_py.connect(server.url) as admin:
        config = json.loads((await admin.request("$JS.API.STREAM.INFO.PROTOLINK_JOURNAL")).data)["config"]
        await admin.request(
            "$JS.API.STREAM.UPDATE.PROTOLINK_JOURNAL", json.dumps(config | {"max_age": 10**15}).encode()
        )
        await admin.request("$JS.API.STREAM.DELETE.PROTOLINK_RECORDS")
    said = told(await diagnose(url=server.url), "streams", "problem")
    assert "PROTOLINK_JOURNAL has a max_age" in said and "PROTOLINK_RECORDS is missing" in said
    with NatsServer(tmp_path / "plain", jetstream=False) as plain, pytest.raises(BusUnavailableError, match="-js"):
        await diagnose(url=plain.url)


@pytest.mark.skipif(cluster.VERSION < (2, 10, 27), reason="This server is too old for a cluster.")
async def test_a_dead_server_of_a_cluster_is_named(tmp_path, until):
    async def streams(status):
        return told(await diagnose(url=three.url), "streams", status)

    with cluster.running(tmp_path) as three:
        async with AgentClient(three.url):
            assert "Copies of each: 3" in await until(lambda: streams("ok"))
        three.servers["c"].kill()
        assert "its copy on" in await until(lambda: streams("problem"), timeout=90)


async def test_a_user_is_told_its_rights(tmp_path):
    def rights(*args):
        script = Path(__file__).parents[2] / "subjects/permissions.py"
        return subprocess.run([sys.executable, script, *args], capture_output=True, text=True, check=True).stdout

    lax = rights("bob", "approver").replace('"$JS.API.STREAM.INFO', '"$JS.API.DIRECT.GET.>", "$JS.API.STREAM.INFO', 1)
    users = {"admin": "", "ann": rights("ann", "submitter", "--agent", "a"), "bob": lax}
    config = "\n".join(f"{{ user: {name}, password: secret\n{more} }}" for name, more in users.items())
    with NatsServer(tmp_path, f"authorization {{ users: [\n{config}\n] }}") as server:

        def login(user):
            return {"url": server.url, "user": user, "password": "secret", "inbox_prefix": f"_INBOX.{user}"}

        async with Worker(Agent("a"), Agent("b"), **login("admin")):
            ann, bob = await diagnose(**login("ann")), await diagnose(**login("bob"))
    assert "submit to a; approve for no agent; write the journals of no agent" in told(ann, "permissions", "ok")
    assert "deny" in told(ann, "consumers", "unknown") and not told(ann, "permissions", "problem")
    assert "approve for every agent" in told(bob, "permissions", "ok")
    assert "DIRECT.GET" in told(bob, "permissions", "problem")
