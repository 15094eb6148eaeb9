"""Hooks, fallback and `retry=` in the crash matrix, and with a worker that is replaced."""

import pytest

from protolink_bus import Agent, Budget, CapabilityPolicy, Middleware, MockLLM, Run, RunContext, Task
from protolink_bus.errors import ModelError, RejectedError
from protolink_bus.llm import RetryPolicy
from tests.crash.checks import requests, stored
from tests.crash.matrix import crash_everywhere, finish
from tests.middleware.making import CARD, Redact, hooks, never_carried, raising, stored_bytes
from tests.processes import gate, record


class Stamp(Middleware):
    def before_tool(self, name, args, run):
        return {"stamp": record("stamp")}


def agents():
    def down(_):
        raise ModelError("It is down.", retryable=True)

    def think(messages):
        if messages[-1].content == "Pay.":
            return {"type": "tool_call", "tool": "pay", "args": {}}
        return f"{CARD} {messages[-1].content}"

    policy, llm = CapabilityPolicy({"money": "require_approval"}), [MockLLM([down]), MockLLM([think])]
    desk = Agent("desk", llm=llm, delegates=[], policy=policy, middleware=[Stamp(), Redact()])
    strict = Agent("strict", middleware=hooks(after_tool=raising(RejectedError("No."))))
    flaky = Agent("flaky", policy=policy)

    @strict.tool
    @desk.tool(capabilities=["money"])
    async def pay(stamp: str = "") -> str:
        record("pay", stamp=stamp)
        return CARD

    @flaky.tool(idempotent=True, capabilities=["money"], retry=RetryPolicy(max_attempts=3, initial_delay=0.2))
    async def load(run: Run) -> None:
        record("load", key=run.idempotency_key)
        raise OSError("It is down.")

    return [desk, strict, flaky]


async def hooks_and_fallback(client, workers):
    task = await finish(client, workers, await client.submit("desk", "Pay.", context=RunContext(session_id="s")))
    events = await stored(client, task.id)
    (approved,) = [each.payload["request"]["action"] for each in events if each.type == "approval.required"]
    assert [each["stamp"] for each in workers.effects("pay")] == [approved["payload"]["stamp"]]
    assert task.result.startswith("# Result of pay")
    assert [each.type for each in events].count("llm.call.failed") == 2
    assert CARD.encode() not in await stored_bytes(client)


async def rejected_result(client, workers):
    task = await finish(client, workers, await client.submit("strict", Task.create_tool_call("pay")))
    assert (task.state, task.may_have_happened, workers.names()) == ("rejected", [], ["pay"])
    assert [each.type for each in await stored(client, task.id)].count("action.completed") == 1


async def reattempts(client, workers):
    context = RunContext(budget=Budget(max_tool_calls=3))
    task = await finish(client, workers, await client.submit("flaky", Task.create_tool_call("load"), context=context))
    events = await stored(client, task.id)
    assert task.failure.code == "OSError"
    assert [each.payload["attempt"] for each in events if each.type == "action.retrying"] == [1, 2]
    assert [each.type for each in events].count("approval.required") == 1
    assert len(workers.effects()) in (3, 4) and len({each["key"] for each in workers.effects()}) == 1


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("scenario", "linger", "points"),
    [
        (hooks_and_fallback, 0, ["llm.call.failed", "middleware.applied", "approval.decided", "action.completed"]),
        (rejected_result, 30, ["action.started", "action.completed"]),
        (reattempts, 0, ["action.retrying", "ledger", "queue wake", "action.failed"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
async def test_a_crash_at_any_commit_changes_nothing_for_hooks_and_retries(server, tmp_path, scenario, linger, points):
    await crash_everywhere(agents, scenario, server.url, tmp_path, linger, points)


def gated():
    agent = Agent("bank", middleware=[Redact()])

    @agent.tool
    async def pay() -> str:
        record("pay")
        await gate("pay")
        return CARD

    return agent


async def test_a_replaced_workers_offer_is_screened_once(client, workers, until):
    zombie = await workers.start(gated)
    async with never_carried(client):
        task_id = await client.submit("bank", Task.create_tool_call("pay"))
        await until(workers.effects)
        zombie.freeze()
        await workers.start(gated)
        await requests(client, task_id)
        workers.open("pay")
        zombie.thaw()
        assert (await client.wait(task_id, until_end=True)).result == "#"
