"""Approvals, questions and unknown outcomes, with the workers killed in between."""

import asyncio
import json
import time
from functools import partial

import pytest

from protolink_bus import RETRY, Agent, AgentClient, CapabilityPolicy, MockLLM, Run, Task
from protolink_bus.errors import ConflictError
from tests.crash.checks import drained, parked, requests, stored, types
from tests.processes import gate, is_open, record


def writer(**options):
    agent = Agent("writer", policy=CapabilityPolicy({"files.write": "require_approval"}), **options)

    @agent.tool(capabilities=["files.write"], preview=lambda text: f"+{text}")
    def save(text: str) -> str:
        record(text)
        return text

    @agent.handler
    async def handle(task, run):
        if task.prompt == "twice":
            return [await run.tool("save", text="x") for _ in range(2)]
        calls = (run.tool("save", text=text) for text in "xy")
        return [str(each) for each in await asyncio.gather(*calls, return_exceptions=True)]

    return agent


def save(text):
    return Task.create_tool_call("save", {"text": text})


@pytest.mark.parametrize("linger", [0, 60], ids=["parked", "in memory"])
async def test_two_requests_answered_in_reverse_order_each_get_their_own_decision(client, workers, until, linger):
    await asyncio.gather(*(workers.start(writer, linger=linger) for _ in range(2)))
    task_id = await client.submit("writer", "both")
    x, y = sorted(await requests(client, task_id, 2), key=lambda each: each.action.payload["text"])
    assert (y.previews[0].parts[0].content, y.digest) == ("+y", y.action.digest) and x.digest != y.digest
    await client.approve(y.id, by="bob", reason="fine")
    await until(workers.effects)
    assert await client.approvals() == [x]
    await client.deny(x.id, by="ann", reason="no")
    assert (await client.wait(task_id)).result == ["'save' was denied by ann: no", "y"]
    assert workers.names() == ["y"]
    answers = [each.payload["answer"] for each in await stored(client, task_id) if each.type == "approval.decided"]
    assert [(each["decided_by"], each["reason"], "decided_at" in each) for each in answers] == [
        ("bob", "fine", True),
        ("ann", "no", True),
    ]


async def test_an_approval_is_used_once(client, workers):
    await workers.start(writer, linger=0)
    task = await client.send_task("writer", "twice")
    (first,) = task.requests
    await client.approve(first.id)
    (second,) = (await client.wait(task.id)).requests
    assert second.digest == first.digest and second.id != first.id
    with pytest.raises(ConflictError, match="already answered"):
        await client.approve(first.id)
    assert workers.names() == ["x"]


@pytest.mark.parametrize("up", [True, False], ids=["worker up", "worker down"])
async def test_the_first_of_racing_decisions_wins(client, workers, up):
    worker = await workers.start(writer)
    tasks = [await client.send_task("writer", save(str(n))) for n in range(10)]
    if not up:
        worker.kill()
    approved = []
    for n, task in enumerate(tasks):
        answers = [client.approve, client.deny][:: 1 if n % 2 else -1] * 2
        errors = await asyncio.gather(*(each(task.requests[0].id) for each in answers), return_exceptions=True)
        (winner,) = [each for each, error in zip(answers, errors, strict=True) if not isinstance(error, ConflictError)]
        approved += [str(n)] if winner == client.approve else []
    assert await client.inbox() == []  # though nobody may be up to record the answers
    await workers.start(writer)
    await drained(client)
    assert sorted(workers.names()) == approved and 0 < len(approved) < 10


async def test_an_expiry_denies_but_an_answer_in_time_counts_though_no_worker_was_up(client, workers):
    build = partial(writer, approval_timeout=3)
    worker = await workers.start(build, linger=0)
    ignored, answered = [await client.send_task("writer", save(text)) for text in "xy"]
    worker.kill()
    await client.approve(answered.requests[0].id)
    await requests(client, count=0)
    with pytest.raises(ConflictError, match="expired"):
        await client.approve(ignored.requests[0].id)
    await asyncio.sleep(max(0, answered.requests[0].expires_at.timestamp() - time.time()))
    await workers.start(build)
    assert "in time" in (await client.wait(ignored.id)).error
    assert (await client.wait(answered.id)).result == "y"
    assert workers.names() == ["y"]


def approve_x(request):
    return request.action.payload == {"text": "x"} or None


async def test_a_handler_on_the_agent_or_on_the_client_may_answer(settings, workers):
    await workers.start(partial(writer, approval_handler=approve_x))
    async with AgentClient(**settings, approval_handler=lambda request: False, name="desk") as client:
        assert await client.ask("writer", "both") == ["x", "'save' was denied by desk."]


async def test_junk_and_answers_for_another_action_decide_nothing(client, workers):
    await workers.start(writer, linger=0)
    task, other = [await client.send_task("writer", save(text)) for text in "xy"]
    (request,), mesh = task.requests, client.mesh
    decisions = mesh.subjects.queue("writer", "decisions", request.id, task.id)
    fitting = {"request_id": request.id, "digest": request.digest, "verdict": "approve"}
    for subject, body in [
        (decisions, b"\xff not JSON"),
        (decisions, {"stream": "TASKS", "seq": 7}),
        (decisions, fitting | {"digest": other.requests[0].digest}),
        (decisions, fitting | {"request_id": other.requests[0].id}),
        (mesh.subjects.queue("writer", "input", request.id, task.id), fitting),  # one who may only reply
        (mesh.subjects.queue("writer", "cancel", None, task.id), {"cancel": other.id}),
        (mesh.subjects.queue("writer", "wake", "x", "never-submitted"), {"step": "x"}),
    ]:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        await mesh.bus.append(mesh.subjects.tasks_stream, subject, data)
    await mesh.bus.append(mesh.subjects.records_stream, f"{mesh.subjects.tree('cancel', task.id)}.root", b"{}")
    await drained(client)
    assert (await client.inbox(), workers.effects()) == (task.requests + other.requests, [])
    assert await mesh.journals.head("never-submitted") is None
    await client.approve(request.id)
    assert (await client.wait(task.id)).result == "x"


def curious():
    boss, agent = Agent("boss", max_concurrency=1), Agent("curious", max_concurrency=1)

    @agent.tool(idempotent=True)
    async def confirm(run: Run) -> str:
        return await run.ask("Sure?")

    @agent.handler
    async def handle(task, run):
        if task.prompt == "sleep":
            await run.sleep(3 * 86400)
        return [await run.ask("Name?"), await run.tool("confirm")]

    @boss.handler
    async def delegate(task, run):
        return (await run.call("curious", task.prompt)).result

    return [boss, agent]


async def test_questions_and_timers_hold_no_worker_and_outlive_it(client, workers):
    worker = await workers.start(curious, linger=0.2)
    sleeping = await client.submit("boss", "sleep")
    waiting = [await client.send_task("boss", "ask") for _ in range(3)]  # on one slot each
    for task in (await client.get_tree(sleeping)) + (await client.get_tree(waiting[0].id)):
        await parked(client, task.id)
    for prompt, answer in ("Name?", "Ann"), ("Sure?", "yes"):
        task = await client.wait(waiting[0].id)
        assert (task.state, task.result, task.requests[0].prompt) == ("input-required", None, prompt)
        worker.kill()
        await client.reply(task.id, answer)
        worker = await workers.start(curious, linger=0.2)
    assert (await client.wait(task.id)).result == ["Ann", "yes"]
    assert (await client.get_task(sleeping)).state == "working"
    assert "task.resumed" not in await types(client, sleeping)


def inquisitive():
    def ask(messages):
        return {"type": "tool_call", "tool": "ask_user", "args": {"question": record("model")}}

    return Agent("inquisitive", llm=MockLLM([ask, lambda messages: f"Told: {messages[-1].content}"]), can_ask=True)


async def test_a_model_asks_the_caller_and_hears_the_reply_in_another_process(client, workers):
    worker = await workers.start(inquisitive)
    task = await client.send_task("inquisitive", "go")
    worker.kill()
    await client.reply(task.id, "blue")
    await workers.start(inquisitive)
    assert "blue" in (await client.wait(task.id)).result
    assert [each["mark"] for each in workers.effects()] == [task.requests[0].prompt]


def bank(reconcile=None):
    agent = Agent("bank")

    @agent.tool(reconcile=reconcile)
    async def pay(amount: int, run: Run) -> str:
        record("pay", key=run.idempotency_key)
        await gate("pay")
        return "paid"

    return agent


async def interrupted_payment(client, workers, until, build):
    worker = await workers.start(build)
    task_id = await client.submit("bank", Task.create_tool_call("pay", {"amount": 3}))
    await until(workers.effects)
    worker.kill()
    workers.open("pay")
    return task_id, await workers.start(build)


@pytest.mark.parametrize(
    ("how", "state", "result", "runs"),
    [
        ({"retry": True}, "completed", "paid", 2),
        ({"result": "seen"}, "completed", "seen", 1),
        ({"fail": "no"}, "failed", None, 1),
    ],
    ids=["retry", "result", "fail"],
)
async def test_an_interrupted_effect_waits_until_it_is_settled(client, workers, until, how, state, result, runs):
    task_id, worker = await interrupted_payment(client, workers, until, bank)
    (request,) = await requests(client)
    assert (request.kind, request.action.name, request.action.payload) == ("outcome", "pay", {"amount": 3})
    worker.kill()
    await workers.start(bank, linger=0)
    await parked(client, task_id)
    assert (await client.inbox(), len(workers.effects())) == ([request], 1)
    await client.settle(task_id, **how)
    task = await client.wait(task_id)
    assert (task.state, task.result) == (state, result)
    assert [each["key"] for each in workers.effects()] == [request.idempotency_key] * runs


def look_up(amount):
    return f"found {amount}" if is_open("booked") else RETRY


@pytest.mark.parametrize(("booked", "result", "runs"), [(True, "found 3", 1), (False, "paid", 2)])
async def test_a_tools_reconcile_function_settles_it(client, workers, until, booked, result, runs):
    if booked:
        workers.open("booked")
    task_id, _ = await interrupted_payment(client, workers, until, partial(bank, look_up))
    assert ((await client.wait(task_id)).result, len(workers.effects())) == (result, runs)
