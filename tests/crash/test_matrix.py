"""`kill -9` just before and just after every commit of a run. A restarted worker must bring each to the same end."""

import asyncio
import signal
import uuid
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from protolink_bus import Agent, AgentClient, Budget, CapabilityPolicy, MockLLM, Task
from protolink_bus.errors import ConflictError, NotFoundError
from tests.crash.checks import assert_whole, drained, parked, requests, stored
from tests.crash.faults import Crash
from tests.processes import Workers, record

AT_ONCE = 16
RESULTS = ("action.completed", "llm.call.completed")


def agents():
    """Effects whose names begin with "pay" are not idempotent."""

    def think(messages):
        if not any("pay#" in message.content for message in messages):
            return {"type": "tool_call", "tool": "pay", "args": {"note": record("model 1")}}
        return f"{record('model 2')} {messages[-1].content}"

    boss = Agent("boss")
    clerk = Agent("clerk", llm=MockLLM([think]), delegates=[])
    bank = Agent("bank", policy=CapabilityPolicy({"money": "require_approval"}))

    def converse(messages):
        if messages[-1].content == "refund":
            return {"type": "tool_call", "tool": "refund", "args": {}}
        return " ".join(each.content for each in messages if each.content in ("refund", "hello"))

    chat = Agent("chat", llm=MockLLM([converse]), policy=bank.policy, delegates=[])

    @clerk.tool
    async def pay(note: str) -> str:
        return record("pay")

    @chat.tool(capabilities=["money"])
    @bank.tool(capabilities=["money"])
    async def refund() -> str:
        return record("pay back")

    async def effect(name):
        return record(name)

    @boss.handler
    async def handle(task, run):
        match task.prompt.split():
            case ["delegate"]:
                loaded = await run.step("load", effect, "load", idempotent=True)
                return f"{loaded} {(await run.call('clerk', 'Pay.')).result}"
            case ["refund"]:
                return (await run.call("bank", Task.create_tool_call("refund"))).result
            case ["nap"]:
                began = run.now()
                await run.sleep(0.3)
                return [(run.now() - began).total_seconds(), await run.ask("Well?")]
            case ["spend"]:
                for n in range(3):
                    await run.step("spend", effect, f"load {n}", idempotent=True)
            case ["count"]:
                scopes = run.state.tools, run.state.flow
                return [await scope.update("visits", lambda n: n + 1, default=0) for scope in scopes]
            case ["hold"]:
                try:
                    await run.step("hold", effect, "load room", idempotent=True)
                    await run.ask("Well?")
                finally:
                    await run.step("release", effect, "load release", idempotent=True)
                    await run.state.tools.update("released", lambda n: n + 1, default=0)
                    await run.step("refund", effect, "pay back")
            case ["round", number]:
                await run.step("load", effect, f"load {number}", idempotent=True)
                total = await run.state.task.update("total", lambda n: n + 1, default=0)
                if number == "2":
                    await run.step("pay", effect, "pay")
                if number != "3":
                    await run.continue_as_new(f"round {int(number) + 1}")
                return total
            case ["released"]:
                return await run.state.tools.get("released")
            case ["turn", name]:
                if name == "a":
                    await run.ask("Well?")
                return await run.step("turn", effect, f"load {name}", idempotent=True)
        return None

    return [boss, clerk, bank, chat]


async def finish(client, workers, task_id):
    """Play the operator until the task ends, settling unknown outcomes by the outside record."""
    while not (task := await client.wait(task_id)).state.ended:
        for request in task.requests:
            if request.kind == "approval":
                await client.approve(request.id)
            elif request.kind == "question":
                await client.reply(request.id, "yes")
            elif paid := [each["mark"] for each in workers.effects() if each["name"].startswith("pay")]:
                await client.settle(request.id, result=paid[0])
            else:
                await client.settle(request.id, retry=True)
    return task


def last_marks(workers):
    return {each["name"]: each["mark"] for each in workers.effects()}


async def delegation(client, workers):
    task = await finish(client, workers, await client.submit("boss", "delegate"))
    marks = last_marks(workers)
    assert list(marks) == ["load", "model 1", "pay", "model 2"]
    assert all(marks[name] in task.result for name in ("load", "pay", "model 2"))
    assert len(await client.get_tree(task.id)) == 2


async def approval(client, workers):
    task_id = await client.submit("boss", "refund")
    (request,) = await requests(client, task_id)
    assert workers.effects() == []
    await client.approve(request.id)
    assert (await finish(client, workers, task_id)).result == last_marks(workers)["pay back"]
    counts = Counter(event.type for event in await stored(client, task_id))
    assert (counts["approval.required"], counts["approval.decided"]) == (1, 1)


async def timer_and_question(client, workers):
    task = await finish(client, workers, await client.submit("boss", "nap"))
    assert task.result[0] >= 0.3 and task.result[1] == "yes"
    counts = Counter(event.type for event in await stored(client, task.id))
    assert [counts[each] for each in ("timer.started", "timer.fired", "question.asked")] == [1, 1, 1]


async def budget(client, workers):
    task_id = await client.submit("boss", Task.create_infer("spend", budget=Budget(max_steps=2)))
    assert (await finish(client, workers, task_id)).failure.code == "budget_exceeded"
    assert list(last_marks(workers)) == ["load 0", "load 1"]


async def turns(client, workers):
    first, second = [await client.submit("boss", Task.create_infer(f"turn {each}", session_id="s")) for each in "ab"]
    await parked(client, second)
    await finish(client, workers, first)
    assert (await finish(client, workers, second)).state == "completed"
    assert workers.names() == sorted(workers.names()) and list(last_marks(workers)) == ["load a", "load b"]


async def cancel(client, workers):
    task_id = await client.submit("boss", "refund")
    (request,) = await requests(client, task_id)
    await client.cancel_task(task_id)
    with pytest.raises((NotFoundError, ConflictError)):
        await client.approve(request.id)
    await drained(client)
    assert [each.state for each in await client.get_tree(task_id)] == ["canceled"] * 2
    assert workers.effects() == []


async def clean_up(client, workers):
    await requests(client, task_id := await client.submit("boss", "hold"))
    await parked(client, task_id)
    await client.cancel_task(task_id)
    await drained(client)
    task = await client.get_task(task_id)
    assert task.state == "canceled" and await client.ask("boss", "released") == 1
    assert "load release" in workers.names()
    assert "pay back" in workers.names() or [each.name for each in task.may_have_happened] == ["refund"]


async def conversation(client, workers):
    ids = [await client.submit("chat", Task.create_infer(each, session_id="s")) for each in ("refund", "hello")]
    await requests(client, ids[0])
    await client.cancel_task(ids[0])
    assert (await client.wait(ids[1])).result == "refund hello"
    await drained(client)
    turns = await client.export_conversation("chat", "s")
    assert [turn.task_id for turn in turns] == ids
    _, call, result, _ = turns[0].messages
    assert result.call_id == call.tool_calls[0].id


async def state(client, workers):
    assert [await client.ask("boss", "count") for _ in range(2)] == [[1, 1], [2, 1]]


async def rounds(client, workers):
    task = await finish(client, workers, await client.submit("boss", "round 1"))
    assert (task.result, list(last_marks(workers))) == (3, ["load 1", "load 2", "pay", "load 3"])
    assert [each.payload["round"] for each in await stored(client, task.id) if each.type == "task.continued"] == [1, 2]


@asynccontextmanager
async def restarting(client, workers, victim):
    """Start a successor when the victim dies. Gives the results that were stored by then, and the count of effects."""
    at_death = {"results": "", "effects": 0}

    async def restart():
        assert await victim.exited() == -signal.SIGKILL
        events = [each async for each in client.stored_events(follow=False)]
        at_death["results"] = repr([each.payload for each in events if each.type in RESULTS])
        at_death["effects"] = len(workers.effects())
        await workers.start(agents)

    async with asyncio.TaskGroup() as group:
        supervisor = group.create_task(restart())
        yield at_death
        supervisor.cancel()


async def play(scenario, crash, url, folder, linger):
    """Run the scenario in a mesh of its own. Gives the victim's commits, and whether it died."""
    mesh = {"url": url, "namespace": uuid.uuid4().hex[:12]}
    async with AsyncExitStack() as stack:
        workers = stack.enter_context(Workers(folder / mesh["namespace"], lease=0.5, linger=linger, **mesh))
        commits = workers.folder / "commits"
        try:
            client = await stack.enter_async_context(AgentClient(**mesh))
            victim = await workers.start(agents, crash)
            async with asyncio.timeout(90), restarting(client, workers, victim) as at_death:
                await scenario(client, workers)
                await drained(client)
            before, after = workers.effects()[: at_death["effects"]], workers.effects()[at_death["effects"] :]
            recorded = {each["name"] for each in before if each["mark"] in at_death["results"]}
            assert not recorded & {each["name"] for each in after}, "a recorded call ran again"
            assert sum(name.startswith("pay") for name in workers.names()) <= 1
            assert_whole([each async for each in client.stored_events(follow=False)])
            assert await client.inbox() == []
        except BaseException as error:
            error.add_note(f"Killed {crash.side} commit {crash.number}: {commits.exists() and commits.read_text()}")
            raise
        return commits.read_text().splitlines(), victim.exit_code is not None


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("scenario", "linger", "points"),
    [
        (delegation, 30, ["queue submit", "llm.call.started", "llm.call.completed", "action.started", "ack"]),
        (approval, 0, ["inbox", "approval.required", "approval.decided", "released", "queue wake", "delete"]),
        (timer_and_question, 0, ["timer.started", "queue wake", "nak", "timer.fired", "question.answered"]),
        (budget, 30, ["ledger", "budget.exceeded"]),
        (turns, 0, ["turns", "delete", "queue wake"]),
        (cancel, 0, ["queue cancel", "task.status"]),
        (clean_up, 0, ["task.canceling", "action.started", "storage", "action.completed"]),
        (conversation, 0, ["storage", "turns", "llm.call.completed"]),
        (state, 30, ["storage", "step.recorded", "step.completed"]),
        (rounds, 30, ["task.continued", "task.resumed", "storage", "ack"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
async def test_a_crash_at_any_commit_changes_nothing(server, tmp_path, scenario, linger, points):
    room, hit = asyncio.Semaphore(AT_ONCE), {"before": [], "after": []}

    async def crash_at(number, side, named=""):
        async with room:
            commits, died = await play(scenario, Crash(number, side, named), server.url, tmp_path, linger)
        hit[side] += commits[-1:] if died else []

    def missed():
        return [(side, point) for side in hit for point in points if not any(point in each for each in hit[side])]

    commits, _ = await play(scenario, Crash(), server.url, tmp_path, linger)
    async with asyncio.TaskGroup() as group:
        for number in range(1, len(commits) + 1):
            for side in hit:
                group.create_task(crash_at(number, side))
    # Events are batched a little differently from run to run, so a number does not always name the same commit.
    for _ in range(10):
        await asyncio.gather(*(crash_at(1, side, point) for side, point in missed()))
    assert missed() == []
