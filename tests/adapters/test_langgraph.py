"""What is particular to LangGraph: hand-built graphs, interrupts, checkpointers, middleware and its error handling."""

import asyncio
import json
import operator
import random
import runpy
import sys
import uuid
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelFallbackMiddleware,
    ToolCallLimitMiddleware,
    ToolRetryMiddleware,
    before_model,
    dynamic_prompt,
    wrap_tool_call,
)
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime
from langchain_core.globals import get_llm_cache
from langchain_core.messages import AIMessage, RemoveMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.func import task as as_a_task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, Overwrite, RetryPolicy, Send, interrupt
from pydantic import AfterValidator, BaseModel, Field

from protolink_bus import Budget, CapabilityPolicy, Message, Part, Task, Worker
from protolink_bus.adapters import wrap
from protolink_bus.adapters.langgraph.values import TAG, decode, encode
from protolink_bus.errors import OutcomeUnknownError, UsageError
from tests.adapters.frameworks.langgraph import chat_model
from tests.adapters.model import script
from tests.crash.checks import parked, requests, stored
from tests.crash.matrix import crash_everywhere, finish, last_marks
from tests.processes import blocking_gate, gate, is_open, record

AT_ONCE = RetryPolicy(initial_interval=0.01, jitter=False, retry_on=Exception)
PAY, MONEY = ("pay", {"amount": 5}), CapabilityPolicy({"money": "require_approval"})
NOWHERE = "http://127.0.0.1/never-called"


class Log(TypedDict, total=False):
    text: str
    log: Annotated[list, operator.add]


def chain(state, *nodes, **options):
    builder = StateGraph(state)
    for before, node in zip((None, *nodes), nodes, strict=False):
        builder.add_node(node, **options).add_edge(before.__name__ if before else START, node.__name__)
    return builder


def pay(amount: int) -> str:
    """Pay."""
    return record("pay")


def confirm(state):
    return {"log": [interrupt("Go on?")]}


def state_task(**values):
    return Task(messages=[Message.user(Part.json(values))])


def served(make, url, args, options):
    return wrap(make(url, *args), "shop", **options)


@pytest.fixture
def start(model, workers):
    return lambda make, *args, **options: workers.start(partial(served, make, model.url, args, options), linger=0)


@pytest.fixture
def after_a_kill(client, start):
    """Runs a task to its first request, and goes on in another process. Gives the task's id and the request."""

    async def run(task, make, *args, **options):
        worker = await start(make, *args, **options)
        (request,) = await requests(client, task_id := await client.submit("shop", task))
        await parked(client, task_id)
        worker.kill()
        await start(make, *args, **options)
        return task_id, request

    return run


# Graphs


def fan_out(url):
    async def price(state):
        return {"log": [record(f"price {state['text']}")]}

    def pick(state) -> Command:
        return Command(update={"log": [record("pick")]}, goto="inner")

    def leave(state):
        return Command(graph=Command.PARENT, goto="confirm", update={"log": [record("leave")]})

    def spread(state):
        record("spread")
        return [Send("price", {"text": each}) for each in random.sample(state["text"], len(state["text"]))]

    builder = StateGraph(Log).add_node(price).add_node(pick).add_node(confirm)
    builder.add_node("inner", chain(Log, leave).compile())
    return builder.add_conditional_edges(START, spread).add_edge("price", "pick").compile()


async def test_nodes_routers_and_subgraphs_run_once(client, workers, after_a_kill):
    task_id, question = await after_a_kill(state_task(text="abc"), fan_out, idempotent=["confirm"])
    assert question.prompt == "Go on?"
    await client.reply(question.id, "yes")
    result, marks = (await client.wait(task_id)).result, last_marks(workers)
    assert sorted(workers.names()) == ["leave", "pick", "price a", "price b", "price c", "spread"]
    assert sorted(result["log"][:3]) == [marks[f"price {each}"] for each in "abc"]
    assert (result["text"], result["log"][3:]) == ("abc", [marks["pick"], marks["leave"], "yes"])


def drafting(url, is_sync):
    llm = chat_model(url)

    def ask(draft):
        return {"log": [draft.text, interrupt({"draft": draft.text}), interrupt("Sure?")]}

    async def write(state):
        return ask(await llm.ainvoke(state["text"], {"callbacks": []}))

    def write_in_thread(state):
        return ask(llm.invoke(state["text"]))

    def check(state):
        return {"log": [get_llm_cache() is None]}

    builder = StateGraph(Log).add_sequence([("write", write_in_thread if is_sync else write), check])
    return builder.add_edge(START, "write").compile()


@pytest.mark.parametrize("is_sync", [False, True], ids=["async", "sync"])
async def test_a_model_call_before_an_interrupt_is_not_repeated(client, model, after_a_kill, is_sync):
    task_id, first = await after_a_kill(state_task(text=script()), drafting, is_sync, idempotent=["write"])
    await client.reply(first.id, False)
    (second,) = await requests(client, task_id)
    await client.reply(second.id, {"sure": True})
    task = await client.wait(task_id)
    assert task.result["log"] == [json.loads(first.prompt)["draft"], False, {"sure": True}, True]
    assert (len(model.requests), task.usage.llm_calls, task.usage.input_tokens) == (1, 1, 100)


async def a_draft_and_two_questions(client, workers):
    task = await finish(client, workers, await client.submit("shop", state_task(text=script(workers=workers))))
    assert task.result["log"][0] == f"{last_marks(workers)['model 0']} turn 1:"


@pytest.mark.timeout(600)
async def test_a_crash_at_any_commit_of_a_node_changes_nothing(model, server, tmp_path):
    build = partial(served, drafting, model.url, [True], {"idempotent": ["write", "check"]})
    await crash_everywhere(build, a_draft_and_two_questions, server.url, tmp_path, 0, ["llm.call.completed"])


def talking(url, how):
    llm = chat_model(url)

    def in_thread(state):
        return {"messages": [llm.invoke(state["messages"])]}

    async def streaming(state):
        return {"messages": ("ai", "".join([each.text async for each in llm.astream(state["messages"])]))}

    async def blocking(state):
        return in_thread(state)

    def swallowing(state):
        for _ in range(3):
            with suppress(Exception):
                llm.invoke(state["messages"])

    return chain(MessagesState, locals()[how], retry_policy=AT_ONCE).compile()


@pytest.mark.parametrize("how", ["in_thread", "streaming"])
async def test_a_model_call_in_a_users_node_streams_and_counts(client, model, start, how):
    await start(talking, how)
    task, tokens = Task.create_infer(script(holds=True)), []
    async with client.watch(task.id) as events:
        await client.submit("shop", task)
        async for event in events:
            if event.type == "llm.stream":
                tokens.append(event.payload["text"])
                model.released.set()
    task = await client.wait(task.id)
    assert len(tokens) > 1 and "".join(tokens) == task.result
    assert (task.usage.llm_calls, task.usage.output_tokens) == (1, 10)
    events = await stored(client, task.id)
    assert "sk-not-a-real-key" not in str(events)
    assert "replay.noted" not in [each.type for each in events], "the client's timeouts must have no record"


async def test_a_sync_model_call_on_the_loop_is_refused(client, model, start):
    await start(talking, "blocking")
    assert "Await ainvoke()" in (await client.send_task("shop", script())).error
    assert model.requests == []


def asking(url, schema=None):
    def ask(state):
        return {"log": [interrupt(f"How many {state['text']}?", response_schema=schema)]}

    def both(state):
        return [Send("ask", {"text": each}) for each in ("apples", "pears")[: 1 if schema else 2]]

    return StateGraph(Log).add_node(ask).add_conditional_edges(START, both).compile()


async def test_parallel_interrupts_each_get_their_own_reply(client, start):
    await start(asking, idempotent=["ask"])
    questions = await requests(client, task_id := await client.submit("shop", state_task(text="")), 2)
    await parked(client, task_id)
    for question in sorted(questions, key=lambda each: each.prompt, reverse=True):
        await client.reply(question.id, question.prompt[9:-1])
    assert (await client.wait(task_id)).result["log"] == ["apples", "pears"]


async def test_a_reply_that_does_not_fit_is_asked_for_again(client, start):
    await start(asking, int, idempotent=["ask"])
    (first,) = await requests(client, task_id := await client.submit("shop", state_task(text="")))
    await client.reply(first.id, "many")
    (second,) = await requests(client, task_id)
    assert second.prompt == f"That reply does not fit. {first.prompt}" and "integer" in first.prompt
    await client.reply(second.id, "3")
    assert (await client.wait(task_id)).result["log"] == [3]


async def test_a_node_that_interrupts_must_be_idempotent(client, start):
    await start(asking)
    error = (await client.send_task("shop", state_task(text=""))).error
    assert "The node 'ask' calls interrupt()" in error and "idempotent" in error


def charging(url):
    def charge(state):
        mark = record("charge")
        blocking_gate("receipt")
        return {"log": [mark]}

    return chain(Log, charge).compile()


@pytest.mark.parametrize("idempotent", [[], ["charge"]])
async def test_a_node_that_is_cut_short(client, workers, start, until, idempotent):
    worker = await start(charging, idempotent=idempotent)
    task_id = await client.submit("shop", state_task(text=""))
    await until(workers.effects)
    worker.kill()
    workers.open("receipt")
    await start(charging, idempotent=idempotent)
    if not idempotent:
        (request,) = await requests(client, task_id)
        assert (request.kind, request.action.name) == ("outcome", "charge")
        await client.settle(request.id, result={"log": ["settled"]})
    assert (await client.wait(task_id)).result["log"] == [last_marks(workers)["charge"] if idempotent else "settled"]
    assert len(workers.effects()) == 1 + len(idempotent)


async def test_a_node_can_need_approval(client, workers, after_a_kill):
    options = {"tool_capabilities": {"charge": ["money"]}, "policy": MONEY}
    task_id, request = await after_a_kill(state_task(text="40 EUR"), charging, **options)
    assert (request.action.payload["state"]["text"], workers.effects()) == ("40 EUR", [])
    workers.open("receipt")
    await client.approve(request.id)
    assert (await client.wait(task_id)).result["log"] == [last_marks(workers)["charge"]]


def forgetting(url):
    def note(state):
        return {"messages": [("ai", "A note."), {"role": "ai", "content": "Kept."}]}

    def forget(state):
        return {"messages": [RemoveMessage(id=each.id) for each in state["messages"][:2]]}

    def count(state):
        return {"messages": AIMessage(f"{interrupt('Go on?')} {[each.text for each in state['messages']]}")}

    return chain(MessagesState, note, forget, count).compile()


async def test_messages_have_the_same_ids_on_a_resume(client, after_a_kill):
    task_id, question = await after_a_kill("Hello", forgetting, idempotent=["count"])
    await client.reply(question.id, "Left:")
    assert (await client.wait(task_id)).result == "Left: ['Kept.']"


# Error handling


def tool_loop(url, tools, node_options, **tool_options):
    llm = chat_model(url).bind_tools(tools)

    async def think(state):
        return {"messages": [await llm.ainvoke(state["messages"])]}

    builder = StateGraph(MessagesState).add_node(think).add_node(ToolNode(tools, **tool_options), **node_options)
    builder.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
    return builder.compile()


async def passing_on(request, handler):
    return await handler(request)


def flaky_tools(url):
    async def flaky() -> str:
        """Fail at first."""
        mark = record("flaky")
        if not tries:
            tries.append(mark)
            raise ConnectionError
        return mark

    tries = []
    return tool_loop(url, [pay, flaky], {"retry_policy": AT_ONCE})


async def test_a_retry_policy_repeats_only_the_call_that_failed(client, workers, start):
    await start(flaky_tools)
    answer, marks = await client.ask("shop", script([PAY, ("flaky", {})])), last_marks(workers)
    assert answer.endswith(f"{marks['pay']} {marks['flaky']}")
    assert sorted(workers.names()) == ["flaky", "flaky", "pay"]


def failing_middleware(url):
    async def audit(request, handler):
        answer = await handler(request)
        if not is_open("audit"):
            raise ConnectionError
        return answer

    def retry_on(error):
        record("retry")
        return True

    policy = RetryPolicy(initial_interval=0.5, jitter=False, max_attempts=9, retry_on=retry_on)
    return tool_loop(url, [pay], {"retry_policy": policy}, awrap_tool_call=audit)


async def test_middleware_that_fails_after_a_payment_does_not_pay_again(client, workers, start, until):
    worker = await start(failing_middleware)
    task_id = await client.submit("shop", script([PAY]))
    await until(lambda: len(workers.effects("retry")) == 2)
    worker.kill()
    workers.open("audit")
    await start(failing_middleware)
    assert (await client.wait(task_id)).result.endswith(last_marks(workers)["pay"])
    assert len(workers.effects("pay")) == 1


def timing_out(url, where):
    async def pay_slowly() -> str:
        """Pay, and wait for the receipt."""
        record("pay")
        await gate("never")

    async def charge(state):
        await pay_slowly()

    options = {"timeout": 0.3, "retry_policy": AT_ONCE}
    if where == "node":
        return chain(MessagesState, charge, **options).compile()
    return tool_loop(url, [pay_slowly], options, awrap_tool_call=passing_on if where == "middleware" else None)


@pytest.mark.parametrize("where", ["node", "tool", "middleware"])
async def test_a_timeout_and_a_retry_do_not_pay_twice(client, workers, start, where):
    await start(timing_out, where)
    task_id = await client.submit("shop", script([("pay_slowly", {})]))
    (request,) = await asyncio.wait_for(requests(client, task_id), 10)
    assert request.kind == "outcome"
    await client.settle(request.id, result={"messages": ["Paid."]} if where == "node" else "Paid.")
    assert (await client.wait(task_id)).result.endswith("Paid.")
    assert workers.names() == ["pay"]


def forgiving(url, how):
    def unsure() -> str:
        """Pay, and lose the connection."""
        record("pay")
        raise OutcomeUnknownError("The bank hung up.")

    def recover(state):
        return Command(update={"messages": [record("recover")]}, goto=END)

    if how == "middleware":
        middleware = [ToolRetryMiddleware(initial_delay=0), ModelFallbackMiddleware(chat_model(url))]
        return create_agent(chat_model(url), [pay, unsure], middleware=middleware)
    if how == "handler":
        return tool_loop(url, [pay, unsure], {"error_handler": recover, "retry_policy": AT_ONCE})
    return tool_loop(url, [pay, unsure], {}, handle_tool_errors=True)


@pytest.mark.parametrize("how", ["middleware", "handler", "handle_tool_errors"])
async def test_error_handling_gets_past_no_budget_and_no_unknown_outcome(client, workers, model, start, how):
    await start(forgiving, how)
    task = await client.send_task("shop", Task.create_infer(script([PAY], [PAY]), budget=Budget(max_tool_calls=1)))
    assert (task.failure.code, len(model.requests), workers.names()) == ("budget_exceeded", 2, ["pay"])
    (request,) = await requests(client, task_id := await client.submit("shop", script([("unsure", {})])))
    await client.settle(request.id, result={"paid": True})
    assert (await client.wait(task_id)).result.endswith('{"paid": true}')
    assert workers.names() == ["pay", "pay"]


async def test_a_node_cannot_swallow_a_spent_budget(client, model, start):
    await start(talking, "swallowing")
    task = await client.send_task("shop", Task.create_infer(script(), budget=Budget(max_llm_calls=2)))
    assert (task.failure.code, len(model.requests)) == ("budget_exceeded", 2)


# Tools and middleware


class Receipt(BaseModel):
    """The answer."""

    total: Decimal


def with_hooks(url, mode):
    @dynamic_prompt
    def prompt(request):
        return record(f"prompt for {request.runtime.context}")

    @before_model
    def guard(state, runtime):
        record("guard")

    @wrap_tool_call
    def audit(request, handler):
        record("audit")
        return handler(request)

    def look() -> dict:
        """Look."""
        return {"found": [record("look")]}

    approval = HumanInTheLoopMiddleware({"pay": True}, interrupt_mode=mode)
    middleware = [prompt, guard, approval, *([audit] if mode == "batched" else [])]
    return create_agent(chat_model(url), [look, pay], middleware=middleware, response_format=ToolStrategy(Receipt))


def customer(task, run):
    return "Ann"


async def test_sync_middleware_is_recorded_and_the_output_is_typed(client, workers, model, start):
    worker = await start(with_hooks, "batched", deps=customer)
    prompt = script([("look", {})], [PAY], [("Receipt", {"total": "5.10"})])
    (request,) = await requests(client, task_id := await client.submit("shop", prompt))
    worker.kill()
    await start(with_hooks, "batched", deps=customer)
    await client.approve(request.id)
    assert (await client.wait(task_id)).result == {"total": "5.10"}
    assert [len(workers.effects(name)) for name in ("prompt for Ann", "guard", "look", "pay")] == [3, 3, 1, 1]
    results = [each.payload["result"] for each in await stored(client, task_id) if each.type == "action.completed"]
    assert results[0] == {"found": [last_marks(workers)["look"]]} and len(model.requests) == 3


@pytest.mark.parametrize("is_approved", [True, False])
async def test_approval_of_each_call_by_itself(client, workers, after_a_kill, is_approved):
    task_id, request = await after_a_kill(script([PAY]), with_hooks, "per_call")
    assert (request.kind, request.action.payload) == ("approval", {"amount": 5})
    await (client.approve if is_approved else client.deny)(request.id)
    assert ("denied" not in (await client.wait(task_id)).result) == is_approved == bool(workers.effects("pay"))


def with_arguments(url):
    class Args(BaseModel):
        cents: Annotated[int, AfterValidator(lambda euros: euros * 100)]
        reference: uuid.UUID = Field(default_factory=uuid.uuid4)

    @tool(args_schema=Args)
    def wire(cents, reference):
        """Wire."""
        return [cents, reference.hex]

    def note(runtime: ToolRuntime, call_id: Annotated[str, InjectedToolCallId]):
        """Ask, and write to the state."""
        text = f"{interrupt('Note what?')} of {len(runtime.state['messages'])}"
        return Command(update={"messages": [ToolMessage(text, tool_call_id=call_id)]})

    return create_agent(chat_model(url), [wire, note])


async def test_the_tool_runs_on_the_arguments_that_were_approved(client, after_a_kill):
    options = {"tool_capabilities": {"wire": ["money"]}, "policy": MONEY}
    prompt = script([("wire", {"cents": "many"})], [("wire", {"cents": 3})])
    task_id, request = await after_a_kill(prompt, with_arguments, **options)
    await client.approve(request.id)
    shown, answer = request.action.payload, (await client.wait(task_id)).result
    assert shown["cents"] == 300 and answer.endswith(json.dumps([300, uuid.UUID(shown["reference"]).hex]))
    assert "valid integer" in answer


async def test_a_tool_can_ask_and_return_a_command(client, after_a_kill):
    task_id, question = await after_a_kill(script([("note", {})]), with_arguments, idempotent=["note"])
    await client.reply(question.id, "One")
    assert (await client.wait(task_id)).result.endswith("One of 2")


def with_a_subagent(url, then_asks=False):
    inner = create_agent(chat_model(url), [pay])

    def delegate(state):
        answer = inner.invoke({"messages": state["messages"]})["messages"][-1]
        return {"messages": [interrupt("Well?") if then_asks else answer]}

    return chain(MessagesState, delegate).compile()


async def test_an_agent_that_a_node_runs_is_judged_and_charged(client, workers, start):
    await start(with_a_subagent, tool_capabilities={"pay": ["money"]}, policy=MONEY)
    (request,) = await requests(client, task_id := await client.submit("shop", script([PAY])))
    assert (request.action.name, request.action.payload, workers.effects()) == (*PAY, [])
    await client.approve(request.id)
    task = await client.wait(task_id)
    assert task.result.endswith(last_marks(workers)["pay"])
    assert (task.usage.llm_calls, task.usage.tool_calls) == (2, 1)


async def test_an_agent_that_a_node_runs_is_not_run_again(client, workers, model, after_a_kill):
    task_id, question = await after_a_kill(script([PAY]), with_a_subagent, True, idempotent=["delegate"])
    await client.reply(question.id, "Good.")
    assert (await client.wait(task_id)).result == "Good."
    assert (workers.names(), len(model.requests)) == (["pay"], 2)


def paying_then_asking(url, how):
    as_task, as_tool = as_a_task(pay), tool(pay)

    @as_a_task
    async def pay_soon(amount):
        return pay(amount)

    def charge(state):
        return {"log": [pay(5)]}

    inner, asking = chain(Log, charge).compile(), chain(Log, charge, confirm).compile()
    call = {"type": "tool_call", "id": "1", "name": "pay", "args": {"amount": 5}}

    def in_thread(state):
        if how == "a graph that asks":
            return asking.invoke({})
        paid = {
            "a task": lambda: as_task(5).result(),
            "a tool": lambda: as_tool.invoke({"amount": 5}),
            "a tool call": lambda: as_tool.invoke(call).content,
            "a graph": lambda: inner.invoke({})["log"][0],
        }[how]()
        return {"log": [paid, interrupt("Go on?")]}

    async def on_loop(state):
        if how == "await a graph":
            paid = (await inner.ainvoke({}))["log"][0]
        else:
            paid = await (pay_soon(5) if how == "await a task" else as_tool.ainvoke({"amount": 5}))
        return {"log": [paid, interrupt("Go on?")]}

    builder = StateGraph(Log).add_node("work", on_loop if how.startswith("await") else in_thread)
    return builder.add_edge(START, "work").compile()


@pytest.mark.parametrize(
    "how",
    [
        "a task",
        "a tool",
        "a tool call",
        "a graph",
        "await a task",
        "await a tool",
        "await a graph",
    ],
)
async def test_what_a_node_has_called_before_an_interrupt_is_not_repeated(client, workers, after_a_kill, how):
    task_id, question = await after_a_kill(state_task(text=""), paying_then_asking, how, idempotent=["work"])
    await client.reply(question.id, "Yes.")
    assert (await client.wait(task_id)).result["log"] == [last_marks(workers)["pay"], "Yes."]
    assert workers.names() == ["pay"]


async def test_an_invoked_graph_goes_on_from_its_question(client, workers, start):
    start_it = partial(start, paying_then_asking, "a graph that asks", idempotent=["work", "confirm"])
    worker = await start_it()
    (question,) = await requests(client, task_id := await client.submit("shop", state_task(text="")))
    worker.kill()
    await start_it()
    await client.reply(question.id, "Yes.")
    assert (await client.wait(task_id)).result["log"] == [last_marks(workers)["pay"], "Yes."]
    assert workers.names() == ["pay"]


def paying_by_hand(url):
    @tool
    def send(amount: int) -> str:
        """Pay."""
        mark = record(f"pay {amount}")
        return mark if amount == 1 else blocking_gate("go")

    def tools(state):
        return {"log": [send.invoke({"amount": each}) for each in (1, 2)]}

    return chain(Log, tools).compile()


async def test_a_tool_that_a_node_invokes_is_settled_by_itself(client, workers, start, until):
    worker = await start(paying_by_hand, idempotent=["tools"])
    task_id = await client.submit("shop", state_task(text=""))
    await until(lambda: workers.effects("pay 2"))
    worker.kill()
    await start(paying_by_hand, idempotent=["tools"])
    (request,) = await requests(client, task_id)
    assert (request.action.name, request.action.payload) == ("send", {"amount": 2})
    await client.settle(request.id, result="Sent.")
    assert (await client.wait(task_id)).result["log"] == [last_marks(workers)["pay 1"], "Sent."]
    assert workers.names() == ["pay 1", "pay 2"]


async def test_an_invoked_graph_that_would_start_again_may_not_ask(client, settings):
    inner = chain(Log, confirm).compile(checkpointer=InMemorySaver())

    def work(state):
        return inner.invoke({})

    async with Worker(wrap(chain(Log, work).compile(), "shop", idempotent=["work"]), **settings):
        task = await client.send_task("shop", state_task(text=""))
    assert "would start again after the reply" in task.failure.message


async def test_a_graph_that_is_streamed_goes_no_further_than_its_reader(client, settings):
    ran = []

    def first(state):
        return {"log": ["first"]}

    def second(state):
        ran.append("second")

    inner = chain(Log, first, second).compile()

    def work(state):
        return next(inner.stream({}, stream_mode="updates"))["first"]

    async with Worker(wrap(chain(Log, work).compile(), "shop"), **settings):
        assert ((await client.ask("shop", state_task(text="")))["log"], ran) == (["first"], [])


def with_a_subagent_as_a_tool(url):
    inner = create_agent(chat_model(url), [pay])

    async def expert(prompt: str) -> str:
        """Ask the expert."""
        return (await inner.ainvoke({"messages": [prompt]}))["messages"][-1].text

    return create_agent(chat_model(url), [expert])


def with_a_subagent_in_a_sync_tool(url):
    def wait() -> str:
        """Wait."""
        record("wait")
        return blocking_gate("go") or "gone"

    inner = create_agent(chat_model(url), [pay, wait])

    def expert(prompt: str, config: RunnableConfig) -> str:
        """Ask the expert."""
        return inner.invoke({"messages": [prompt]}, config)["messages"][-1].text

    return create_agent(chat_model(url), [expert])


async def test_a_kill_inside_an_agent_inside_a_tool_repeats_nothing(client, workers, model, start, until):
    worker = await start(with_a_subagent_in_a_sync_tool, idempotent=["expert", "wait"])
    task_id = await client.submit("shop", script([("expert", {"prompt": script([PAY], [("wait", {})])})]))
    await until(lambda: workers.effects("wait"))
    worker.kill()
    workers.open("go")
    await start(with_a_subagent_in_a_sync_tool, idempotent=["expert", "wait"])
    assert (await client.wait(task_id)).result.endswith(f"{last_marks(workers)['pay']} gone")
    assert (workers.names(), len(model.requests)) == (["pay", "wait", "wait"], 5)


async def test_an_agent_that_a_tool_runs_is_under_the_budget(client, workers, model, start):
    await start(with_a_subagent_as_a_tool, tool_capabilities={"pay": ["money"]})
    prompt = script([("expert", {"prompt": script([PAY])})])
    task = await client.send_task("shop", prompt)
    assert task.result.endswith(last_marks(workers)["pay"])
    assert (task.usage.llm_calls, task.usage.tool_calls) == (4, 2)
    task = await client.send_task("shop", Task.create_infer(prompt, budget=Budget(max_tool_calls=1)))
    assert (task.failure.code, workers.names()) == ("budget_exceeded", ["pay"])


# Memory


class Chat(MessagesState):
    turns: Annotated[int, operator.add]


async def test_the_users_checkpointer_is_written_once_at_the_end(client, settings):
    def count(state):
        return {"turns": 1}

    def reply(state):
        if (answer := interrupt("Go on?")) == "no":
            raise ValueError("No.")
        return {"messages": [AIMessage(answer)]}

    graph, config = (
        chain(Chat, count, reply).compile(checkpointer=InMemorySaver()),
        {"configurable": {"thread_id": "s"}},
    )
    graph.update_state(config, {"turns": 10, "messages": ["Before."]}, "reply")
    async with Worker(wrap(graph, "shop", idempotent=["reply"]), linger=0, **settings):
        for answer, checkpoints in ("one", 1), ("no", 2), ("two", 3):
            task_id = await client.submit("shop", Task.create_infer(f"Say {answer}.", session_id="s"))
            (question,) = await requests(client, task_id)
            await parked(client, task_id)
            assert len(list(graph.get_state_history(config))) == checkpoints
            await client.reply(question.id, answer)
            task = await client.wait(task_id)
    state = graph.get_state(config).values
    assert task.result["turns"] == state["turns"] == 13
    assert [each.text for each in state["messages"]] == ["Before.", "Say one.", "one", "Say no.", "Say two.", "two"]


@pytest.mark.parametrize("ending", ["failed", "canceled"])
async def test_a_thread_limit_holds_after_a_turn_that_did_not_complete(client, model, settings, ending):
    paid = []

    def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return "Paid."

    @before_model
    def check(state, runtime):
        if state["messages"][-1].text == "Paid.":
            raise ValueError(interrupt("Well?"))

    middleware = [ToolCallLimitMiddleware(thread_limit=1), check]
    graph = create_agent(chat_model(model.url), [pay], middleware=middleware, checkpointer=InMemorySaver())
    async with Worker(wrap(graph, "shop"), linger=0, **settings):
        task_id = await client.submit("shop", Task.create_infer(script([PAY]), session_id="s"))
        (question,) = await requests(client, task_id)
        await parked(client, task_id)
        await (client.reply(question.id, "No.") if ending == "failed" else client.cancel_task(task_id))
        assert (await client.wait(task_id)).state == ending
        answer = await client.ask("shop", Task.create_infer(script([PAY]), session_id="s"))
    assert (paid, "limit exceeded" in answer) == ([5], True)


async def test_a_subgraph_keeps_its_own_state_between_turns(client, settings):
    class Inner(TypedDict):
        text: str
        seen: Annotated[int, operator.add]

    def count(state):
        return {"seen": 1, "text": str(state["seen"])}

    builder = StateGraph(Log).add_node("inner", chain(Inner, count).compile(checkpointer=True))
    graph = builder.add_edge(START, "inner").compile(checkpointer=InMemorySaver())
    async with Worker(wrap(graph, "shop"), **settings):
        answers = [await client.ask("shop", Task.create_infer('{"text": ""}', session_id=each)) for each in "aaba"]
    assert [each["text"] for each in answers] == ["0", "1", "0", "2"]


async def test_files_and_earlier_messages_reach_the_model(client, model, start):
    await start(talking, "in_thread", remember=False)
    prompt = Message.user(script(), Part.file(b"png", "image/png"), Part.file(b"pdf", "application/pdf", "a.pdf"))
    assert (await client.ask("shop", Task(messages=[Message.user("Hi."), prompt]))).endswith("turn 2:")
    _, image, file = model.requests[0]["messages"][1]["content"]
    assert (image["image_url"]["url"], file["file"]["filename"]) == ("data:image/png;base64,cG5n", "a.pdf")


# Values and refusals


class Colour(Enum):
    RED = "red"


@dataclass(frozen=True)
class Line:
    colour: Colour
    receipt: Receipt


class Pair(NamedTuple):
    left: int
    right: bytes


class Order(BaseModel):
    item: str
    lines: list[Line] = []


def ordering(url):
    def add(state):
        return Order(item=state.item, lines=[Line(Colour.RED, Receipt(total=Decimal("1.50")))])

    def double(state):
        return {"item": f"{interrupt('Go on?')} {state.lines[0].receipt.total * 2}"}

    return chain(Order, add, double).compile()


async def test_typed_state_survives_a_resume(client, after_a_kill):
    task_id, question = await after_a_kill('{"item": "pen"}', ordering, idempotent=["double"])
    await client.reply(question.id, "Total")
    lines = [{"colour": "red", "receipt": {"total": "1.50"}}]
    assert (await client.wait(task_id)).result == {"item": "Total 3.00", "lines": lines}
    refused = await client.send_task("shop", "A pen.")
    assert refused.state == "rejected" and "item, lines" in refused.error


@pytest.mark.parametrize(
    "value",
    [
        {1: (2, {3}), TAG: float("inf")},
        [Line(Colour.RED, Receipt(total=Decimal(1))), Pair(1, b"\xff"), datetime(2030, 1, 1, tzinfo=UTC)],
        Command(update={"log": Overwrite([1])}, goto=[Send("a", {"b": 1}, timeout=3)]),
        AIMessage([{"type": "text", "text": "Hi"}], tool_calls=[{"name": "a", "args": {}, "id": None}]),
        ToolMessage("", tool_call_id="1", artifact={}),
    ],
)
def test_a_value_comes_back_as_it_was(value):
    assert repr(decode(json.loads(json.dumps(encode(value))))) == repr(value)


def test_reading_a_value_imports_nothing_and_builds_only_data():
    for name in "this:Zen", "pathlib:Path":
        with pytest.raises(UsageError):
            decode({TAG: "object", "class": name, "value": {}})
    assert "this" not in sys.modules
    with pytest.raises(UsageError, match="A object cannot be recorded"):
        encode(object())


def test_what_is_refused():
    graph = chain(Log, confirm)
    for theirs, options, message in [
        (graph, {}, r"compile\(\)"),
        (graph.compile(interrupt_before=["confirm"]), {}, "interrupt_before"),
        (entrypoint()(confirm), {}, "@entrypoint"),
        (graph.compile(), {"run_options": {"stream_mode": "updates"}}, "not stream_mode"),
        (graph.compile(), {"reconcile": {"confirm": print}}, "is a node"),
        (graph.compile(), {"idempotent": ["confirn"]}, "Did you mean 'confirm'"),
        (create_agent(chat_model(NOWHERE), [pay]), {"tool_capabilities": {"tools": ["money"]}}, "no such tool"),
    ]:
        with pytest.raises(UsageError, match=message):
            wrap(theirs, "shop", **options)


def test_the_users_graph_still_runs_by_itself():
    def shout(state):
        return {"text": state["text"].upper()}

    graph = chain(Log, shout).compile()
    wrap(graph, "shop")
    assert graph.invoke({"text": "hi"})["text"] == "HI"


@pytest.mark.real_model
async def test_the_example_runs_on_a_real_model(client, settings, local_model, monkeypatch):
    base_url = f"{local_model.removesuffix('/v1')}/v1"
    for name, value in {"OPENAI_BASE_URL": base_url, "MODEL": "smollm2", "OPENAI_API_KEY": "none"}.items():
        monkeypatch.setenv(name, value)
    travel = runpy.run_path(Path(__file__).parents[2] / "examples/bring_your_own/langgraph_agent.py")["travel"]
    async with Worker(travel, **settings):
        task = await client.send_task(
            "travel", Task.create_infer("Get the weather for Paris.", budget=Budget(max_llm_calls=6))
        )
    assert task.state == "completed" and task.result and task.usage.output_tokens
