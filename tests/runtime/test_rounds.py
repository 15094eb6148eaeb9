"""`run.continue_as_new`."""

import asyncio
import logging
from contextlib import suppress

import pytest

from protolink_bus import Agent, Budget, MockLLM, Task
from protolink_bus.engine import journal
from protolink_bus.errors import UsageError
from protolink_bus.rehearsal import check_waiting_tasks, replay
from tests.crash.checks import assert_whole, parked, requests, stored, types


class Counter:
    """Pays once in each of so many rounds, and asks in the last."""

    def __init__(self, rounds=3, fails_in=None):
        self.agent, self.keys, self.runs, self.fails_in = Agent("a"), [], [], fails_in

        @self.agent.handler
        async def handle(task, run):
            self.runs.append(round := int(task.prompt))
            await run.step("pay", lambda: self.keys.append(run.idempotency_key))
            await run.step("check", lambda: 1 / (round != self.fails_in), idempotent=True)
            run.artifact(round, "round")
            await run.state.task.update("total", lambda total: total + 1, default=0)
            if round < rounds:
                await run.continue_as_new(str(round + 1))
            return [await run.ask("Enough?"), await run.state.task.get("total")]


@pytest.mark.parametrize("rounds", [3, 40])
async def test_a_task_goes_on_through_its_rounds_and_replays_only_the_last(serve, client, settings, rounds):
    boss, counter = Agent("boss"), Counter(rounds)
    boss.handler(lambda task, run: run.call("a", "1"))
    await serve(boss, counter.agent, linger=0)
    (request,) = await requests(client, root := await client.submit("boss", "go"))
    await parked(client, request.task_id)
    assert await check_waiting_tasks(Counter(rounds).agent, **settings) == []
    assert len((await client.mesh.journals.current_round(request.task_id, "a")).events) < 25
    await client.reply(request.id, "yes")
    assert (await client.wait(root)).result == ["yes", rounds]
    child = await client.get_task(request.task_id)
    assert (child.prompt, child.usage.steps) == ("1", 2 * rounds)
    assert [each.parts[0].content for each in child.artifacts if each.name] == list(range(1, rounds + 1))
    assert (counter.runs, len(set(counter.keys))) == ([*range(1, rounds + 1), rounds], rounds)
    assert_whole(events := await stored(client, root))
    assert [each.result for each in await replay(events, Counter(rounds).agent)] == [["yes", rounds]]
    assert not await client.mesh.bus.subjects(
        client.mesh.subjects.records_stream, f"{client.mesh.subjects.prefix}.inbox.>"
    )


async def test_the_budget_and_the_turn_go_on(serve, client):
    await serve((counter := Counter()).agent, linger=0)
    spent = await client.send_task("a", Task.create_infer("1", budget=Budget(max_steps=3)))
    assert (spent.failure.code, counter.runs) == ("budget_exceeded", [1, 2])
    counter.runs.clear()
    first, second = [await client.submit("a", Task.create_infer(n, session_id="s")) for n in "13"]
    await requests(client, first)
    await parked(client, second)
    assert counter.runs == [1, 2, 3]
    await client.reply(first, "yes")
    assert (await client.wait(second)).requests


@pytest.mark.parametrize("where", ["beside", "not yet begun", "inside"])
async def test_it_is_refused_while_a_step_is_open(serve, client, where):
    agent = Agent("a")

    @agent.handler
    async def handle(task, run):
        other = asyncio.create_task(run.sleep(3600))
        if where == "beside":
            await run.step("first", str)
        try:
            if where == "inside":
                other.cancel()
                await run.step("outer", run.continue_as_new, "again")
            await run.continue_as_new("again")
        except UsageError as error:
            other.cancel()
            return f"{await run.ask('Seen?')} {error}"

    await serve(agent, linger=0)
    task = await client.send_task("a", "go")
    await parked(client, task.id)
    await client.reply(task.id, "yes")
    name = "outer" if where == "inside" else "sleep"
    assert f"yes continue_as_new is refused while the step {name!r} is open" in (await client.wait(task.id)).result


async def test_what_was_given_up_is_not_forgotten(serve, client):
    agent, child, begun = Agent("a"), Agent("child"), asyncio.Event()
    child.handler(lambda task, run: run.ask("Well?"))

    async def pay():
        begun.set()
        await asyncio.Event().wait()

    @agent.handler
    async def handle(task, run):
        if task.prompt == "3":
            return "done"
        if task.prompt == "1":
            work = asyncio.gather(run.step("pay", pay), run.call("child", "go"))
            await run.step("watch", begun.wait, idempotent=True)
            with suppress(TimeoutError):
                await run.wait_for(work, 0.2)
        await run.continue_as_new(str(int(task.prompt) + 1))
        return None

    await serve(agent, child)
    task = await client.send_task("a", "1")
    task = await client.wait(task.id, until_end=True)
    assert (task.result, [each.name for each in task.may_have_happened]) == ("done", ["pay"])
    assert (await client.get_tree(task.id))[1].state == "canceled"


@pytest.mark.parametrize("through", ["step", "child"])
async def test_what_an_earlier_round_gave_up_is_not_repeated_unasked(serve, client, through):
    agent, bank, payments, begun = Agent("a"), Agent("bank"), [], asyncio.Event()

    @bank.tool
    async def pay():
        payments.append(1)
        begun.set()
        if len(payments) == 1:
            await asyncio.Event().wait()

    @agent.handler
    async def handle(task, run):
        work = run.step("pay", pay) if through == "step" else run.call("bank", Task.create_tool_call("pay"))
        if task.prompt == "1":
            work = asyncio.ensure_future(work)
            await run.step("watch", begun.wait, idempotent=True)
            work.cancel()
        else:
            await work
        return "done" if task.prompt == "3" else await run.continue_as_new(str(int(task.prompt) + 1))

    await serve(agent, bank, linger=0)
    (request,) = (await client.send_task("a", "1")).requests
    assert (request.kind, "earlier round" in request.reason, payments) == ("approval", True, [1])
    await parked(client, request.task_id)
    await client.approve(request.id)
    assert ((await client.wait(request.task_id)).result, payments) == ("done", [1, 1, 1])


async def test_on_abort_gets_the_results_of_every_round(serve, client):
    agent, seen = Agent("a"), []
    agent.on_abort(lambda task_id, results: seen.append(results))

    @agent.handler
    async def handle(task, run):
        await run.step(f"reserve {task.prompt}", str, task.prompt)
        return await (run.continue_as_new("car") if task.prompt == "room" else run.ask("Well?"))

    await serve(agent, linger=0)
    await client.cancel_task((await client.send_task("a", "room")).id)
    assert seen == [{"reserve room": "room", "reserve car": "car"}]


async def test_a_cancel_ends_a_task_that_never_stops_continuing(serve, client, until):
    await serve((counter := Counter(10**9)).agent)
    task_id = await client.submit("a", "1")
    await until(lambda: len(counter.runs) > 5)
    assert (await client.cancel_task(task_id)).state == "canceled"
    assert_whole([event async for event in client.events(task_id)])


async def test_a_retry_begins_in_the_round_that_went_wrong(serve, client):
    await serve((counter := Counter(4, fails_in=3)).agent, linger=0)
    failed = await client.wait(await client.retry((await client.send_task("a", "1")).id))
    counter.fails_in = None
    await requests(client, again := await client.retry(failed.id))
    await client.reply(again, "yes")
    task = await client.wait(again)
    assert (task.result, len(counter.keys), counter.runs[:6]) == (["yes", 4], 4, [1, 2, 3, 3, 3, 4])
    assert [each.parts[0].content for each in task.artifacts if each.name] == [1, 2, 3, 4]
    (request,) = await requests(client, await client.retry(again, from_step="pay"))
    assert request.action.name == "pay"


async def test_a_conversation_keeps_the_turns_of_every_round(serve, client):
    agent = Agent("a", llm=MockLLM([lambda seen: f"{len(seen)} messages"]), delegates=[])

    @agent.handler
    async def handle(task, run):
        answer = await run.infer("Hello")
        return answer if task.prompt == "last" else await run.continue_as_new("last")

    await serve(agent)
    assert await client.ask("a", Task.create_infer("first", session_id="s")) == "4 messages"
    assert len(await client.export_conversation("a", "s")) == 2


async def test_a_long_round_is_warned_of_once(serve, client, monkeypatch, caplog):
    monkeypatch.setattr(journal, "LONG", 150)
    agent = Agent("a")

    @agent.handler
    async def handle(task, run):
        for number in range(int(task.prompt)):
            await run.step("count", asyncio.sleep, 0, number)
        if task.prompt != "40":
            await run.continue_as_new({"120": "45", "45": "40"}[task.prompt])

    await serve(agent)
    with caplog.at_level(logging.WARNING):
        task = await client.send_task("a", "120")
    assert ((await types(client, task.id)).count("journal.long"), caplog.text.count("continue_as_new")) == (1, 1)
