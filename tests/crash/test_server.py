"""The server is killed, is full, or is not what the client hoped for."""

import asyncio
import time

import pytest

from protolink_bus import Agent, AgentClient, CapabilityPolicy, Task, Worker
from protolink_bus.errors import BusUnavailableError, ConflictError, StoreFullError, TooLargeError
from tests.crash.checks import assert_whole, drained, parked, requests, stored
from tests.nats_server import NatsServer, free_port
from tests.processes import gate, record


@pytest.fixture
def settings(server):
    return {"url": server.url}


def shop():
    agent = Agent("shop")

    @agent.tool
    async def sell(item: str) -> str:
        record(item)
        await gate("till")
        return item

    @agent.tool(idempotent=True)
    async def echo(text: str) -> str:
        return text

    @agent.handler
    async def order(task, run):
        return [await run.tool("sell", item=f"{task.prompt} {n}") for n in range(3)]

    return agent


def sale(item, **options):
    return Task.create_tool_call("sell", {"item": item}, **options)


async def test_a_server_restart_loses_nothing(server, client, workers, until):
    """Some tasks have ended, some run and the rest are queued."""
    await workers.start(shop, max_concurrency=3, lease=10)
    ended = await client.send_task("shop", Task.create_tool_call("echo", {"text": "hi"}))
    ids = [await client.submit("shop", sale(str(n))) for n in range(10)]
    await until(lambda: len(workers.effects()) == 3)
    server.kill()
    workers.open("till")
    server.start()
    assert [(await client.wait(each)).result for each in ids] == list("0123456789")
    assert sorted(workers.names()) == list("0123456789")
    assert (await client.get_task(ended.id)).result == "hi"


async def test_restarts_in_full_flow_repeat_no_effect_and_leave_no_gap(server, client, workers, until):
    async def order(n):
        task_id = await client.submit("shop", f"order {n}")
        return [each async for each in client.events(task_id)], await client.wait(task_id)

    workers.open("till")
    await workers.start(shop, max_concurrency=4, lease=2)
    orders = asyncio.gather(*(order(n) for n in range(40)))
    for count in (10, 50, 90):
        await until(lambda: len(workers.effects()) >= count)  # noqa: B023
        server.restart()
    for events, task in await orders:
        assert task.state == "completed"
        assert_whole(events)
    assert len(workers.names()) == len(set(workers.names())) == 120


async def test_a_repeated_submit_runs_once_also_after_a_restart(server, client, workers):
    workers.open("till")
    await workers.start(shop)
    await asyncio.gather(*(client.send_task("shop", sale("tea", id="order-1")) for _ in range(5)))
    await drained(client)
    server.restart()  # it forgets the ids of the messages that were acknowledged
    assert await client.ask("shop", sale("tea", id="order-1")) == "tea"
    with pytest.raises(ConflictError, match="another agent or content"):
        await client.submit("shop", sale("rum", id="order-1"))
    await drained(client)
    assert workers.names() == ["tea"]


async def test_a_queued_task_is_found_and_keeps_its_id(server, client, workers):
    (await workers.start(shop)).kill()
    await client.submit("shop", sale("tea", id="order-1"))
    server.restart()
    assert (await client.get_task("order-1")).state == "submitted"
    with pytest.raises(ConflictError):
        await client.submit("shop", sale("rum", id="order-1"))
    await client.submit("shop", sale("tea", id="order-1"))
    workers.open("till")
    await workers.start(shop)
    assert (await client.wait("order-1")).result == "tea"
    await drained(client)
    assert workers.names() == ["tea"]


def relay(name, callee, task=None):
    agent = Agent(name)

    @agent.handler
    async def handle(_, run):
        return (await run.call(callee, task or "go")).result

    return agent


def root():
    return relay("root", "child")


def child():
    return relay("child", "grandchild", Task.create_tool_call("refund"))


def grandchild():
    agent = Agent("grandchild", policy=CapabilityPolicy({"money": "require_approval"}))

    @agent.tool(capabilities=["money"])
    def refund() -> str:
        return record("refund")

    return agent


@pytest.mark.parametrize("linger", [0, 60], ids=["parked", "in memory"])
async def test_a_grandchilds_approval_survives_a_restart_of_everything(server, client, workers, linger):
    async def start():
        await asyncio.gather(*(workers.start(each, linger=linger) for each in (root, child, grandchild)))

    await start()
    task = await client.send_task("root", "go")
    assert task.state == "input-required"
    workers.kill_all()
    server.restart()
    await start()
    async with AgentClient(server.url) as approver:
        assert await approver.approvals(task.id) == task.requests
        await approver.approve(task.requests[0].id)
        result = (await approver.wait(task.id)).result
    assert [each["mark"] for each in workers.effects()] == [result]


def sleeper():
    agent = Agent("sleeper")

    @agent.handler
    async def handle(task, run):
        began = run.now()
        await run.sleep(2)
        return (run.now() - began).total_seconds()

    return agent


async def test_a_timer_survives_a_restart_and_is_not_early(server, client, workers):
    await workers.start(sleeper, linger=0)
    task_id = await client.submit("sleeper", "go")
    await parked(client, task_id)
    workers.kill_all()
    server.restart()
    await workers.start(sleeper, linger=0)
    assert (await client.wait(task_id)).result >= 2


def curious():
    agent = Agent("curious")

    @agent.handler
    async def handle(task, run):
        return [await run.ask(f"Question {n}?") for n in range(3)]

    return agent


async def test_a_reader_who_is_late_or_cut_off_gets_every_event_once(server, client, workers):
    async def read(**options):
        return [each async for each in client.events(task_id, **options)]

    await workers.start(curious, linger=0)
    task_id = await client.submit("curious", "go")
    following = asyncio.create_task(read())
    for n in range(3):
        (question,) = await requests(client, task_id)
        server.restart()
        await client.reply(question.id, n)
    events = await following
    assert_whole(events)
    assert await read() == events == await stored(client, task_id)
    for seen, event in enumerate(events, 1):
        assert await read(after=event.cursor) == events[seen:]


async def test_a_full_store_refuses_new_work_and_drops_nothing(tmp_path, workers):
    with NatsServer(tmp_path / "small", "jetstream { max_file_store: 4MB }") as small:
        (await workers.start(shop, url=small.url)).kill()
        async with AgentClient(small.url) as client:
            accepted = []
            with pytest.raises(StoreFullError, match="no room"):
                for _ in range(100):
                    accepted.append(await client.submit("shop", Task.create_tool_call("echo", {"text": "x" * 100_000})))
            assert len(accepted) > 10
            (small.folder / "nats.conf").write_text("\n")
            small.restart()
            await workers.start(shop, url=small.url)
            assert {(await client.wait(each)).state for each in accepted} == {"completed"}
            assert len(await client.list_tasks(limit=None)) == len(accepted)


@pytest.mark.parametrize("size", [5_000_000, 64 * 2**20], ids=["5 MB", "64 MiB"])
async def test_a_large_argument_round_trips(client, workers, size):
    await workers.start(shop, lease=60)
    text = "0123456789abcdef" * (size // 16)
    same = await client.ask("shop", Task.create_tool_call("echo", {"text": text})) == text
    assert same  # compared apart, or a failure would print it


async def test_a_task_past_the_size_limit_is_refused_whole(client, workers):
    await workers.start(shop)
    with pytest.raises(TooLargeError, match="limit is 100 MiB"):
        await client.submit("shop", Task.create_tool_call("echo", {"text": "x" * (101 * 2**20)}))
    assert await client.list_tasks() == []
    assert await client.ask("shop", Task.create_tool_call("echo", {"text": "hi"})) == "hi"


OPENERS = pytest.mark.parametrize("open", [AgentClient, lambda url: Worker(shop(), url=url)], ids=["client", "worker"])


async def refusal(opener):
    began = time.monotonic()
    with pytest.raises(BusUnavailableError) as caught:
        async with opener:
            pass
    assert time.monotonic() - began < 3
    return str(caught.value)


@OPENERS
async def test_a_dead_url_fails_within_3_seconds(open):
    port = free_port()
    message = await refusal(open(f"nats://ann:secret@127.0.0.1:{port}"))
    assert f"127.0.0.1:{port}" in message and "secret" not in message


async def test_a_port_that_never_answers_fails_within_3_seconds():
    held = []
    async with await asyncio.start_server(lambda _, writer: held.append(writer), "127.0.0.1", 0) as mute:
        assert "Cannot connect" in await refusal(AgentClient(f"nats://127.0.0.1:{mute.sockets[0].getsockname()[1]}"))
        for writer in held:
            writer.close()


@OPENERS
async def test_a_server_without_jetstream_fails_within_3_seconds(tmp_path, open):
    with NatsServer(tmp_path / "plain", jetstream=False) as plain:
        assert "has no JetStream" in await refusal(open(plain.url))
