import asyncio
import json

import pytest
from pydantic import BaseModel

from protolink_bus import Agent, BlockingClient, InMemoryEventSink, MockLLM, Run, Task
from protolink_bus.errors import ConflictError, NotFoundError, TaskFailedError, UsageError, WaitTimeoutError


def echo_agent(calls=None):
    agent = Agent("echo", "Echoes.")

    @agent.tool
    def echo(text: str) -> str:
        if calls is not None:
            calls.append(text)
        return text

    return agent


def say(text, **options):
    return Task.create_tool_call("echo", {"text": text}, **options)


async def test_a_tool_call_is_stored_and_answered(client, serve, until):
    sink = InMemoryEventSink()
    await serve(echo_agent(), sinks=[sink])
    task = await client.send_task("echo", say("hé"))
    assert (task.state, task.result, task.get_last_part_content(), task.error) == ("completed", "hé", "hé", None)
    assert await client.get_task(task.id) == task
    events = [event async for event in client.events(task.id)]
    assert [event.sequence for event in events] == list(range(1, len(events) + 1))
    assert [event.type for event in events][2:] == [
        *("action.requested", "action.started", "action.completed", "task.artifact", "task.status")
    ]
    assert [event async for event in client.events(task.id, after=events[2].cursor)] == events[3:]
    await until(lambda: len(sink.events) == len(events))
    assert [(row.id, row.state, row.title) for row in await client.list_tasks()] == [(task.id, "completed", "echo()")]


async def test_mistakes_are_named(client, serve):
    await serve(echo_agent())
    with pytest.raises(NotFoundError, match="Did you mean 'echo'"):
        await client.submit("ecko", "Hi")
    with pytest.raises(NotFoundError, match="no task"):
        await client.get_task("* >")
    with pytest.raises(UsageError, match="cannot be stored as JSON"):
        await client.submit("echo", say(object()))
    with pytest.raises(UsageError, match="nested more than 200 deep"):
        await client.submit("echo", say(json.loads("[" * 300 + "]" * 300)))
    assert await client.ask("echo", say('\\"[{' * 300)) == '\\"[{' * 300
    assert "text: Input should be a valid string" in (await client.send_task("echo", say(1))).error
    assert "Did you mean 'echo'" in (await client.send_task("echo", Task.create_tool_call("eco"))).error
    assert (await client.send_task("echo", "Hi")).state == "rejected"


@pytest.mark.parametrize("id", ["", "order 1.*>é"])
async def test_the_same_id_is_the_same_task(client, serve, id):
    await serve(echo_agent(calls := []))
    task = say("a", id=id)
    results = await asyncio.gather(*(client.ask("echo", task) for _ in range(5)))
    assert [*results, await client.ask("echo", say("a", id=task.id))] == ["a"] * 6
    with pytest.raises(ConflictError, match="another agent or content"):
        await client.submit("echo", say("b", id=task.id))
    assert calls == ["a"]


async def test_a_task_waits_for_an_agent_that_is_down(client, serve):
    await (await serve(echo_agent())).stop()
    task_id = await client.submit("echo", say("later"))
    assert "No worker is up" in (await client.get_task(task_id)).status_message
    assert [row.state for row in await client.list_tasks()] == ["submitted"]
    assert await client.discover() == []
    await serve(echo_agent())
    assert (await client.wait(task_id)).result == "later"


async def test_a_cancel_that_stops_waiting_gives_the_task_as_it_is_then(client, serve, monkeypatch):
    await (await serve(echo_agent())).stop()
    task_id = await client.submit("echo", say("never"))

    async def too_late(*args, **kwargs):
        raise WaitTimeoutError

    monkeypatch.setattr(client, "wait", too_late)
    assert (await client.cancel_task(task_id)).state == "canceled"


async def test_a_large_argument_round_trips(client, serve):
    await serve(echo_agent())
    text = "0123456789" * 500_000
    assert await client.ask("echo", say(text)) == text


async def test_a_model_delegates_and_hears_of_errors(client, serve):
    call = {"type": "agent_call", "agent": "echo", "action": "tool_call", "tool": "echo"}
    replies = [json.dumps({**call, "args": {}}), json.dumps({**call, "args": {"text": "pong"}}), "All done now."]
    await serve(Agent("boss", llm=(llm := MockLLM(replies))), echo_agent())
    task_id = await client.submit("boss", "Ping")
    events = [event async for event in client.events(task_id)]
    assert (await client.get_task(task_id)).result == "All done now."
    assert "Echoes." in llm.calls[0][0].content
    assert "text: Field required" in repr(llm.calls[1])
    assert "pong" in llm.calls[2][-1].content
    assert [each.state for each in await client.get_tree(task_id)] == ["completed", "failed", "completed"]
    assert len({event.task_id for event in events}) == 3


@pytest.mark.parametrize("linger", [0, 5])
async def test_delegation_in_a_circle_needs_one_slot_each(client, serve, linger):
    a, b = Agent("a"), Agent("b")

    @a.handler
    async def first(task, run):
        return "bottom" if task.prompt == "again" else "a " + (await run.call("b", "go")).result

    @b.handler
    async def second(task, run):
        return "b " + (await run.call("a", "again")).result

    await serve(a, b, max_concurrency=1, linger=linger)
    assert await client.ask("a", Task.create_infer("start", session_id="s")) == "a b bottom"


class Row(BaseModel):
    n: int


async def test_a_resume_sees_the_same_values_errors_and_order(client, serve):
    agent, effects, seen = Agent("steps"), [], []

    async def load(n) -> list[Row]:
        effects.append(n)
        await asyncio.sleep(0.02 * (3 - n))
        return [Row(n=n)]

    def fail():
        effects.append("fail")
        raise KeyError("gone")

    @agent.handler
    async def handle(task: Task, run: Run):
        async def branch(n):
            return await run.step("load", load, n), run.uuid(), run.now()

        values = await asyncio.gather(*map(branch, range(3)))
        try:
            await run.step("fail", fail)
        except KeyError as error:
            seen.append((values, error.args))
        await run.sleep(0.3)
        return values[0][0][0].n

    await serve(agent, linger=0)
    assert await client.ask("steps", "go") == 0
    assert effects == [0, 1, 2, "fail"]
    assert len(seen) == 2
    assert seen[0] == seen[1]


async def test_a_failed_child_raises_in_its_parent(client, serve):
    parent = Agent("parent", delegates=["echo"])

    @parent.handler
    async def handle(task, run):
        return await run.call(task.prompt, say(1))

    await serve(parent, echo_agent(), Agent("other"))
    with pytest.raises(TaskFailedError, match=r"'echo' is failed.*valid string"):
        await client.ask("parent", "echo")
    with pytest.raises(TaskFailedError, match="may not call 'other'"):
        await client.ask("parent", "other")


async def test_the_blocking_client(settings, serve):
    await serve(echo_agent())

    def script():
        with BlockingClient(**settings) as client:
            task = client.send_task("echo", say("sync"))
            return task.result, list(client.events(task.id))[-1].final

    assert await asyncio.to_thread(script) == ("sync", True)


async def test_the_blocking_client_watches_and_stores(settings, serve):
    await serve(Agent("poet", llm=MockLLM(["Rain on tin."])))

    def script():
        task = Task.create_infer("Go.")
        with BlockingClient(**settings) as client, client.watch(task.id) as events:
            client.submit("poet", task)
            poems = client.storage("poems")
            poems.put("rain", b"tin")
            return [event.final for event in events][-1], poems.get("rain").value

    assert await asyncio.to_thread(script) == (True, b"tin")


async def test_a_named_consumer_goes_on_where_it_stopped(client, serve):
    await serve(echo_agent())
    for text in "ab":
        task = await client.send_task("echo", say(text))
        events = [event async for event in client.consume("audit", types=["action.completed"], follow=False)]
        assert [(event.task_id, event.payload["result"]) for event in events] == [(task.id, text)]


async def test_ended_trees_expire_and_waiting_ones_do_not(client, serve, until):
    asker = Agent("asker")

    @asker.handler
    async def handle(task, run):
        await run.call("echo", say("x" * 2_000_000))
        return await run.ask("Well?")

    await serve(echo_agent(), asker, retention=0.3, linger=0)
    waiting = await client.send_task("asker", "go")
    await client.send_task("echo", say("a", id="once"))

    async def left(count):
        return len(await client.list_tasks(children=True)) == count

    await until(lambda: left(2))
    assert await client.ask("echo", say("b", id="once")) == "b"
    await client.reply(waiting.id, "yes")
    assert (await client.wait(waiting.id)).result == "yes"
    bus, names = client.mesh.bus, client.mesh.subjects

    async def empty():
        streams = names.tasks_stream, names.journal_stream, names.records_stream, names.objects_stream
        return not any([await bus.read(stream, ">", limit=1) for stream in streams])

    await until(empty)


async def test_the_trees_of_a_removed_agent_expire_too(client, serve, until):
    worker = await serve(echo_agent())
    await client.ask("echo", say("a"))
    await worker.stop()
    await client.remove_agent("echo")
    await serve(Agent("other"), retention=0.2)

    async def gone():
        return not await client.list_tasks()

    await until(gone)
    with pytest.raises(NotFoundError):
        await client.submit("echo", say("b"))
