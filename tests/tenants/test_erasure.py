import pytest

from protolink_bus import Agent, Budget, CapabilityPolicy, Limit, MockLLM, Run, Task
from protolink_bus.errors import ConflictError, DeletedError, UsageError
from protolink_bus.storage import MemoryStorage
from tests.crash.checks import drained, requests
from tests.tenants.making import desk, held, of, subjects_with

CARD, OTHER = "card-4111-1111", "card-5500-0004"


def shop(scan=5_000_000, **options):
    """A prompt is a card's number, which gets into every kind of place. A second word makes the task wait there."""

    def think(messages):
        prompt = next(each for each in reversed(messages) if each.content.startswith("card-"))
        card, *more = prompt.content.split()
        if messages[-1] is prompt:
            return {"type": "tool_call", "tool": more[0] if more else "look_up", "args": {"card": card}}
        return f"Noted {card}."

    policy = CapabilityPolicy({"money": "require_approval"})
    front = Agent("shop", llm=MockLLM([think]), policy=policy, **options)
    back = Agent("back", llm=MockLLM([lambda messages: f"Filed {messages[-1].content}"]), **options)

    @front.tool(idempotent=True)
    async def look_up(card: str, run: Run) -> str:
        for store in run.state.conversation, run.state.task, run.state.flow:
            await store.set(card, card)
        run.artifact(card * (scan // len(card)), name="scan")
        return f"Valid: {card}. {(await run.call('back', card)).result}"

    @front.tool(capabilities=["money"])
    async def charge(card: str) -> str:
        return card

    return front, back


async def use(client, card, tenant, session_id="s"):
    """Leaves tasks that have ended, wait for a person, wait for their turn, and are not due. Gives their ids."""
    context = of(tenant, session_id=session_id, budget=Budget(max_steps=50), metadata={"card": card})
    ids = [(await client.send_task("shop", Task.create_infer(card, id=f"order-{session_id}"), **context)).id]
    ids.append((await client.send_task("shop", f"{card} charge", **context)).id)
    ids.append(await client.submit("shop", card, **context))
    ids.append(await client.submit("shop", f"{card} " * 80_000, delay=3600, **context))
    return ids


async def whole(client, ids, tenant):
    events = [[event async for event in client.events(each, follow=False)] for each in ids]
    turns = await client.export_conversation("shop", "s", tenant=tenant, delegates=True)
    return [await client.get_tree(each) for each in ids], events, turns, await client.inbox(ids[1])


@pytest.mark.parametrize("storage", [None, MemoryStorage], ids=["on the bus", "its own"])
@pytest.mark.parametrize(
    ("tenant", "other", "what"),
    [
        ("acme", "rival", {"tenant": "acme"}),
        ("acme", None, {"tenant": "acme", "agent": "shop", "session_id": "s"}),
        (None, "rival", {"agent": "shop", "session_id": "s"}),
    ],
    ids=["tenant", "its conversation", "conversation"],
)
async def test_a_marker_is_in_no_message_afterwards_and_the_rest_is_whole(mesh, storage, tenant, other, what):
    client, storage = mesh.client, storage and storage()
    await mesh.serve(*shop(storage=storage, limits=[Limit(concurrency=5, per="tenant")]))
    ids, others = await use(client, CARD, tenant), await use(client, OTHER, other)
    await mesh.idle()
    before = await whole(client, others, other), await subjects_with(client, OTHER)
    assert len(await subjects_with(client, CARD)) > 10

    erasure = await client.erase(**what)
    assert erasure.is_complete and sorted(erasure.removed) == sorted(ids)
    await mesh.idle()
    assert await subjects_with(client, CARD) == await subjects_with(client, "acme") == []
    if storage:
        kept = repr([(key, await storage.get(key)) for key in await storage.keys()])
        assert CARD not in kept and OTHER in kept
    assert (await whole(client, others, other), await subjects_with(client, OTHER)) == before
    assert sorted(each.id for each in await client.list_tasks()) == sorted(others)
    assert (await client.erase(**what)).removed == []
    assert await client.ask("shop", "card-new", **of(tenant, session_id="s")) == "Noted card-new."


def router():
    """Its own tasks have no conversation. A prompt is a card, and the conversations in which to file it."""
    agent = Agent("router")

    @agent.handler
    async def handle(task, run):
        card, *sessions = task.prompt.split()
        for session_id in sessions:
            await run.call("back", card, **of(session_id=session_id))

    return agent


async def test_a_conversation_that_a_call_has_named_goes_with_its_tree_unless_that_has_others(mesh):
    await mesh.serve(router(), shop()[1])
    client, prompts = mesh.client, [f"{CARD} ann", f"{CARD} ann bob", f"{OTHER} bob"]
    own, shared, other = [(await client.send_task("router", each)).id for each in prompts]
    erasure = await client.erase(agent="router", session_id="ann")
    assert (erasure.removed, erasure.shared, erasure.is_complete) == ([own], [shared], False)
    await client.delete_task(shared)
    assert (await client.erase(agent="router", session_id="ann")).is_complete
    assert [each.id for each in await client.list_tasks()] == [other]
    assert [each.session_id for each in await client.list_conversations("router")] == ["bob"]


async def test_a_delegates_storage_that_was_out_of_reach_is_still_found_by_its_conversation(mesh):
    back = shop(storage=(storage := MemoryStorage()))[1]
    await mesh.serve(router())
    worker = await mesh.serve(back)
    await mesh.client.send_task("router", f"{CARD} ann", **of("acme"))
    await worker.stop()
    assert (await mesh.client.erase(tenant="acme")).unreachable == ["back"]
    await mesh.serve(back)
    assert (await mesh.client.erase(tenant="acme", agent="router", session_id="ann")).is_complete
    assert await storage.keys() == []


async def test_a_deleted_task_is_gone_and_its_id_stays_taken(mesh):
    await mesh.serve(*shop())
    client, order = mesh.client, Task.create_infer(CARD, id="order-1")
    _, child = await client.get_tree((await client.send_task("shop", order)).id)
    with pytest.raises(UsageError, match="root"):
        await client.delete_task(child.id)
    for _ in range(2):
        await client.delete_task("order-1")
    assert await subjects_with(client, CARD) == await client.list_tasks(children=True) == []
    for read in client.get_task, client.wait, client.retry, client.cancel_task:
        with pytest.raises(DeletedError):
            await read("order-1")
    with pytest.raises(ConflictError, match="deleted"):
        await client.submit("shop", order)


async def test_a_message_that_comes_again_does_not_run_a_deleted_task(mesh):
    await (await mesh.serve(agent := desk())).stop()
    task_id = await mesh.client.submit("desk", "a")
    bus, names = mesh.client.mesh.bus, mesh.client.mesh.subjects
    [message] = await bus.read(names.tasks_stream, f"{names.prefix}.tasks.>")
    await mesh.serve(agent)
    await mesh.client.wait(task_id)
    await mesh.client.delete_task(task_id)
    await bus.append(names.tasks_stream, message.subject, message.data)
    await drained(mesh.client)
    assert agent.log == ["a"]


async def test_the_marker_expires_with_the_tree(mesh, until):
    await mesh.serve(desk(), retention=1)
    await mesh.client.delete_task((await mesh.client.send_task("desk", Task.create("a", id="order-1"))).id)

    async def is_gone():
        return not await subjects_with(mesh.client, "order-1")

    await until(is_gone)


async def test_an_unfinished_task_cannot_be_deleted(mesh):
    await mesh.serve(desk())
    waiting = await mesh.client.send_task("desk", "a ask")
    for task_id in waiting.id, await mesh.client.submit("desk", "b", delay=60):
        with pytest.raises(ConflictError, match="cancel it first"):
            await mesh.client.delete_task(task_id)
    assert (await mesh.client.get_task(waiting.id)).requests


async def test_erasure_waits_for_clean_up_and_begins_nothing(mesh, until):
    await mesh.serve(agent := desk(Limit(concurrency=1)), linger=0)
    await mesh.client.send_task("desk", "guest guarded", **of("acme"))
    await mesh.client.submit("desk", "first hold", **of("acme"))
    await until(lambda: agent.at_work)
    for number in range(10):
        last = await mesh.client.submit("desk", f"t{number}", **of("acme"))
    await held(mesh.client, last)
    assert len((await mesh.client.erase(tenant="acme")).removed) == 12
    assert agent.log == ["first", "guest-tidy"]


async def test_it_reports_what_it_could_not_reach_and_a_repeat_finishes(mesh):
    worker = await mesh.serve(agent := desk(storage=MemoryStorage()))
    client = mesh.client
    waiting = await client.submit("desk", "guest guarded", **of("acme"))
    await requests(client)
    await worker.stop()
    queued = await client.submit("desk", "queued", **of("acme"))
    erasure = await client.erase(tenant="acme", timeout=0.2)
    assert (erasure.removed, erasure.unfinished, erasure.unreachable) == ([queued], [waiting], ["desk"])
    assert not erasure.is_complete
    await mesh.serve(agent)
    erasure = await client.erase(tenant="acme")
    assert (erasure.removed, erasure.is_complete, agent.log) == ([waiting], True, ["guest-tidy"])


@pytest.mark.parametrize(
    "what", [{}, {"agent": "desk"}, {"session_id": "s"}, {"tenant": ""}, {"tenant": "a", "agent": "b"}]
)
async def test_a_call_that_names_too_little_erases_nothing(mesh, what):
    with pytest.raises(UsageError, match="tenant"):
        await mesh.client.erase(**what)
