"""A policy says who is asked, for how long, and who after that."""

from datetime import timedelta

import pytest

from protolink_bus import Agent, CapabilityPolicy, RequireApproval, RunAction, RunContext, Task
from protolink_bus.data import ids
from protolink_bus.errors import UsageError
from protolink_bus.testing import MeshTester
from tests.crash.checks import stored

HOUR = timedelta(hours=1)
IN_TURN = RequireApproval("support", HOUR, then=RequireApproval("finance", 2 * HOUR, then=RequireApproval("board")))


def bank(rule=IN_TURN, **options):
    agent = Agent("bank", policy=CapabilityPolicy({"money.*": rule}), **options)
    agent.tool(name="refund", capabilities=["money.out"])(lambda: "done")
    return agent


async def groups(client):
    return [name for name in ("support", "finance", "board") if await client.inbox(group=name)]


@pytest.mark.parametrize("linger", [0, 30])
async def test_a_request_goes_from_group_to_group_and_then_expires(linger):
    async with MeshTester(linger=linger) as mesh:
        await mesh.serve(bank(approval_timeout=HOUR))
        task = await mesh.client.send_task("bank", Task.create_tool_call("refund"))
        for group, hours in ("support", 1), ("finance", 2), ("board", 1):
            await mesh.skip(hours * HOUR - timedelta(minutes=2))
            assert await groups(mesh.client) == [group]
            await mesh.skip(timedelta(minutes=2))
        assert "in time" in (await mesh.client.wait(task.id)).error
        assert [each.payload["group"] for each in await mesh.events(task, "approval.escalated")] == ["finance", "board"]


async def test_it_escalates_on_time_with_no_worker_up(serve, client, monkeypatch):
    worker = await serve(bank())
    (first,) = (task := await client.send_task("bank", Task.create_tool_call("refund"))).requests
    await worker.stop()
    assert (await groups(client), first.expires_at) == (["support"], None)
    monkeypatch.setattr(ids, "skipped", HOUR)
    (request,) = await client.approvals(group="finance")
    assert (request.id, [each.group for each in request.escalations]) == (first.id, ["board"])
    assert (await groups(client), (await client.get_task(task.id)).requests) == (["finance"], [request])
    await client.approve(request.id)
    monkeypatch.setattr(ids, "skipped", 3 * HOUR)
    await serve(bank())
    assert (await client.wait(task.id)).result == "done"
    assert "approval.escalated" not in [each.type for each in await stored(client, task.id)]


async def test_a_policys_timeout_comes_before_the_agents(serve, client):
    await serve(bank(RequireApproval(timeout=0.05), approval_timeout=HOUR))
    task = await client.wait(await client.submit("bank", Task.create_tool_call("refund")), until_end=True)
    assert task.failure.code == "denied"


def test_a_denial_wins_and_a_group_is_kept_beside_a_plain_approval():
    policy = CapabilityPolicy({"money": IN_TURN, "mail": "require_approval", "rm": "deny"})
    for capabilities, ruling in (("mail", "money"), IN_TURN), (("money", "rm"), "deny"), (("other",), "allow"):
        assert policy.evaluate(RunAction("tool.call", "x", {}, capabilities), RunContext()) == ruling


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"group": ["a"]}, "group's name"),
        ({"timeout": -1}, "seconds"),
        ({"timeout": 1e18}, "100 years"),
        ({"timeout": 1, "then": "finance"}, "then names"),
        ({"then": RequireApproval("finance")}, "needs timeout"),
    ],
)
def test_a_wrong_rule_is_refused_where_it_is_made(options, why):
    with pytest.raises(UsageError, match=why):
        RequireApproval(**options)
