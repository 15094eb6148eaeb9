"""The crash matrix of hand-offs and steering."""

import pytest

from protolink_bus import Agent, CapabilityPolicy, MockLLM, RunContext
from tests.crash.checks import drained, requests
from tests.crash.matrix import crash_everywhere, finish
from tests.processes import gate, record

CHAT = RunContext(session_id="s")
SAID = ("refund", "hold", "two", "where?", "thanks")


def agents():
    def bill(messages):
        if "is paused" in messages[0].content:
            return "It is pending."
        if messages[-1].content in ("refund", "hold"):
            return {"type": "tool_call", "tool": messages[-1].content, "args": {}}
        return " ".join(each.content for each in messages if each.role == "user" and each.content in SAID)

    billing = Agent(
        "billing", llm=MockLLM([bill]), policy=CapabilityPolicy({"money": "require_approval"}), delegates=[]
    )

    @billing.tool(capabilities=["money"])
    async def refund() -> str:
        return record("pay back")

    @billing.tool(idempotent=True)
    async def hold() -> None:
        record("hold")
        await gate("hold")

    return [Agent("triage", llm=MockLLM([{"type": "handoff", "agent": "billing"}]), handoffs=[billing]), billing]


async def hand_off(client, workers):
    for text, answer in ("refund", "refund"), ("thanks", "refund thanks"):
        task = await finish(client, workers, await client.submit("triage", text, context=CHAT))
        assert task.result == answer
    assert task.usage.llm_calls == 0 and workers.names() == ["pay back"]


async def steering(client, workers):
    first = await client.submit("billing", "hold", context=CHAT)
    while not workers.effects():
        await client.get_task(first)
    second = await client.submit("billing", "two", context=CHAT, if_busy="steer")
    workers.open("hold")
    assert [(await client.wait(each)).result for each in (first, second)] == ["hold two"] * 2
    await drained(client)
    assert len(await client.export_conversation("billing", "s")) == 1


async def aside(client, workers):
    await requests(client, first := await client.submit("billing", "refund", context=CHAT))
    assert await client.ask("billing", "where?", context=CHAT, if_busy="steer") == "It is pending."
    assert (await finish(client, workers, first)).result == "refund"
    await drained(client)
    assert len(await client.export_conversation("billing", "s")) == 2


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("scenario", "linger", "points"),
    [
        (hand_off, 30, ["conversation.handed_off", "queue submit", "storage"]),
        (steering, 0, ["conversation.steered", "turns", "delete"]),
        (aside, 0, ["turns", "storage", "queue wake"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
async def test_a_crash_at_any_commit_changes_no_conversation(server, tmp_path, scenario, linger, points):
    await crash_everywhere(agents, scenario, server.url, tmp_path, linger, points)
