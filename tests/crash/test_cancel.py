"""A cancel reaches every task of a tree, in whatever state and process."""

import asyncio
import time
from contextlib import suppress
from itertools import pairwise

import pytest

from protolink_bus import Agent, MockLLM, Run, Task
from protolink_bus.data.wire import Cancel
from protolink_bus.errors import ConflictError
from tests.crash.checks import assert_whole, drained, parked, requests, stored
from tests.processes import blocking_gate, gate, record


def boss():
    agent = Agent("boss")

    @agent.handler
    async def handle(task, run):
        match task.prompt.split():
            case ["wide"]:
                await asyncio.gather(*(run.call("boss", f"branch {n}") for n in range(10)))
            case ["branch", _]:
                await asyncio.gather(*(run.call("crew", Task.create_tool_call("spin")) for _ in range(9)))
            case ["mixed"]:
                tasks = [Task.create_tool_call("spin"), Task.create_tool_call("block"), "ask", "sleep"]
                await asyncio.gather(*(run.call("crew", each) for each in tasks), run.call("thinker", "go"))
            case ["think"]:
                return (await run.call("thinker", "go", check=False)).state
        return await run.step("after", record, "after")

    return agent


def crew():
    agent = Agent("crew")

    @agent.tool
    async def spin() -> None:
        record("started")
        try:
            await asyncio.Event().wait()
        finally:
            record("stopped", at=time.time())

    @agent.tool
    def block(run: Run) -> None:
        record("started")
        if run.cancellation.wait(100):
            record("stopped", reason=run.cancellation.reason)

    @agent.tool
    def stubborn() -> str:
        record("started")
        blocking_gate("stubborn")
        return record("finished")

    @agent.tool
    async def brief(seconds: float) -> None:
        await asyncio.sleep(seconds)

    @agent.handler
    async def handle(task, run):
        await (run.ask("Well?") if task.prompt == "ask" else run.sleep(86400))

    return agent


def thinker():
    return Agent("thinker", llm=MockLLM([lambda _: record("model")]), delegates=[])


async def test_cancelling_a_root_stops_its_100_descendants(client, workers, until):
    """`benchmarks/control.py` measures how soon."""
    await asyncio.gather(*(workers.start(each, lease=60) for each in (boss, crew, crew)))
    task_id = await client.submit("boss", "wide")
    await until(lambda: len(workers.effects("started")) == 90)
    began = time.time()
    await client.cancel_task(task_id)
    await until(lambda: len(workers.effects("stopped")) == 90)
    assert max(each["at"] for each in workers.effects("stopped")) - began < 10
    await drained(client)
    assert [each.state for each in await client.get_tree(task_id)] == ["canceled"] * 101
    assert_whole(await stored(client, task_id))


@pytest.mark.parametrize("linger", [0, 60], ids=["parked", "in memory"])
async def test_a_cancel_reaches_running_waiting_and_queued_tasks(client, workers, until, linger):
    (await workers.start(thinker)).kill()
    await asyncio.gather(*(workers.start(each, linger=linger) for each in (boss, crew)))
    task_id = await client.submit("boss", "mixed")
    await until(lambda: len(workers.effects("started")) == 2)
    await requests(client, task_id)
    await until(lambda: client.queue_depth("thinker"))
    history = await stored(client, task_id)
    assert (await client.cancel_task(task_id, "enough")).error == "enough"
    await until(lambda: len(workers.effects("stopped")) == 2)
    assert "enough" in [each.get("reason") for each in workers.effects("stopped")]
    assert await client.inbox() == []
    await workers.start(thinker)
    events = [each async for each in client.events(task_id)]
    assert events[: len(history)] == history
    await until(lambda: all_canceled(client, task_id, 6))
    assert not {"model", "after"} & set(workers.names())


async def all_canceled(client, task_id, count):
    """As the workers have recorded it, and not only as readers infer it."""
    return [each.payload["state"] for each in await stored(client, task_id) if each.final] == ["canceled"] * count


async def test_a_cancel_holds_while_no_worker_is_up(client, workers, until):
    async def nobody_is_up():
        return not await client.discover()

    (await workers.start(thinker)).kill()
    await workers.start(crew)
    ids = [
        await client.submit(*each)
        for each in [("crew", Task.create_tool_call("spin")), ("crew", "ask"), ("thinker", "go")]
    ]
    await requests(client)
    await until(workers.effects)
    workers.kill_all()
    await until(nobody_is_up)
    assert [(await client.cancel_task(each)).state for each in ids] == ["canceled"] * 3
    assert await client.inbox() == []
    await asyncio.gather(workers.start(crew), workers.start(thinker))
    await drained(client)
    assert [await all_canceled(client, each, 1) for each in ids] == [True] * 3
    assert workers.names() == ["started"]


async def test_a_cancel_counts_though_its_sender_died_between_its_two_writes(client, workers, until):
    await workers.start(crew)
    task_id = await client.submit("crew", Task.create_tool_call("spin"))
    await until(workers.effects)
    await client.mesh.queues.cancel("crew", Cancel(task_id))
    assert (await client.wait(task_id)).state == "canceled"


async def test_a_parent_goes_on_when_its_child_is_cancelled_on_an_agent_that_is_down(client, workers, until):
    (await workers.start(thinker)).kill()
    await workers.start(boss, linger=0)
    task_id = await client.submit("boss", "think")
    await parked(client, task_id)
    await client.cancel_task((await client.get_tree(task_id))[1].id)
    assert (await client.wait(task_id)).result == "canceled"


async def test_a_sync_tool_that_outlasts_the_limit_may_have_happened_and_changes_nothing(client, workers, until):
    await workers.start(crew, cleanup_timeout=0.3)
    task_id = await client.submit("crew", Task.create_tool_call("stubborn", session_id="s"))
    await until(workers.effects)
    await client.cancel_task(task_id)
    task = await client.wait(task_id)
    assert (task.state, [each.name for each in task.may_have_happened]) == ("canceled", ["stubborn"])
    await client.ask("crew", Task.create_tool_call("brief", {"seconds": 0}, session_id="s"))  # it holds no turn
    events = await stored(client, task_id)
    workers.open("stubborn")
    await until(lambda: workers.effects("finished"))
    await client.ask("crew", Task.create_tool_call("brief", {"seconds": 0}))
    assert await stored(client, task_id) == events
    assert await client.inbox() == []


async def test_exactly_one_final_state_wins(client, workers):
    async def race(n):
        task_id = await client.submit("crew", Task.create_tool_call("brief", {"seconds": 0.02}))
        await asyncio.sleep(n * 0.002)
        with suppress(ConflictError):
            return task_id, (await client.cancel_task(task_id)).state
        return task_id, "completed"

    await asyncio.gather(*(workers.start(crew, lease=60) for _ in range(2)))
    told = [await race(n) for n in range(30)]
    await drained(client)
    for task_id, state in told:
        assert_whole(events := await stored(client, task_id))
        assert events[-1].payload["state"] == state


class Dawdler(MockLLM):
    """It streams a word that is new each time, and goes on streaming dots until its gate opens."""

    async def generate(self, request, on_token):
        on_token(word := record("model"))
        opened = asyncio.create_task(gate("model"))
        while not (await asyncio.wait([opened], timeout=0.02))[0]:
            on_token(".")
        reply = await super().generate(request, None)
        reply.message.content = word
        return reply


def talker():
    return Agent("talker", llm=Dawdler(), delegates=[])


async def test_text_already_streamed_stays_marked_partial(client, workers):
    await workers.start(talker)
    task_id = await client.submit("talker", "go")
    async for event in client.events(task_id):
        if event.type == "llm.stream":
            task = await client.cancel_task(task_id)
    (artifact,) = task.artifacts
    assert (artifact.kind, task.result) == ("partial", None)
    assert artifact.parts[0].content.rstrip(".") == workers.effects()[0]["mark"]


async def test_tokens_tell_their_attempt_and_the_stored_reply_replaces_them(client, workers):
    worker = await workers.start(talker)
    task_id, deltas = await client.submit("talker", "go"), {}
    async for event in client.events(task_id):
        if event.type == "llm.stream":
            deltas.setdefault(event.payload["attempt"], []).append(event.payload)
            if len(deltas) == 2:
                workers.open("model")
            elif worker.exit_code is None:
                worker.kill()
                await workers.start(talker)
    for attempt in deltas.values():
        assert all(a["offset"] + len(a["text"]) == b["offset"] for a, b in pairwise(attempt))
    _, second = workers.effects()
    assert (await client.get_task(task_id)).result == second["mark"]
