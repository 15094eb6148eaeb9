import pytest

from protolink_bus import Agent, CapabilityPolicy, MockLLM, Task
from protolink_bus.errors import NotFoundError
from protolink_bus.rehearsal import check_waiting_tasks, replay


class Shop:
    """Three agents, whose last step has a bug until it is `fixed`."""

    def __init__(self):
        self.fixed, self.effects, self.llm = False, [], MockLLM(["A plan."])
        boss, clerk = Agent("boss"), Agent("clerk")
        self.agents = [boss, clerk, Agent("planner", llm=self.llm, delegates=[])]

        @boss.handler
        async def lead(task, run):
            await run.step("open", self.effects.append, "open")
            return (await run.call("clerk", f"{(await run.call('planner', 'Plan')).result} {run.uuid()}")).result

        def total(plan):
            return plan[:7] if self.fixed else 1 / 0

        @clerk.handler
        async def serve(task, run):
            await run.step("charge", self.effects.append, "charge")
            return await run.step("total", total, task.prompt, idempotent=True)


async def test_a_retry_after_a_fix_repeats_nothing(client, serve):
    await serve(*(shop := Shop()).agents)
    failed = await client.send_task("boss", "go")
    assert "ZeroDivisionError" in failed.error
    again = await client.wait(await client.retry(failed.id))
    assert again.state == "failed"
    shop.fixed = True
    assert (await client.wait(await client.retry(again.id))).result == "A plan."
    assert (shop.effects, len(shop.llm.calls)) == (["open", "charge"], 1)


@pytest.mark.parametrize("allowed", [False, True])
async def test_a_retry_asks_before_it_repeats_an_effect(client, serve, allowed):
    await serve(*(shop := Shop()).agents)
    failed, shop.fixed = await client.send_task("boss", "go"), True
    with pytest.raises(NotFoundError, match="Did you mean 'charge'"):
        await client.retry(failed.id, from_step="chrage")
    task = await client.wait(await client.retry(failed.id, from_step="charge", repeat_effects=allowed))
    if not allowed:
        assert ([each.action.name for each in task.requests], shop.effects) == (["charge"], ["open", "charge"])
        await client.approve(task.requests[0].id)
    assert (await client.wait(task.id)).result == "A plan."
    assert (shop.effects, len(shop.llm.calls)) == (["open", "charge", "charge"], 1)


@pytest.mark.parametrize("fixed", [False, True])
async def test_a_tree_replays_with_no_call_and_no_effect(client, serve, fixed):
    (shop := Shop()).fixed = fixed
    await serve(*shop.agents)
    task = await client.send_task("boss", Task.create_infer("go", session_id="s"))
    boss, planner, clerk = await replay([event async for event in client.events(task.id)], *(other := Shop()).agents)
    assert (boss.state, boss.result, planner.result) == (task.state, task.result, "A plan.")
    assert isinstance(clerk.error, ZeroDivisionError) != fixed
    assert (other.effects, len(other.llm.calls)) == ([], 0)


async def test_a_check_names_the_tasks_that_a_removed_tool_breaks(client, serve, settings):
    def keep():
        ran.append("keep")

    def drop():
        ran.append("drop")

    def version(*tools):
        return Agent("a", tools=tools, policy=CapabilityPolicy(default_effect="require_approval"))

    ran, worker = [], await serve(version(keep, drop))
    waiting = [await client.send_task("a", Task.create_tool_call(name)) for name in ("keep", "drop")]
    await worker.stop()
    queued = [await client.submit("a", Task.create_tool_call(name)) for name in ("keep", "drop")]
    assert await check_waiting_tasks(version(keep, drop), **settings) == []
    broken = await check_waiting_tasks(version(keep), **settings)
    assert {each.task_id for each in broken} == {waiting[1].id, queued[1]}
    assert all("no tool 'drop'" in each.mismatch for each in broken)
    assert (ran, await client.get_task(waiting[0].id)) == ([], await client.wait(waiting[0].id))


async def test_a_parent_goes_on_when_its_child_is_cancelled_while_down(client, serve, until):
    boss = Agent("boss")

    @boss.handler
    async def lead(task, run):
        return (await run.call("down", "go", check=False)).error

    await (await serve(Agent("down"))).stop()
    await serve(boss, linger=0)
    task_id = await client.submit("boss", "go")

    async def children():
        return (await client.get_tree(task_id))[1:]

    await client.cancel_task((await until(children))[0].id, "skip it")
    assert (await client.wait(task_id)).result == "skip it"
