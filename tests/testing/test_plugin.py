from datetime import timedelta

import pytest

from protolink_bus import Agent, CapabilityPolicy, MockLLM, Task
from protolink_bus.errors import UsageError
from protolink_bus.flows import Pipeline
from protolink_bus.testing import MeshTester


@pytest.fixture(params=["mesh", "nats_mesh"])
def any_mesh(request):
    return request.getfixturevalue(request.param)


def refunds(effects):
    agent = Agent("refunds", policy=CapabilityPolicy({"pay": "require_approval"}))

    @agent.handler
    async def refund(task, run):
        began = run.now()
        order = (await run.call("orders", task.prompt)).result
        await run.step("pay", effects.append, order, capabilities=["pay"])
        await run.sleep(timedelta(days=3))
        await run.step("survey", effects.append, "survey")
        return (run.now() - began).days

    return agent


@pytest.mark.parametrize("linger", [0, 60])
async def test_stub_approve_crash_and_skip(any_mesh, linger):
    mesh = any_mesh
    asked = await mesh.stub("orders", lambda task: f"order {task.prompt}")
    await mesh.serve(refunds(effects := []), linger=linger)
    mesh.crash_after("pay")
    task = await mesh.client.wait(await mesh.client.submit("refunds", "7"))
    await mesh.client.approve(task.requests[0].id)
    await mesh.skip(timedelta(days=2))
    assert effects == ["order 7"]
    await mesh.skip(timedelta(days=1))
    assert (await mesh.client.wait(task.id)).result == 3
    assert (effects, [each.prompt for each in asked]) == (["order 7", "survey"], ["7"])
    assert [each.payload["reason"] for each in await mesh.events(task, "task.resumed")].count("crash") == 1


@pytest.mark.parametrize("linger", [0, 60])
async def test_a_skip_passes_through_every_timer_and_approval_on_its_way(any_mesh, linger):
    agent, days = Agent("nagger", policy=CapabilityPolicy({"mail": "require_approval"})), []

    @agent.handler
    async def nag(task, run):
        began = run.now()
        while True:
            await run.sleep(timedelta(days=2))
            await run.step("mail", days.append, (run.now() - began).days, capabilities=["mail"])

    any_mesh.answer_approvals()
    await any_mesh.serve(agent, linger=linger)
    await any_mesh.client.submit("nagger", "Go.")
    await any_mesh.skip(timedelta(days=7))
    assert days == [2, 4, 6]


async def test_a_stub_takes_the_place_of_a_flows_member(mesh):
    flow = Pipeline([Agent("first", llm="mock"), Agent("second", llm="mock")], name="flow")
    await mesh.stub("second", KeyError)
    await mesh.serve(flow)
    assert [(await mesh.client.send_task("flow", "Go.")).failure.attributes["cause"] for _ in range(4)] == [
        "KeyError"
    ] * 4
    with pytest.raises(UsageError, match="Stub it first"):
        await mesh.stub("first")


async def test_a_crash_during_an_effect_leaves_its_outcome_unknown(mesh):
    await mesh.stub("orders", "order")
    await mesh.serve(refunds(effects := []))
    approvals = mesh.answer_approvals()
    mesh.crash_during("pay")
    task = await mesh.client.send_task("refunds", "7")
    assert ([each.kind for each in task.requests], effects, len(approvals)) == (["outcome"], ["order"], 1)


async def test_a_swapped_model_comes_back_and_a_crash_that_never_came_is_an_error():
    agent = Agent("a", llm=(own := MockLLM(["own"])))
    with pytest.raises(AssertionError, match="never ran, so there was no crash: typo"):
        async with MeshTester() as mesh:
            llm = mesh.swap_model(agent, ["swapped"])
            await mesh.serve(agent)
            mesh.crash_after("typo")
            answer = await mesh.client.ask("a", Task.create_infer("Hello"))
    assert (answer, llm.calls[0][-1].content, agent.llm) == ("swapped", "Hello", own)
