"""An approver edits a tool's arguments, and what was approved is still what runs."""

import asyncio
import uuid
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr

from protolink_bus import (
    Agent,
    AgentClient,
    ApprovalDecision,
    CapabilityPolicy,
    MockLLM,
    RequireApproval,
    Run,
    RunContext,
    Task,
)
from protolink_bus.data.requests import Answer
from protolink_bus.errors import ConflictError, InvalidArgumentsError, OutcomeUnknownError, UsageError
from protolink_bus.run.run import ForeignTool
from protolink_bus.tools.tool import RETRY
from tests.crash.checks import parked, requests, stored

ASK = CapabilityPolicy({"money": "require_approval"})


class Tiers:
    def evaluate(self, action, context):
        amount = action.payload.get("amount", 0)
        if amount > 10_000:
            return "deny"
        return RequireApproval("finance" if amount > 1000 else "support", timeout=3600) if amount else "allow"


def not_thirteen(amount):
    if amount == 13:
        raise ValueError("it is unlucky")
    if amount == 14:
        raise ZeroDivisionError("a validator divides by zero")
    return amount


def bank(paid, **options):
    agent = Agent("bank", **{"policy": Tiers(), **options})

    @agent.tool(capabilities=["money"], preview=lambda amount: f"{amount} back")
    async def refund(order: str, amount: Annotated[int, Field(gt=0), AfterValidator(not_thirteen)], unit: str = "USD"):
        paid.append((order, amount, unit))
        return "done"

    return agent


ARGS = {"order": "A-17", "amount": 500, "unit": "EUR"}


def call(args=ARGS, tool="refund"):
    return Task.create_tool_call(tool, args)


async def next_request(client, task):
    (request,) = (await client.wait(task.id)).requests
    await parked(client, task.id)
    return request


async def test_an_edit_runs_and_both_versions_are_on_record(serve, client):
    await serve(bank(paid := []), linger=0)
    request = await next_request(client, task := await client.send_task("bank", call()))
    await client.approve(request.id, args={"order": "A-17", "amount": 200}, by="ann")
    with pytest.raises(ConflictError, match="edit, by ann"):
        await client.approve(request.id)
    (part,) = (await client.wait(task.id)).artifacts[-1].parts
    assert (paid, part.metadata) == ([("A-17", 200, "EUR")], {"edited_args": {"amount": 200}})
    events = {each.type: each.payload for each in await stored(client, task.id)}
    assert events["action.requested"]["payload"] == ARGS
    assert events["action.edited"]["payload"] == ARGS | {"amount": 200}
    assert events["approval.decided"]["answer"]["decided_by"] == "ann"


async def test_what_the_schema_refuses_raises_at_once_and_the_request_stays(serve, client):
    await serve(bank(paid := []))
    (request,) = (task := await client.send_task("bank", call())).requests
    for args, why in [
        ({"amount": "lots"}, "amount"),
        ({"amount": -1}, "minimum"),
        ({"amuont": 1}, "amuont"),
        ([1], "list"),
    ]:
        with pytest.raises(InvalidArgumentsError, match=why):
            await client.approve(request.id, args=args)
    assert await client.inbox() == [request]
    await client.approve(request.id, args=ARGS)
    await client.wait(task.id)
    assert paid == [("A-17", 500, "EUR")]
    assert "action.edited" not in [each.type for each in await stored(client, task.id)]


@pytest.mark.parametrize(
    ("value", "why"),
    [
        ({"amount": 13}, "unlucky"),
        ({"amount": 14}, "zero"),
        ({"amount": 10_001}, "policy"),
        ({"x": 1}, "x"),
        (None, "object"),
    ],
)
async def test_what_only_the_worker_refuses_does_not_run_and_is_asked_again(serve, client, value, why):
    await serve(bank(paid := []), linger=0)
    first = await next_request(client, task := await client.send_task("bank", call()))
    await client.mesh.inbox.answer(first, Answer(first.id, first.digest, "edit", value, decided_by="ann"))
    second = await next_request(client, task)
    assert why in second.reason and "by ann" in second.reason
    assert (second.follows, second.action.payload, second.expires_at, paid) == (first.id, ARGS, first.expires_at, [])
    await client.approve(second.id, args={"amount": 12})
    await client.wait(task.id)
    assert paid == [("A-17", 12, "EUR")]


async def test_an_edit_that_is_another_groups_goes_to_that_group(serve, client):
    await serve(bank(paid := []), linger=0)
    first = await next_request(client, task := await client.send_task("bank", call()))
    await client.approve(first.id, args={"amount": 5000})
    second = await next_request(client, task)
    assert (first.group, second.group, second.previews[0].parts[0].content) == ("support", "finance", "5000 back")
    await client.mesh.queues.answer("bank", task.id, Answer(second.id, first.digest, "approve"))
    assert (await client.inbox(), paid) == ([second], [])
    await client.approve(second.id, args={"unit": "GBP"})
    await client.wait(task.id)
    assert paid == [("A-17", 5000, "GBP")]


async def test_a_contexts_permissions_alone_can_ask_for_an_edit(serve, client):
    await serve(bank(paid := [], policy=None))
    task = await client.send_task("bank", call(), context=RunContext(permissions={"money": "require_approval"}))
    await client.approve(task.id, args={"amount": 7})
    await client.wait(task.id)
    assert paid == [("A-17", 7, "EUR")]


class Login(BaseModel):
    user: str
    password: SecretStr


async def test_no_value_is_converted_twice_or_unseen(serve, client):
    agent, got = Agent("bank", policy=ASK), []

    @agent.tool(capabilities=["money"])
    async def pay(
        cents: Annotated[int, AfterValidator(lambda euros: euros * 100)],
        fee: Decimal,
        login: Login,
        key: Annotated[str, Field(default_factory=lambda: uuid.uuid4().hex)],
    ):
        got.append((cents, fee, login.password.get_secret_value(), key))

    await serve(agent, linger=0)
    args = {"cents": 3, "fee": 1, "login": {"user": "ann", "password": "hunter2"}}
    request = await next_request(client, task := await client.send_task("bank", call(args, "pay")))
    shown = request.action.payload
    with pytest.raises(UsageError, match="'login' holds a secret"):
        await client.approve(request.id, args={"login": shown["login"] | {"user": "bob"}})
    await client.approve(request.id, args=shown | {"fee": 19.99})
    await client.wait(task.id)
    assert got == [(300, Decimal("19.99"), "hunter2", shown["key"])]

    request = await next_request(client, task := await client.send_task("bank", call(args, "pay")))
    await client.approve(request.id, args={"cents": 200})
    again = await next_request(client, task)
    assert (again.action.payload, len(got)) == (request.action.payload | {"cents": 20_000}, 1)
    await client.approve(again.id)
    await client.wait(task.id)
    assert got[1] == (20_000, 1, "hunter2", request.action.payload["key"])


@pytest.mark.parametrize("whose", ["agent", "client"])
async def test_a_handler_edits_and_its_wrong_edit_goes_to_a_person(serve, settings, whose):
    def handler(request):
        return ApprovalDecision(True, args={"amount": request.action.payload["amount"] // 2})

    await serve(bank(paid := [], approval_handler=handler if whose == "agent" else None))
    async with AgentClient(**settings, approval_handler=handler) as client:
        assert await client.ask("bank", call()) == "done"
        (request,) = (await client.send_task("bank", call(ARGS | {"amount": 26}))).requests
    assert "unlucky" in request.reason
    assert paid == [("A-17", 250, "EUR")]


@pytest.mark.parametrize(("kind", "why"), [("step", "a step"), ("call", "another agent"), ("foreign", "framework")])
async def test_what_cannot_be_edited_says_so(serve, client, kind, why):
    agent, ran = Agent("desk", policy=CapabilityPolicy(default_effect="require_approval")), []

    async def note(args):
        ran.append(args)

    @agent.handler
    async def handle(task, run):
        if kind == "step":
            await run.step("note", note, 1, capabilities=["money"])
        elif kind == "call":
            await run.call("bank", call())
        else:
            await run.call_tool("note", {"amount": 1}, ForeignTool(note))

    await serve(agent, bank(ran))
    (request,) = (task := await client.send_task("desk", "Go.")).requests
    with pytest.raises(UsageError, match=f"cannot be edited: .*{why}"):
        await client.approve(request.id, args={"amount": 2})
    await client.mesh.inbox.answer(request, Answer(request.id, request.digest, "edit", {"amount": 2}))
    (again,) = (await client.wait(task.id)).requests
    assert (again.digest, why in again.reason, ran) == (request.digest, True, [])


@pytest.mark.parametrize("through", ["tool_call", "agent_call"])
async def test_the_model_is_told_what_ran_also_on_a_resume_and_in_a_retry(serve, client, through):
    action = {"type": through, "agent": "bank", "action": "tool_call", "tool": "refund", "args": ARGS}
    told = []

    def answer(messages):
        told.append(messages[-1].content)
        if len(told) == 1:
            raise RuntimeError("The model is down.")
        return "Refunded."

    llm, paid = MockLLM([action, answer]), []
    agents = [bank(paid, llm=llm)] if through == "tool_call" else [Agent("desk", llm=llm), bank(paid)]
    await serve(*agents, linger=0)
    task = await client.send_task(agents[0].name, "Refund it.")
    await parked(client, task.id)
    await client.approve(task.id, args={"amount": 200})
    assert (await client.wait(task.id)).state == "failed"
    assert (await client.wait(await client.retry(task.id))).result == "Refunded."
    assert told[0] == told[1] and 'took the place of yours: {"amount":200}' in told[0]
    assert paid == [("A-17", 200, "EUR")]


def flaky(seen, verdict):
    """Its first call never ends, or ends unknown. `seen` gets what the tool and `reconcile` are given."""
    agent = Agent("bank", policy=ASK)

    def look(amount, run):
        seen.append(("reconcile", amount, run.idempotency_key))
        return verdict

    @agent.tool(capabilities=["money"], reconcile=look)
    async def refund(amount: int, run: Run, hangs: bool = False) -> int:
        seen.append(("refund", amount, run.idempotency_key))
        if len(seen) == 1:
            if hangs:
                await asyncio.Event().wait()
            raise OutcomeUnknownError("The line went dead.")
        return amount

    return agent


async def test_an_unknown_outcome_is_settled_and_tried_again_with_the_edit(serve, client):
    await serve(flaky(seen := [], None), linger=0)
    task = await client.send_task("bank", call({"amount": 500}))
    await client.approve(task.id, args={"amount": 200})
    unknown = await next_request(client, task)
    assert (unknown.kind, unknown.action.payload["amount"]) == ("outcome", 200)
    await client.settle(unknown.id, retry=True)
    assert (await client.wait(task.id)).result == 200
    assert [each[:2] for each in seen] == [("refund", 200), ("reconcile", 200), ("refund", 200)]


async def test_a_second_call_of_one_that_was_given_up_has_its_edit(serve, client, until):
    agent = flaky(seen := [], RETRY)

    @agent.handler
    async def handle(task, run):
        first = asyncio.create_task(run.tool("refund", amount=500, hangs=True))
        await run.ask("Give up?")
        first.cancel()
        await asyncio.wait([first])
        return await run.tool("refund", amount=500, hangs=True)

    await serve(agent, linger=0)
    task = await client.send_task("bank", "Go.")
    await requests(client, count=2)
    await client.approve(task.id, args={"amount": 200})
    await until(lambda: seen)
    await client.reply(task.id, "yes")
    again = await next_request(client, task)
    assert again.action.payload["amount"] == 200
    await client.approve(again.id)
    assert (await client.wait(task.id)).result == 200
    assert [each[0] for each in seen] == ["refund", "reconcile", "refund"]
    assert len({each[1:] for each in seen}) == 1


async def test_a_retry_of_a_call_that_may_have_happened_has_its_edit(serve, client):
    await serve(flaky(seen := [], None), linger=0)
    task = await client.send_task("bank", call({"amount": 500}))
    await client.approve(task.id, args={"amount": 200})
    await next_request(client, task)
    await client.cancel_task(task.id)
    request = await next_request(client, retry := await client.get_task(await client.retry(task.id)))
    assert request.action.payload["amount"] == 200
    await client.approve(request.id)
    assert (await client.wait(retry.id)).result == 200
    assert len({each[1:] for each in seen}) == 1
