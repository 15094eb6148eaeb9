"""What runs must pass, and give its types."""

import asyncio
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, assert_type

from pydantic import BaseModel

from protolink_bus import (
    Agent,
    AgentClient,
    ApprovalDecision,
    ApprovalRequest,
    BlockingClient,
    CapabilityPolicy,
    RequireApproval,
    Run,
    RunAction,
    RunContext,
    RunEvent,
    Task,
    Worker,
    create_llm,
)
from protolink_bus.flows import Graph, Parallel, Pipeline, Router
from protolink_bus.payloads import ApprovalRequired, LLMStream, payload_of


class Review(BaseModel):
    stars: int


class Tiers:
    def evaluate(self, action: RunAction, context: RunContext) -> RequireApproval | Literal["allow"]:
        return RequireApproval("finance", timedelta(hours=1)) if action.payload["amount"] > 100 else "allow"


async def halve(request: ApprovalRequest) -> ApprovalDecision:
    return ApprovalDecision(True, args={"amount": request.action.payload["amount"] // 2})


helper = Agent("helper", policy=CapabilityPolicy({"money": RequireApproval("support"), "rm": "deny"}))
flow = Pipeline([helper], name="flow", policy=Tiers(), max_concurrency=2).add_step("b", retries=2, name="b")
agent = Agent(
    "a", llm=create_llm("mock", replies=["Hi"]), delegates=[helper, flow, "c"], tags=["x"], approval_handler=halve
)
Worker(agent, flow, url="memory://", lease=1, tls_ca=Path("ca.pem"), namespace=None)
Router({"a": helper}, llm="mock", name="router")
Graph(max_iterations=3, name="graph").add_node("a", helper, timeout=1)
Parallel.map(helper, [1, 2], max_concurrency=2, collect_failures=True)


@agent.tool(idempotent=True, capabilities=["money"], timeout=timedelta(seconds=1))
def charge(order: str, amount: int, *, note: str = "") -> int:
    return amount


async def fetch(url: str, retries: int = 0) -> bytes:
    return b""


@agent.handler
async def handle(task: Task, run: Run) -> None:
    assert_type(charge("A-17", 200), int)
    assert_type(await run.step("charge", charge, "A-17", 200), int)
    assert_type(await run.step("charge", charge, "A-17", amount=200), int)
    assert_type(await run.step("charge", charge, "A-17", 200, capabilities=["money"]), int)
    assert_type(await run.step("charge", charge, "A-17", 200, note="", idempotent=True), int)
    assert_type(await run.step("charge", charge, order="A-17", amount=200, idempotent=True), int)
    assert_type(await run.step("charge", partial(charge, "A-17"), 200, idempotent=True), int)
    assert_type(await run.step("fetch", fetch, "url"), bytes)
    assert_type(await run.step("fetch", fetch, "url", idempotent=True), bytes)
    assert_type(await run.step("fetch", fetch, "url", retries=2, idempotent=True), bytes)
    assert_type(await run.step("fetch", lambda: fetch("url"), idempotent=True), bytes)
    assert_type(await asyncio.create_task(run.step("fetch", fetch, "url")), bytes)
    await run.step("report", print, "Day", 1, idempotent=True)
    await run.step("report", print, "Day", 1, sep="")
    await run.step("check", str, task.prompt, idempotent=True)
    for callee in helper, flow, "helper", (await run.discover())[0]:
        assert_type(await run.call(callee, "Hi"), Task)
    assert_type(await run.infer("Hi", output=Review), Review)
    assert_type(await run.infer("Hi", output={"type": "integer"}), Any)
    assert_type(await run.ask("Which?", output=Literal["red", "blue"]), Literal["red", "blue"])
    assert_type(await run.ask("How many?", output=int | None, timeout=60), int | None)
    assert_type(await run.ask("Well?"), Any)


async def clients(client: AgentClient, event: RunEvent) -> None:
    assert_type(await client.ask(agent, "Hi", output=list[Review], timeout=1), list[Review])
    task = await client.send_task(flow, Task.create_infer("Hi", session_id="s"))
    await client.approve(task.requests[0], args={"amount": 200})
    await client.reply(task, "yes")
    await flow.execute("Hi", url="memory://", approval_handler=lambda request: True)
    match payload_of(event):
        case LLMStream(text=text):
            assert_type(text, str)
        case ApprovalRequired(request=request):
            assert_type(request, ApprovalRequest)


with BlockingClient("memory://", approval_handler=halve, outage_timeout=1) as blocking:
    assert_type(blocking.send_task(agent, "Hi", timeout=1), Task)
    assert_type(blocking.ask("a", "Hi", output=Review), Review)
    assert_type(blocking.events("id", follow=False), Iterator[RunEvent])
    assert_type(blocking.storage("notes").keys(), list[str])
    assert_type(blocking.connected, bool)
