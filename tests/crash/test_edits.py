"""The crash matrix of edited approvals, escalations and typed replies."""

from collections import Counter
from typing import Annotated

import pytest
from pydantic import AfterValidator

from protolink_bus import Agent, MockLLM, RequireApproval
from protolink_bus.errors import OutcomeUnknownError
from tests.crash.checks import stored
from tests.crash.matrix import crash_everywhere
from tests.processes import record


def lucky(number):
    if number == 13:
        raise ValueError("it is unlucky")
    return number


Lucky = Annotated[int, AfterValidator(lucky)]


class Tiers:
    def evaluate(self, action, context):
        if action.payload["amount"] > 1000:
            return RequireApproval("board")
        return RequireApproval("support", timeout=0.2, then=RequireApproval("finance"))


def agents():
    refund = {"type": "tool_call", "tool": "refund", "args": {"amount": 500}}
    bank = Agent("bank", llm=MockLLM([refund, lambda messages: f"Told: {messages[-1].content}"]), policy=Tiers())

    def look(amount):
        record("look", amount=amount)
        raise OutcomeUnknownError("The bank cannot tell.")

    @bank.tool(name="refund", reconcile=look)
    async def pay(amount: Lucky) -> str:
        return record("pay", amount=amount)

    asker = Agent("asker")

    @asker.handler
    async def ask(task, run):
        return await run.ask("How many?", output=Lucky) + 1

    return [bank, asker]


async def edit(client, workers, task_id, amounts, final):
    """`amounts` are the edits, in turn. The request after them is approved as it is."""
    while not (task := await client.wait(task_id)).state.ended:
        for request in task.requests:
            if request.kind == "approval":
                await client.approve(request.id, args={"amount": amounts.pop(0)} if amounts else None)
            else:
                assert request.action.payload == {"amount": final}
                await client.settle(request.id, **({"result": "paid"} if "pay" in workers.names() else {"retry": True}))
    assert {each["amount"] for each in workers.effects()} == {final}
    assert "pay" in workers.names()
    assert f'{{"amount":{final}}}' in task.result
    return Counter(event.type for event in await stored(client, task_id))


async def escalated_and_edited(client, workers):
    async for event in client.events(task_id := await client.submit("bank", "Refund it.")):
        if event.type == "approval.escalated":
            break
    counts = await edit(client, workers, task_id, [200], 200)
    assert [counts[each] for each in ("approval.required", "approval.escalated", "action.edited")] == [1, 1, 1]


async def refused_and_passed_on(client, workers):
    counts = await edit(client, workers, await client.submit("bank", "Refund it."), [13, 5000], 5000)
    assert [counts[each] for each in ("approval.required", "approval.decided", "action.edited")] == [3, 3, 1]


async def typed_reply(client, workers):
    task_id = await client.submit("asker", "Go.")
    for reply in 13, "41":
        await client.reply((await client.wait(task_id)).requests[0].id, reply)
    assert (await client.wait(task_id)).result == 42


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("scenario", "linger", "points"),
    [
        (escalated_and_edited, 0, ["approval.escalated", "approval.decided", "action.edited", "action.completed"]),
        (refused_and_passed_on, 30, ["approval.required", "approval.decided", "action.edited"]),
        (typed_reply, 0, ["question.asked", "question.answered"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
async def test_a_crash_at_any_commit_keeps_an_edit(server, tmp_path, scenario, linger, points):
    await crash_everywhere(agents, scenario, server.url, tmp_path, linger, points)
