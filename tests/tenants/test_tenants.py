import pytest

from protolink_bus import Agent, MockLLM, RunContext, Task
from protolink_bus.errors import ConflictError, UsageError
from protolink_bus.flows import Parallel, Pipeline
from protolink_bus.storage import MemoryStorage
from tests.crash.checks import requests
from tests.tenants.making import desk, of, results

TENANTS = [None, "acme", "Acme", "a.b *>", "müller/../x"]


def parrot(name="parrot", **options):
    """It answers with all that its users have said in the conversation."""

    def repeat(messages):
        return " ".join(each.content for each in messages if each.role == "user")

    return Agent(name, llm=MockLLM([repeat]), **options)


async def test_the_tenant_and_the_priority_go_down_the_whole_tree(mesh):
    leaf, boss = Agent("leaf"), Agent("boss")
    leaf.handler(lambda task, run: [run.context.tenant, run.context.priority])

    @boss.handler
    async def handle(task, run):
        return (await run.call("flow", "Go.", context=RunContext(metadata={"own": True}))).result

    await mesh.serve(boss, Pipeline([Parallel.map(leaf, ["item"])], name="flow"))
    task = await mesh.client.send_task("boss", "Go.", **of("acme", priority="low"))
    assert task.result == [["acme", "low"]]
    assert {each.context.tenant for each in await mesh.client.get_tree(task.id)} == {"acme"}


@pytest.mark.parametrize("own", [None, "acme"])
@pytest.mark.parametrize("on_task", [False, True])
async def test_a_child_cannot_be_given_another_tenant(mesh, own, on_task):
    boss, seen = Agent("boss"), await mesh.stub("leaf")

    @boss.handler
    async def handle(task, run):
        await (
            run.call("leaf", Task.create("Go.", **of("rival"))) if on_task else run.call("leaf", "Go.", **of("rival"))
        )

    await mesh.serve(boss)
    task = await mesh.client.send_task("boss", "Go.", **of(own))
    assert (task.state, seen) == ("failed", []) and "tenant" in task.error


async def test_tenants_may_choose_the_same_id(mesh):
    await mesh.serve(agent := desk())

    def submit(number, prompt, id="order-1"):
        return mesh.client.submit("desk", Task.create(prompt, id=id), **of(TENANTS[number]))

    ids = [await submit(number, f"t{number}") for number in range(len(TENANTS))]
    assert ids[0] == "order-1" and len(set(ids)) == len(TENANTS)
    assert await results(mesh.client, ids) == [f"t{number}" for number in range(len(TENANTS))]
    assert await submit(1, "t1") == await submit(1, "t1", id=ids[1]) == ids[1]
    with pytest.raises(ConflictError):
        await submit(1, "other")
    assert await submit(2, "copy", id=ids[1]) not in ids
    await mesh.idle()
    assert len(agent.log) == len(TENANTS) + 1


@pytest.mark.parametrize("storage", [None, MemoryStorage], ids=["on the bus", "its own"])
async def test_equal_session_ids_are_different_conversations(mesh, storage):
    await mesh.serve(parrot(storage=storage and storage()))
    client = mesh.client
    for turn in "ab":
        answers = [
            await client.ask("parrot", f"{turn}{n}", **of(each, session_id="s")) for n, each in enumerate(TENANTS)
        ]
    assert answers == [f"a{n} b{n}" for n in range(len(TENANTS))]
    await client.delete_conversation("parrot", "s", tenant="acme")
    for tenant in TENANTS:
        listed = [each.session_id for each in await client.list_conversations("parrot", tenant=tenant)]
        assert listed == ([] if tenant == "acme" else ["s"])
    assert (await client.export_conversation("parrot", "s", tenant="Acme"))[0].messages[0].content == "a2"


async def test_one_tenants_turn_does_not_wait_for_anothers(mesh):
    await mesh.serve(agent := desk())
    for name, tenant in ("a ask", "acme"), ("b", "acme"), ("c", "rival"), ("d", None):
        await mesh.client.submit("desk", name, **of(tenant, session_id="s"))
    await mesh.idle()
    assert sorted(agent.log) == ["c", "d"]


async def test_state_of_a_conversation_is_its_tenants_own(mesh):
    counter = Agent("counter")

    @counter.handler
    async def handle(task, run):
        return await run.state.conversation.update("visits", lambda n: n + 1, default=0)

    await mesh.serve(counter)
    visits = [await mesh.client.ask("counter", "Hi.", **of(each, session_id="s")) for each in [*TENANTS, "acme"]]
    assert visits == [1] * len(TENANTS) + [2]


async def test_lists_and_the_inbox_filter_by_tenant(mesh):
    await mesh.serve(desk())
    client = mesh.client
    ids = {each: await client.submit("desk", "a child ask", **of(each, session_id="s")) for each in TENANTS}
    await requests(client, count=len(TENANTS))
    for tenant in TENANTS[1:]:
        assert [each.id for each in await client.list_tasks(tenant=tenant)] == [ids[tenant]]
        assert [each.id for each in await client.list_tasks(tenant=tenant, session_id="s")] == [ids[tenant]]
        assert len(await client.list_tasks(tenant=tenant, children=True)) == 2
        assert [each.task_id for each in await client.inbox(tenant=tenant)] == [ids[tenant]]
    assert len(await client.list_tasks()) == len(TENANTS)
    assert await client.list_tasks(tenant="nobody") == await client.inbox(tenant="nobody") == []


async def test_a_retry_stays_with_its_tenant(mesh):
    await mesh.serve(agent := desk())
    failed = await mesh.client.send_task("desk", "a work fail", **of("acme"))
    again = await mesh.client.wait(await mesh.client.retry(failed.id))
    assert (again.context.tenant, agent.log) == ("acme", ["a"])
    assert sorted((await mesh.client.erase(tenant="acme")).removed) == sorted([failed.id, again.id])


@pytest.mark.parametrize("context", [{"tenant": ""}, {"tenant": 7}, {"tenant": "x" * 201}, {"priority": "urgent"}])
def test_a_wrong_tenant_or_priority_is_named(context):
    with pytest.raises(UsageError, match=next(iter(context))):
        RunContext(**context)
