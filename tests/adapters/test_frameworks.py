"""What holds of a wrapped agent, whatever its framework. Each talks to a loopback model through its own HTTP client."""

import asyncio
import uuid
from functools import partial
from importlib import import_module

import pytest

from protolink_bus import RETRY, Agent, Budget, CapabilityPolicy, MockLLM, RunContext, Task, current_run
from protolink_bus.adapters import agent_tool, wrap
from protolink_bus.errors import UsageError
from tests.adapters.model import script
from tests.crash.checks import assert_whole, drained, parked, requests, stored
from tests.crash.matrix import crash_everywhere, finish, last_marks
from tests.processes import blocking_gate, gate, record

LOOKUP, PAY, REFUND = ("lookup", {"key": "a"}), ("pay", {"amount": 5}), ("pay_back", {"order": "A-17"})
SLOW, WIRE, ASK = ("pay_slowly", {}), ("pay_by_wire", {"amount": 7}), ("ask_clerk", {"prompt": "Well?"})


async def lookup(key: str) -> str:
    """Look a key up."""
    return record(f"lookup {key}")


def pay(amount: int) -> str:
    """Pay."""
    return record("pay", key=current_run().idempotency_key)


async def pay_back(order: str, amount: int = 10) -> str:
    """Refund an order."""
    return record("pay back", order=order, amount=amount)


async def pay_by_wire(amount: int) -> str:
    """Pay by wire."""
    return record("pay by wire")


async def pay_slowly() -> str:
    """Pay, and wait for the receipt."""
    mark = record("pay slowly")
    await gate("receipt")
    return mark


def meet(name: str) -> str:
    """Wait for the others."""
    record("meet")
    blocking_gate("met")
    return name


def module_of(framework):
    return import_module(f"tests.adapters.frameworks.{framework}")


def shop(framework, url, **options):
    module, tools = module_of(framework), [lookup, pay, pay_back, pay_by_wire, pay_slowly, meet, agent_tool("clerk")]
    options = {
        "idempotent": ["lookup", "meet"],
        "tool_capabilities": {"pay_back": ["money"]},
        "policy": CapabilityPolicy({"money": "require_approval"}),
        "preview": {"pay_back": lambda order: f"Refund {order}"},
        "price": {"input": 2, "output": 8},
        **getattr(module, "WRAP_OPTIONS", {}),
        **options,
    }
    replies = [{"type": "tool_call", "tool": "ask_user", "args": {"question": "Which?"}}, "The clerk has spoken."]
    clerk = Agent("clerk", llm=MockLLM(replies), can_ask=True, delegates=[])
    return [wrap(module.build(url, tools, needs_approval=["pay_by_wire"]), "shop", "Takes orders.", **options), clerk]


@pytest.fixture
def start(framework, model, workers):
    return lambda options={}, **settings: workers.start(partial(shop, framework, model.url, **options), **settings)


def of_type(events, type):
    return [each.payload for each in events if each.type == type]


async def test_a_run_has_the_usual_events_and_usage(client, workers, start):
    await start()
    task = await client.send_task("shop", script([LOOKUP], [PAY], workers=workers))
    marks = last_marks(workers)
    assert task.result == f"{marks['model 2']} turn 1: {marks['lookup a']} {marks['pay']}"
    usage = task.usage
    assert (usage.steps, usage.llm_calls, usage.tool_calls, usage.input_tokens, usage.output_tokens) == (
        5,
        3,
        2,
        300,
        30,
    )
    assert_whole(events := await stored(client, task.id))
    assert [(each["name"], each["payload"]) for each in of_type(events, "action.requested")] == [LOOKUP, PAY]
    assert [each["result"] for each in of_type(events, "action.completed")] == [marks["lookup a"], marks["pay"]]
    started, said = (
        of_type(events, "llm.call.started")[0],
        of_type(events, "llm.call.completed")[0]["result"]["message"],
    )
    assert (started["model"], started["price"]) == ("scripted", {"input": 2, "output": 8, "currency": "USD"})
    assert (said["content"].strip(), said["tool_calls"][0]["name"]) == (marks["model 0"], "lookup")
    assert (await client.get_agent_card("shop")).capabilities["has_llm"]


async def calls_and_an_approval(client, workers):
    task = await finish(client, workers, await client.submit("shop", script([LOOKUP, REFUND], workers=workers)))
    marks = last_marks(workers)
    assert task.result == f"{marks['model 1']} turn 1: {marks['lookup a']} {marks['pay back']}"
    assert len(of_type(await stored(client, task.id), "approval.required")) == 1


async def two_turns(client, workers):
    for number in 1, 2:
        task_id = await client.submit("shop", Task.create_infer(script(), session_id="s"))
        assert (await finish(client, workers, task_id)).result.endswith(f"turn {number}:")
    await drained(client)
    assert len(await client.export_conversation("shop", "s")) == 2


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("scenario", "points"),
    [
        (calls_and_an_approval, ["llm.call.started", "llm.call.completed", "action.started", "approval.required"]),
        (two_turns, ["storage", "llm.call.completed"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
async def test_a_crash_at_any_commit_changes_nothing(framework, model, server, tmp_path, scenario, points):
    await crash_everywhere(partial(shop, framework, model.url), scenario, server.url, tmp_path, 0, points)


@pytest.mark.parametrize(("budget", "calls"), [(1, 1), (3, 1), (4, 2)])
async def test_a_budget_is_shared_with_a_native_child(client, workers, model, start, budget, calls):
    await start(linger=0)
    task_id = await client.submit("shop", Task.create_infer(script([ASK]), budget=Budget(max_llm_calls=budget)))
    task = await finish(client, workers, task_id)
    assert len(model.requests) == calls
    if budget < 4:
        assert task.failure.code == "budget_exceeded"
    else:
        assert task.result.endswith("The clerk has spoken.")


async def test_a_task_parks_while_its_child_waits(client, workers, model, start):
    worker = await start(linger=0)
    (question,) = await requests(client, task_id := await client.submit("shop", script([ASK, LOOKUP])))
    await parked(client, task_id)
    worker.kill()
    await start()
    await client.reply(question.id, "That one.")
    assert "The clerk has spoken." in (await client.wait(task_id)).result
    assert (len(model.requests), workers.names()) == (2, ["lookup a"])


@pytest.mark.parametrize("call", [REFUND, WIRE], ids=["by policy", "by the framework"])
@pytest.mark.parametrize("is_approved", [True, False], ids=["approved", "denied"])
async def test_an_approval_outlives_its_worker(client, workers, model, start, call, is_approved):
    worker = await start(linger=0)
    (request,) = await requests(client, task_id := await client.submit("shop", script([LOOKUP, call])))
    assert (request.kind, request.action.name) == ("approval", call[0])
    assert request.action.payload == ({"order": "A-17", "amount": 10} if call is REFUND else call[1])
    assert [each.parts[0].content for each in request.action.artifacts] == ["Refund A-17"] * (call is REFUND)
    await parked(client, task_id)
    worker.kill()
    await start()
    await (client.approve(request.id) if is_approved else client.deny(request.id, reason="Too much."))
    result = (await client.wait(task_id)).result
    assert ("Too much." in result, "pay b" in result) == (not is_approved, is_approved)
    assert (len(model.requests), len(workers.effects())) == (2, 1 + is_approved)


async def test_permissions_bind_its_tools(client, workers, start):
    await start()
    context = RunContext(permissions={"money": "deny"})
    assert "does not allow" in await client.ask("shop", script([REFUND]), context=context)
    assert workers.effects() == []


def found_receipt():
    return "the receipt"


def never_paid():
    return RETRY


@pytest.mark.parametrize("reconcile", [None, found_receipt, never_paid])
async def test_a_tool_that_is_cut_short_is_settled(client, workers, model, start, until, reconcile):
    options = {"reconcile": {"pay_slowly": reconcile} if reconcile else {}}
    worker = await start(options)
    task_id = await client.submit("shop", script([SLOW]))
    await until(workers.effects)
    worker.kill()
    workers.open("receipt")
    await start(options, linger=0)
    if reconcile is None:
        (request,) = await requests(client, task_id)
        assert (request.kind, request.action.name) == ("outcome", "pay_slowly")
        await parked(client, task_id)
        await client.settle(request.id, result="the receipt")
    result = (await client.wait(task_id)).result
    assert result.endswith(last_marks(workers)["pay slowly"] if reconcile is never_paid else "the receipt")
    assert (len(workers.effects()), len(model.requests)) == (1 + (reconcile is never_paid), 2)


async def test_parallel_calls_stay_parallel(client, workers, start, until):
    await start()
    task_id = await client.submit("shop", script([("meet", {"name": name}) for name in "aabcd"]))
    await until(lambda: len(workers.effects()) == 5)
    workers.open("met")
    assert (await client.wait(task_id)).result.endswith("a a b c d")


async def test_equal_calls_have_keys_of_their_own(client, workers, start):
    await start()
    await client.ask("shop", script([PAY, PAY], [PAY]))
    assert len({each["key"] for each in workers.effects()}) == 3


async def test_a_cancel_stops_it_and_the_conversation_goes_on(client, workers, model, start, until):
    await start()
    task_id = await client.submit("shop", Task.create_infer(script([PAY], [SLOW]), session_id="s"))
    await until(lambda: workers.effects("pay slowly"))
    task = await client.cancel_task(task_id)
    assert (task.state, [each.name for each in task.may_have_happened]) == ("canceled", ["pay_slowly"])
    assert (await client.ask("shop", Task.create_infer(script(), session_id="s"))).endswith("turn 2:")
    assert last_marks(workers)["pay"] in str(model.requests[-1]), "the next turn must know of the payment"


async def test_a_cancel_reaches_it_while_it_is_parked(client, workers, start):
    await start(linger=0)
    await requests(client, task_id := await client.submit("shop", Task.create_infer(script([REFUND]), session_id="s")))
    await parked(client, task_id)
    assert (await client.cancel_task(task_id)).state == "canceled"
    assert (await client.ask("shop", Task.create_infer(script(), session_id="s"))).endswith("turn 2:")
    assert (workers.effects(), await client.inbox()) == ([], [])


async def test_tokens_stream(client, model, start):
    await start()
    task, tokens = Task.create_infer(script(holds=True)), []
    async with client.watch(task.id) as events:
        await client.submit("shop", task)
        async for event in events:
            if event.type == "llm.stream":
                tokens.append(event.payload["text"])
                model.released.set()
    assert len(tokens) > 1 and "".join(tokens) == (await client.wait(task.id)).result


async def test_a_conversation_goes_on_in_another_process(client, workers, model, start):
    worker = await start()
    await client.ask("shop", Task.create_infer(script([LOOKUP]), session_id="s"))
    await drained(client)
    worker.kill()
    await start()
    assert (await client.ask("shop", Task.create_infer(script(), session_id="s"))).endswith("turn 2:")
    assert last_marks(workers)["lookup a"] in str(model.requests[-1])
    first, _ = await client.export_conversation("shop", "s")
    assert [each.role for each in first.messages] == ["user", "assistant", "tool", "assistant"]
    await client.delete_conversation("shop", "s")
    for session_id in "s", uuid.uuid4().hex, None, None:
        assert (await client.ask("shop", Task.create_infer(script(), session_id=session_id))).endswith("turn 1:")


async def test_the_frameworks_exceptions_stay_its_own(framework, client, start):
    await start()
    task = await client.send_task("shop", script(status=400))
    assert task.state == "failed" and "The model says no." in task.error
    assert module_of(framework).STATUS_ERROR in str(task.failure)


async def test_a_retry_pays_no_second_time(client, workers, start):
    await start()
    failed = await client.send_task("shop", Task.create_infer(script([PAY]), budget=Budget(max_llm_calls=1)))
    assert failed.failure.code == "budget_exceeded"
    await asyncio.wait_for(client.wait(await client.retry(failed.id)), 30)
    assert workers.names() == ["pay"]


def test_a_misspelt_tool_is_refused(framework):
    with pytest.raises(UsageError, match=r"tool_capabilities names 'pay_bak'.*Did you mean 'pay_back'"):
        shop(framework, "http://127.0.0.1/never-called", tool_capabilities={"pay_bak": ["money"]})
