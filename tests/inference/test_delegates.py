"""A conversation belongs to the agent or flow that the client addressed, with all that its delegates remember."""

import asyncio

import pytest

from protolink_bus import Agent, MockLLM, Run, RunContext, Task
from protolink_bus.data.context import Memory
from protolink_bus.data.wire import Parent, Submission
from protolink_bus.errors import NotFoundError
from protolink_bus.flows import Parallel, Pipeline, Router
from protolink_bus.memory.delegates import Mark, MarkedFolder, Owner
from protolink_bus.memory.home import storage_of
from protolink_bus.storage import MemoryStorage, StorageError
from tests.inference.scripts import session


def parrot(name="parrot", **options):
    """It answers with every prompt that it can see."""
    llm = MockLLM(lambda messages: " ".join(each.content for each in messages if each.role == "user"))
    return Agent(name, llm=llm, delegates=[], **options)


def caller(name, callee="parrot", **how):
    """It makes a call for each word, and gives the last answer."""
    agent = Agent(name)

    @agent.handler
    async def handle(task, run):
        return [(await run.call(callee, word, **how)).result for word in task.prompt.split()][-1]

    return agent


def delegating(name, **options):
    def ask(messages):
        return {"type": "agent_call", "agent": "parrot", "prompt": messages[-1].content}

    return Agent(name, llm=MockLLM([ask, lambda messages: messages[-1].content.splitlines()[-1]]), **options)


async def stored(client):
    subjects = client.mesh.subjects
    return [each async for each in client.mesh.bus.scan(subjects.storage_stream, f"{subjects.storage}.agents.>")]


async def test_a_handlers_calls_see_nothing_of_each_other_and_store_nothing(client, serve):
    whole = Agent("whole")

    @whole.handler
    async def hand_on(task, run):
        return (await run.call("parrot", task, context=run.context)).result

    await serve(parrot(), delegating("model"), caller("hr"), caller("above", "model"), whole)
    for agent in "hr", "above", "whole":
        assert [await client.ask(agent, prompt, **session()) for prompt in ("a", "b")] == ["a", "b"]
    assert await client.ask("hr", "c d", **session()) == "d"
    assert not await stored(client)


async def test_a_shared_helper_keeps_each_callers_text_apart(client, serve):
    await serve(parrot(), caller("hr", remember=True), caller("shop", remember=True), delegating("model"))
    for agent in "hr", "shop", "model", "parrot":
        assert await client.ask(agent, f"{agent}1", **session()) == f"{agent}1"
        assert await client.ask(agent, "other", **session("t")) == "other"
    for agent in "hr", "shop", "model", "parrot":
        assert await client.ask(agent, "2", **session()) == f"{agent}1 2"
    assert [each.turns for each in await client.list_conversations("parrot")] == [2, 1]


async def test_a_model_that_does_not_remember_has_delegates_that_do_not(client, serve):
    await serve(parrot(), delegating("goldfish", remember=False), delegating("model"))
    for agent, options in ("goldfish", session()), ("model", {}):
        assert [await client.ask(agent, prompt, **options) for prompt in "ab"] == ["a", "b"]
    assert not await stored(client)


async def test_names_and_callers_keep_memories_apart(client, serve):
    boss = Agent("boss")

    @boss.handler
    async def handle(task, run):
        ways = [{"remember": True}, {"remember": "x"}, {"remember": "y"}, {"context": RunContext(session_id="x")}]
        calls = [*(("parrot", how) for how in ways), ("middle", {"remember": True})]
        return [(await run.call(to, f"{task.prompt}{n}", **how)).result for n, (to, how) in enumerate(calls)]

    await serve(parrot(), boss, caller("middle", remember=True))
    await client.ask("boss", "a", **session())
    assert await client.ask("boss", "b", **session()) == [f"a{n} b{n}" for n in range(5)]
    await client.delete_conversation("boss", "s")
    assert not await stored(client)


async def test_with_no_conversation_a_delegate_remembers_for_its_callers_task(client, serve):
    await serve(parrot(), caller("boss", remember=True), caller("above", "boss"))
    assert [await client.ask("boss", prompt) for prompt in ("a b", "c d")] == ["a b", "c d"]
    assert [await client.ask("above", prompt, **session()) for prompt in "ab"] == ["a", "b"]
    assert not await stored(client)


async def test_a_handler_may_name_the_conversation_if_the_client_did_not(client, serve):
    await serve(parrot(), caller("gate", **session("ann")), caller("other", **session("ann")))
    assert [await client.ask(agent, agent) for agent in ("gate", "other", "gate")] == ["gate", "other", "gate gate"]
    await client.delete_conversation("gate", "ann")
    assert await client.ask("gate", "anew") == "anew"


async def test_remember_is_checked(client, serve):
    await serve(parrot(), caller("boss", remember=7))
    assert "remember is True, False or a name" in (await client.send_task("boss", "go")).error


async def test_a_flows_members_remember_in_their_places_but_a_maps_items_do_not(client, serve):
    await serve(
        parrot(),
        Router({"only": "parrot"}, choose=lambda _: "only", name="desk"),
        Parallel(["parrot", "parrot"], name="pair"),
        Parallel.map("parrot", over=["x", "y"], max_concurrency=1, name="batch"),
        Pipeline([Pipeline(["parrot"], remember=False)], name="goldfish"),
    )
    wanted = {"desk": "a b", "pair": {"parrot": "a b", "parrot_2": "a b"}, "batch": ["x", "y"], "goldfish": "b"}
    for flow, answer in wanted.items():
        await client.ask(flow, "a", **session())
        assert await client.ask(flow, "b", **session()) == answer
    assert [(each.session_id, each.turns) for each in await client.list_conversations("desk")] == [("s", 2)]
    assert await client.export_conversation("pair", "s") == await client.list_conversations("parrot") == []
    for flow in "desk", "pair":
        await client.delete_conversation(flow, "s")
    assert not await stored(client)


async def test_a_flow_with_no_name_leaves_no_conversation_behind(client, settings):
    task = await Pipeline([parrot()]).execute(Task.create_infer("a", session_id="s"), **settings)
    assert task.result == "a" and not await stored(client)


async def test_a_delegates_own_storage_is_exported_and_emptied_once_it_is_up(client, serve):
    helper, boss = parrot(storage=(storage := MemoryStorage())), caller("boss", remember=True)

    @helper.handler
    async def note(task, run: Run):
        await run.state.conversation.set("last", task.prompt)
        return await run.infer(task)

    await serve(boss)
    worker = await serve(helper)
    await client.ask("boss", "secret", **session())
    assert not any(b"secret" in each.data for each in await stored(client))
    [turn] = await client.export_conversation("boss", "s", delegates=True)
    assert (turn.agent, turn.messages[0].content) == ("parrot", "secret")

    await worker.stop()
    for _ in "down", "removed":
        with pytest.raises(StorageError, match="'parrot' has a storage of its own"):
            await client.delete_conversation("boss", "s")
        await client.mesh.registry.remove("parrot")
    await serve(helper)
    await client.delete_conversation("boss", "s")
    assert not await storage.keys() and not await stored(client)
    with pytest.raises(NotFoundError):
        await client.export_conversation("boss", "s", delegates=True)


async def test_what_a_delegate_writes_after_a_delete_is_found_by_the_next(client, serve):
    await serve(parrot(), caller("boss"))
    mesh = client.mesh
    folder = MarkedFolder(mesh, storage_of(mesh, "parrot", None), Owner("boss", "s"), Mark("parrot", "s", False))
    for _ in range(2):
        await folder.put("state/key", b"{}")
        await client.delete_conversation("boss", "s")
        assert not await stored(client)


async def test_a_child_that_an_earlier_release_queued_goes_on_in_its_conversation(client, serve):
    await serve(parrot())
    await client.ask("parrot", "a", **session())
    context = RunContext(session_id="s", run_id="t~1", ancestors=("t",), agent_chain=("boss", "parrot"))
    child = Task.create_infer("b", id="t~1", context=context)
    await client.mesh.queues.submit("parrot", Submission(child, parent=Parent("boss", "step", "gone")))
    assert (await client.wait(child.id)).result == "a b"


async def test_an_empty_session_id_is_none_and_a_root_cannot_pick_a_memory(client, serve):
    await serve(parrot(), caller("boss", **session("")))
    assert await client.ask("boss", "a b") == "b"
    for prompt in "ab":
        assert await client.ask("parrot", Task.create_infer(prompt, session_id="")) == prompt
        assert await client.ask("parrot", prompt, **session("")) == prompt
        for context in RunContext(session_id=""), RunContext(memory=Memory("m", "s")):  # as another client may send it
            task = Task.create_infer(prompt, context=context)
            await client.mesh.queues.submit("parrot", Submission(task))
            assert (await client.wait(task.id)).result == prompt
    assert not await stored(client)


@pytest.mark.parametrize("id", ["65f1c2d3e4a5b6c7d8e9f001", ""], ids=["chosen", "generated"])
async def test_no_id_skips_the_turn_queue(client, serve, until, id):
    desk, begun = Agent("desk"), []

    @desk.handler
    async def work(task, run):
        await run.step("begin", begun.append, task.prompt)
        return await run.ask("Sure?") if task.prompt == "first" else None

    worker = await serve(desk, linger=0)
    second = Task.create("second", id=id)
    options = session(f"orders/{second.id}")
    first = await client.send_task("desk", "first", **options)
    later = [await client.submit("desk", each, **options) for each in (second, "third")]
    for each in later:
        await until(lambda: client.mesh.journals.head(each, "desk"))  # noqa: B023
    await until(lambda: not worker._running)
    assert begun == ["first"]
    await client.reply(first.id, "yes")
    await asyncio.gather(*(client.wait(each, timeout=30) for each in later))
    assert begun == ["first", "second", "third"]


async def test_an_opener_that_an_earlier_release_began_replays_with_no_turn(client, serve, until, monkeypatch):
    desk = Agent("desk")

    @desk.handler
    async def work(task, run):
        return await run.ask("Sure?")

    worker, first = await serve(desk, linger=0), Task.create("first")
    with monkeypatch.context() as earlier:
        earlier.setattr("protolink_bus.worker.program.takes_turn", lambda history: False)
        await client.send_task("desk", first, **session(f"chat/{first.id}"))
        await until(lambda: not worker._running)
    await client.reply(first.id, "yes")
    assert (await client.wait(first.id, timeout=30, until_end=True)).result == "yes"
