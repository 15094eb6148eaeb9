"""`retry=` on tools and steps."""

import asyncio

import pytest

from protolink_bus import Agent, Budget, CapabilityPolicy, Run, Task, Tool
from protolink_bus.errors import BudgetExceededError, DeniedError, OutcomeUnknownError, RejectedError, UsageError
from protolink_bus.llm import RetryPolicy
from tests.crash.checks import parked

SLOW, QUICK = RetryPolicy(max_attempts=3, initial_delay=100, max_delay=1000), RetryPolicy(initial_delay=0)


def flaky(*errors, retry=QUICK, **options):
    agent, keys = Agent("a", **options), []

    @agent.tool(idempotent=True, retry=retry, capabilities=["money"])
    def charge(run: Run) -> int:
        keys.append(run.idempotency_key)
        run.artifact(len(keys))
        if len(keys) <= len(errors):
            raise errors[len(keys) - 1]
        return len(keys)

    return agent, keys


def charging():
    return Task.create_tool_call("charge")


async def test_attempts_share_a_key_and_an_approval_and_wait_parked(mesh):
    agent, keys = flaky(OSError("1"), OSError("2"), retry=SLOW, policy=CapabilityPolicy({"money": "require_approval"}))
    await mesh.serve(agent)
    approvals = mesh.answer_approvals()
    task_id = await mesh.client.submit("a", charging())
    for seconds, attempts in (90, 1), (20, 2), (180, 2):
        await mesh.skip(seconds)
        await parked(mesh.client, task_id)
        assert len(keys) == attempts
    await mesh.skip(20)
    task = await mesh.client.get_task(task_id)
    assert (task.result, task.usage.tool_calls, len(set(keys)), len(approvals)) == (3, 3, 1, 1)
    assert [each.parts[0].content for each in task.artifacts if each.kind == "output"] == [3]
    failed = await mesh.events(task, "action.retrying")
    assert [(each.payload["attempt"], each.payload["failure"]["message"]) for each in failed] == [(1, "1"), (2, "2")]


@pytest.mark.parametrize("retry", [SLOW, RetryPolicy(initial_delay=100, max_delay=1000, deadline=350)])
async def test_the_last_error_is_the_steps(mesh, retry):
    await mesh.serve(flaky(*map(OSError, "1234"), retry=retry)[0])
    task_id = await mesh.client.submit("a", charging())
    await mesh.skip(1000)
    assert (await mesh.client.get_task(task_id)).failure.message == "3"


@pytest.mark.parametrize("retry", [QUICK, RetryPolicy(initial_delay=100, max_delay=100)])
async def test_each_attempt_is_charged(mesh, retry):
    agent, keys = flaky(*[OSError()] * 5, retry=retry, budget=Budget(max_tool_calls=3))
    await mesh.serve(agent)
    task_id = await mesh.client.submit("a", charging())
    await mesh.skip(1000)
    assert ((await mesh.client.get_task(task_id)).failure.code, len(keys)) == ("budget_exceeded", 3)


@pytest.mark.parametrize(
    "error",
    [DeniedError(), RejectedError(), BudgetExceededError(), OutcomeUnknownError(), ExceptionGroup("", [DeniedError()])],
    ids=repr,
)
async def test_what_is_not_retried(mesh, error):
    agent, keys = flaky(error)
    await mesh.serve(agent)
    assert (await mesh.client.send_task("a", charging())).state != "completed" and len(keys) == 1


async def test_a_cancel_ends_the_wait(mesh):
    agent, keys = flaky(OSError(), retry=SLOW)
    await mesh.serve(agent)
    task_id = await mesh.client.submit("a", charging())
    await parked(mesh.client, task_id)
    await mesh.client.cancel_task(task_id)
    await mesh.skip(200)
    assert ((await mesh.client.get_task(task_id)).state, len(keys)) == ("canceled", 1)


@pytest.mark.parametrize("retry", [QUICK, SLOW])
@pytest.mark.parametrize("trouble", ["raises", "hangs", "raises early"])
async def test_an_effect_inside_is_not_repeated(mesh, retry, trouble):
    agent, paid, attempts = Agent("a"), [], []

    @agent.tool(idempotent=True, retry=retry, timeout=0.3 if trouble == "hangs" else None)
    async def charge(run: Run) -> int:
        attempts.append(1)
        if trouble == "raises early" and len(attempts) == 2:
            raise OSError
        await run.step("pay", paid.append, 1)
        if len(attempts) < 3 and trouble == "hangs":
            await asyncio.Event().wait()
        if len(attempts) < 3:
            raise OSError
        return len(attempts)

    await mesh.serve(agent)
    task_id = await mesh.client.submit("a", charging())
    await mesh.skip(400)
    assert ((await mesh.client.wait(task_id, timeout=10)).result, paid) == (3, [1])


async def test_a_step_takes_only_a_policy_as_its_own(mesh):
    agent, errors = Agent("a"), [OSError()]

    def load(retry=None):
        if errors:
            raise errors.pop()
        return retry

    @agent.handler
    async def handle(task, run):
        with pytest.raises(UsageError, match="the step 'load' must be idempotent=True"):
            await run.step("load", load, retry=QUICK)
        return [await run.step("load", load, idempotent=True, retry=QUICK), await run.step("load", load, retry=3)]

    await mesh.serve(agent)
    assert await mesh.client.ask("a", "Go") == [None, 3]


def test_bad_options_are_refused():
    with pytest.raises(UsageError, match="must be idempotent=True"):
        Tool(charging, retry=QUICK)
    with pytest.raises(UsageError, match="is a RetryPolicy"):
        Tool(charging, idempotent=True, retry=3)
    with pytest.raises(UsageError, match="initial_delay must be a number"):
        RetryPolicy(initial_delay="1")
