"""A worker takes tasks, or says loudly that it cannot."""

import asyncio
import json
import shutil
import signal
import time

import aiohttp
import nats
import pytest

from protolink_bus import Agent, AgentClient, Budget, Task, Worker
from protolink_bus.doctor import diagnose
from protolink_bus.errors import ConflictError, NotFoundError, WorkerError
from protolink_bus.health import Health
from tests.cli.shell import Shell
from tests.crash.checks import drained, parked
from tests.nats_server import NatsServer
from tests.operations.cluster import VERSION

PASSWORD = "authorization { users: [{user: ann, password: %s}] }"
DENYING = "authorization { users: [{user: ann, password: first-one, permissions: {publish: {deny: %s}}}] }"
reloading = pytest.mark.skipif(VERSION < (2, 10), reason="after a reload, 2.9's JetStream answers no client")


def clerk(released=None):
    agent = Agent("clerk")

    @agent.handler
    async def handle(task, run):
        await run.step("begin", str)
        if task.prompt == "slow":
            await run.step("work", released.wait, idempotent=True)
        return await run.ask("Sure?") if task.prompt == "ask" else task.prompt

    return agent


async def assert_it_works(client, until):
    async def is_up():
        return await client.discover()

    await until(is_up)
    task = await client.send_task("clerk", "ask", timeout=30)
    await client.reply(task.id, "yes")
    assert (await client.wait(task.id, timeout=30)).result == "yes"


async def delete(url, what):
    async with await nats.connect(url) as link:
        manager = link.jetstream()
        if what == "consumers":
            for each in await manager.consumers_info("PROTOLINK_TASKS"):
                await manager.delete_consumer("PROTOLINK_TASKS", each.name)
        for each in await manager.streams_info():
            if what in ("streams", each.config.name):
                await manager.delete_stream(each.config.name)


@pytest.mark.parametrize("what", ["consumers", "streams", "PROTOLINK_JOURNAL", "KV_PROTOLINK_REGISTRY"])
async def test_a_worker_makes_again_what_is_deleted(server, until, what):
    async with Worker(clerk(), url=server.url, linger=0, lease=1) as worker, AgentClient(server.url) as client:
        await assert_it_works(client, until)
        await delete(server.url, what)
        await assert_it_works(client, until)
        assert await until(lambda: worker.ready)


async def test_a_task_at_work_runs_once_though_its_consumer_is_deleted(server, until):
    agent, released, begun = Agent("clerk"), asyncio.Event(), []

    @agent.tool
    async def pay():
        begun.append(1)
        await released.wait()

    async with Worker(agent, url=server.url), Worker(agent, url=server.url), AgentClient(server.url) as client:
        task_id = await client.submit("clerk", Task.create_tool_call("pay"))
        await until(lambda: begun)
        await delete(server.url, "consumers")

        async def is_delivered_again():
            return (await client.mesh.queues.backlog("clerk")).delivered

        await until(is_delivered_again)
        released.set()
        assert ((await client.wait(task_id)).state, begun) == ("completed", [1])


async def test_a_worker_starts_though_its_consumer_has_lost_its_folder(server, until):
    async with Worker(clerk(), url=server.url):
        (folder,) = server.folder.glob("jetstream/*/streams/PROTOLINK_TASKS/obs/*-signals")
        shutil.rmtree(folder)
    async with Worker(clerk(), url=server.url, lease=3, linger=0), AgentClient(server.url) as client:
        await assert_it_works(client, until)


async def test_all_go_on_when_the_server_comes_back_empty(server, until):
    async with Worker(clerk(), url=server.url, linger=0), AgentClient(server.url) as client:
        await assert_it_works(client, until)
        canceled = await client.send_task("clerk", "ask")
        await client.cancel_task(canceled.id)
        server.kill()
        shutil.rmtree(server.folder / "jetstream")
        server.start()
        await assert_it_works(client, until)
        with pytest.raises(NotFoundError):
            await client.get_task(canceled.id)


@pytest.mark.parametrize(
    "lost", ["jetstream", "jetstream/$G/streams/PROTOLINK_TASKS", "jetstream/$G/streams/PROTOLINK_TASKS/msgs"]
)
async def test_new_tasks_run_after_the_server_has_lost_its_newest_writes(server, until, tmp_path, lost):
    released = asyncio.Event()
    async with Worker(clerk(released), url=server.url, lease=2), AgentClient(server.url) as client:
        await assert_it_works(client, until)
        server.process.send_signal(signal.SIGSTOP)
        shutil.copytree(server.folder / lost, tmp_path / "synced")
        server.process.send_signal(signal.SIGCONT)
        budget = Budget(max_steps=5)
        slow = [await client.submit("clerk", Task.create_infer("slow", budget=budget)) for _ in range(5)]
        for _ in range(5):
            await client.ask("clerk", "quick")
        await client.cancel_task(slow[0])
        server.process.terminate()  # so that all else is on the disk
        server.process.wait()
        shutil.rmtree(server.folder / lost)
        shutil.copytree(tmp_path / "synced", server.folder / lost)
        server.start()
        ids = [await client.submit("clerk", "slow") for _ in range(20)]
        assert (await client.cancel_task(ids.pop())).state == "canceled"
        released.set()
        assert {(await client.wait(id, timeout=30)).result for id in ids} == {"slow"}
        await assert_it_works(client, until)


async def test_a_turn_whose_journal_was_lost_holds_up_no_other(server):
    async with Worker(clerk(), url=server.url, linger=0), AgentClient(server.url) as client:
        await parked(client, (await client.send_task("clerk", Task.create_infer("ask", session_id="s"))).id)
        await drained(client)
        await delete(server.url, "PROTOLINK_JOURNAL")
        assert await client.ask("clerk", Task.create_infer("next", session_id="s"), timeout=30) == "next"


async def test_all_notice_a_registry_that_another_process_has_made_anew(server, until):
    async with Worker(clerk(), url=server.url, lease=2, linger=0), AgentClient(server.url) as client:
        await assert_it_works(client, until)
        async with await nats.connect(server.url) as link:
            config = (await link.request("$JS.API.STREAM.INFO.KV_PROTOLINK_REGISTRY")).data
            await delete(server.url, "KV_PROTOLINK_REGISTRY")
            config = json.dumps(json.loads(config)["config"]).encode()
            await link.request("$JS.API.STREAM.CREATE.KV_PROTOLINK_REGISTRY", config)
        await until(lambda: client.mesh.registry.has_card("clerk"))
        async with Worker(Agent("other"), url=server.url):

            async def sees_both():
                return len(await client.discover()) == 2

            assert await until(sees_both)


async def test_an_agent_that_was_removed_comes_back_with_its_worker(server, until):
    async with Worker(clerk(), url=server.url, lease=1), AgentClient(server.url) as client:
        await client.mesh.registry.remove("clerk")
        await client.mesh.queues.remove("clerk")
        await assert_it_works(client, until)


async def status_of(url):
    async with aiohttp.ClientSession() as http, http.get(url) as response:
        return response.status


@reloading
@pytest.mark.parametrize("fault", [PASSWORD % "another-one", DENYING % '"$JS.API.CONSUMER.MSG.NEXT.>"'])
async def test_a_worker_is_not_ready_while_it_is_refused_and_then_goes_on(tmp_path, until, fault):
    with NatsServer(tmp_path, PASSWORD % "first-one") as server:
        login = {"url": server.url, "user": "ann", "password": "first-one"}
        worker = Worker(clerk(), **login, linger=0)
        async with Health(worker, port=0) as health, worker, AgentClient(**login) as client:
            server.reload(fault)
            await until(lambda: worker.mesh.bus.faults.current)
            assert [await status_of(f"{health.address}/{path}") for path in ("readyz", "healthz")] == [503, 200]
            server.reload(PASSWORD % "first-one")
            await assert_it_works(client, until)
            assert await until(lambda: worker.ready)


@pytest.mark.parametrize(
    ("fault", "deleted", "cause"),
    [
        (PASSWORD % "another-one", None, "(?i)authorization violation"),
        (DENYING % '"$JS.API.CONSUMER.MSG.NEXT.>"', None, "(?i)deny this user publishing to .*msg.next"),
        pytest.param(
            DENYING % '"$JS.API.CONSUMER.CREATE.>"', "consumers", "consumer cannot be made again", marks=reloading
        ),
        pytest.param(
            DENYING % '"$JS.API.STREAM.CREATE.>"', "streams", "is gone, and cannot be made again", marks=reloading
        ),
    ],
    ids=["password", "pulls", "consumer", "streams"],
)
async def test_a_worker_that_stays_refused_stops_with_the_cause(tmp_path, fault, deleted, cause):
    with NatsServer(tmp_path, PASSWORD % "first-one") as server:
        url = server.url.replace("//", "//ann:first-one@")
        await (worker := Worker(clerk(), url=url, outage_timeout=0.5)).start()
        server.reload(fault)
        if deleted:
            await delete(url, deleted)
        with pytest.raises(WorkerError, match=cause):
            await asyncio.wait_for(worker.serve(), 30)


@pytest.mark.parametrize("command", ["bridge", "dashboard"])
async def test_a_command_that_stays_refused_exits_with_the_cause(tmp_path, command):
    with NatsServer(tmp_path / "nats", PASSWORD % "first-one") as server:
        url = server.url.replace("//", "//ann:first-one@")
        with Shell(tmp_path, NATS_URL=url) as shell:
            process = shell.start(command, "--port", 0, "--outage-timeout", 0.5)
            assert process.stdout.readline()
            server.reload(PASSWORD % "another-one")
            assert process.wait(30) not in (0, 1)
            assert "authorization violation" in process.stderr.read().lower()


async def test_the_doctor_finds_a_worker_that_reads_no_queue(server):
    async with Worker(clerk(), url=server.url) as worker:
        await worker._dispatchers[0].intake.close()
        (finding,) = (each for each in await diagnose(url=server.url) if each.check == "queues")
    assert (finding.status, finding.subjects) == ("problem", [worker.id])


@pytest.mark.parametrize("skew", [3600, -3600])
async def test_a_wrong_clock_changes_nobodys_state(server, monkeypatch, skew):
    async with await nats.connect(server.url) as link, Worker(clerk(), url=server.url):
        async with Worker(Agent("gone"), url=server.url):
            pass
        heartbeat = json.dumps({"lease": 1e-6, "agents": {"gone": ""}}).encode()
        await link.request("$KV.PROTOLINK_REGISTRY.replicas.dead", heartbeat)
        monkeypatch.setattr(time, "time", lambda real=time.time: real() + skew)
        async with AgentClient(server.url) as client:
            with pytest.raises(ConflictError, match="is up"):
                await client.remove_agent("clerk")
            if VERSION >= (2, 10):  # older servers do not tell their time
                assert [card.name for card in await client.discover()] == ["clerk"]
                (finding,) = (each for each in await diagnose(url=server.url) if each.check == "clock")
                assert "3,600 s" in finding.message


async def test_a_named_consumer_misses_nothing_after_the_journal_was_lost(server):
    async with Worker(clerk(), url=server.url, linger=0), AgentClient(server.url) as client:
        await client.mesh.cursors.save("audit", "1000.1")
        events = client.consume("audit")
        first = asyncio.ensure_future(anext(events))
        while not first.done():
            task = await client.send_task("clerk", "ask")
            await parked(client, task.id)
        assert first.result().type == "task.status"
        await events.aclose()
