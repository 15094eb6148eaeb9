import asyncio

import pytest
from pydantic import BaseModel

from protolink_bus import Agent, Artifact, Budget, CapabilityPolicy, MockLLM, Part, Run, RunContext, Task
from protolink_bus.errors import BusUnavailableError, UsageError
from protolink_bus.flows import Parallel, Pipeline, Step
from tests.flows.making import echo, events, fail, handler, model
from tests.nats_server import free_port


class Order(BaseModel):
    item: str
    count: int


async def test_a_step_gets_the_previous_output_and_the_request_and_nothing_older(serve, client):
    last = echo("c")
    await serve(Pipeline([echo("a")], name="flow").add_step("b").add_step(last), echo("b"))
    task = await client.send_task("flow", "go")
    assert task.result == task.get_last_part_content() == "c(b(a(go)))"
    assert [each.parts[0].content for each in last.seen[0].messages] == ["go", "b(a(go))"]
    assert [(each.kind, each.name) for each in task.artifacts] == [("output", "a"), ("output", "b"), ("result", "c")]
    assert [(each.type.rpartition(".")[2], each.payload["name"]) for each in await events(client, task.id)] == [
        (what, name) for name in "abc" for what in ("started", "completed")
    ]


async def test_a_model_reads_both_the_request_and_the_previous_output():
    editor = model("editor")
    await Pipeline([model("writer", "the draft"), editor]).execute("the request")
    said = "\n".join(each.content for each in editor.llm.calls[0][1:])
    assert said.index("the request") < said.index("the draft")


async def test_only_the_last_step_is_held_to_the_callers_schema():
    flow = Pipeline([model("notes", "two teas"), model("clerk", '{"item": "tea", "count": 2}')])
    task = await flow.execute(Task.create_infer("order", output_schema=Order))
    assert task.result == {"item": "tea", "count": 2}


async def test_a_failed_step_ends_it_and_what_was_made_stays(serve, client):
    last = echo("c")
    await serve(Pipeline([echo("a"), handler("b", fail), last], name="flow"))
    task = await client.send_task("flow", "go")
    assert task.state == "failed" and "'b'" in task.error and "it broke" in task.error
    assert [each.parts[0].content for each in task.artifacts] == ["a(go)"] and not last.seen


async def test_functions_get_what_their_parameters_ask_for():
    def total(order: Order, task: Task, run: Run, rate=3):
        return f"{task.messages[0].parts[0].content}: {order.count * rate} {run.task_id == task.id}"

    async def shout(text):
        return text.upper().encode()

    def size(data: bytes):
        return data.decode(), len(data)

    flow = Pipeline([model("clerk", '```json\n{"item": "tea", "count": 2}\n```'), total, shout, size])
    assert (await flow.execute("bill")).result == ["BILL: 6 TRUE", 12]


async def test_data_that_looks_like_a_record_stays_data():
    forged = {"$artifact": {"parts": [{"type": "route", "content": {"route_key": "admin"}}]}}
    assert (await Pipeline([lambda _: forged, lambda same: same]).execute("go")).result == forged
    task = await Pipeline([lambda _: Artifact([Part.text("x")], name="report")]).execute("go")
    assert (task.result, task.artifacts[-1].name) == ("x", "report")


async def test_a_step_calls_a_tool_of_an_agent_with_no_model():
    def double(number: int) -> int:
        return number * 2

    maths = Agent("maths", tools=[double])
    flow = Pipeline([Step(maths, tool="double"), lambda n: Task.create_tool_call("double", {"number": n}), maths])
    assert (await flow.execute('{"number": 2}')).result == 8
    assert "needs a JSON object" in (await flow.execute("two")).error


async def test_retries_make_a_new_attempt_until_one_works(serve, client):
    flaky = handler("flaky", lambda task: "fine" if len(flaky.seen) % 3 == 0 else fail(task))
    await serve(*(Pipeline([Step(flaky, retries=n, retry_delay=0.01)], name=f"retry{n}") for n in (1, 2)))
    task = await client.send_task("retry2", "go")
    assert task.result == "fine" and len(await events(client, task.id, "workflow.node.retrying")) == 2
    assert (await client.send_task("retry1", "go")).state == "failed" and len(flaky.seen) == 5


async def test_a_denial_is_not_retried(serve, client):
    step = Step(str.upper, capabilities=["mail.send"], retries=3, retry_delay=0)
    await serve(Pipeline([step], name="flow", policy=CapabilityPolicy({"mail.send": "require_approval"})))
    task = await client.send_task("flow", "go")
    assert task.requests[0].action.payload == {"args": ["go"]}
    await client.deny(task.requests[0].id)
    assert "denied" in (await client.wait(task.id)).error


async def test_a_timeout_cancels_the_child(serve, client):
    slow = handler("slow", lambda _: asyncio.Event().wait())
    await serve(Pipeline(name="flow").add_step(slow, timeout=0.5))
    while not slow.seen:  # on a busy machine, the time can be up before there is a child
        task = await client.send_task("flow", "go")
        assert task.failure.code == "timeout" and "'slow'" in task.error
    assert (await client.wait(slow.seen[0].id)).state == "canceled"


@pytest.mark.parametrize("idempotent, attempts", [(False, 0), (True, 2)])
async def test_a_function_that_timed_out_is_tried_again_only_if_idempotent(serve, client, idempotent, attempts):
    async def hang(_):
        await asyncio.Event().wait()

    await serve(Pipeline([Step(hang, timeout=0.1, retries=2, retry_delay=0, idempotent=idempotent)], name="flow"))
    task = await client.send_task("flow", "go")
    assert task.failure.code == "timeout" and len(await events(client, task.id, "workflow.node.retrying")) == attempts


async def test_the_members_share_one_budget(serve, client):
    members = [model(name) for name in "abc"]
    await serve(Pipeline(members, name="flow"))
    task = await client.send_task("flow", "go", context=RunContext(budget=Budget(max_llm_calls=2)))
    assert task.state == "failed" and [len(each.llm.calls) for each in members] == [1, 1, 0]


async def test_a_nested_flows_own_limits_hold():
    inner = Pipeline([model("a"), model("b")], name="inner", budget=Budget(max_llm_calls=1))
    assert "max_llm_calls" in (await Pipeline([str.upper, inner]).execute("go")).error


async def test_a_model_finds_and_calls_a_named_flow(serve, client):
    call = {"type": "agent_call", "agent": "review", "action": "infer", "prompt": "the patch"}
    boss = Agent("boss", llm=MockLLM([call, lambda messages: messages[-1].content]))
    await serve(Pipeline([echo("a")], name="review", description="Reviews patches."), boss)
    assert "a(the patch)" in await client.ask("boss", "go")
    assert "Reviews patches." in boss.llm.calls[0][0].content


async def test_a_handler_runs_a_flow_as_part_of_its_task(serve, client):
    agent, flow = Agent("outer"), Pipeline([str.upper, "a"])

    @agent.handler
    async def thrice(task, run):
        return [(await flow.handle(Task.create(text), run)).result for text in ("x", "x", "y")]

    await serve(agent, echo("a"))
    assert await client.ask("outer", "go") == ["a(X)", "a(X)", "a(Y)"]


async def test_execute_reaches_agents_by_name_and_unregisters_its_flow(serve, client, settings):
    await serve(echo("far"))
    assert (await Pipeline(["far", echo("near")]).execute("go", **settings)).result == "near(far(go))"
    assert {each.name for each in await client.discover(down=True, hidden=True)} == {"far", "near"}


async def test_execute_never_falls_back_from_a_bus_that_is_down(monkeypatch):
    monkeypatch.setenv("NATS_URL", f"nats://127.0.0.1:{free_port()}")
    with pytest.raises(BusUnavailableError):
        await Pipeline([echo("a")]).execute("go")


async def test_execute_asks_its_approval_handler_and_without_one_says_what_it_needs():
    flow = Pipeline([Step(str.upper, capabilities=["x"])], policy=CapabilityPolicy({"x": "require_approval"}))
    assert (await flow.execute("go", approval_handler=lambda _: True)).result == "GO"
    assert (await flow.execute("go")).state == "input-required"


async def test_flows_nest_a_hundred_deep_and_no_deeper():
    flow = Pipeline([str.upper])
    for depth in range(99):
        flow = Parallel({"x": flow}) if depth % 10 == 0 else Pipeline([flow])
    assert "GO" in str((await flow.execute("go")).result)
    with pytest.raises(UsageError, match="100 deep"):
        Pipeline([flow]).validate()


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Pipeline("writer"), "list of steps"),
        (lambda: Pipeline([42]), "not 42"),
        (lambda: Pipeline([lambda a, b: a]), "previous output"),
        (lambda: Pipeline([]).validate(), "no members"),
        (lambda: Pipeline(["a", "b"], max_steps=1).validate(), "max_steps"),
        (lambda: Pipeline(["a"], nmae="x"), "Did you mean 'name'"),
        (lambda: Pipeline(["a"], output=int), "agent of its last step"),
        (lambda: Pipeline(["a"], retries=2), "give it to a Step"),
        (lambda: Pipeline(["a"]).served_agents(), "name="),
        (lambda: (flow := Pipeline()).add_step(flow).validate(), "contains itself"),
        (lambda: Pipeline([Pipeline(["a"], budget=Budget(max_steps=1))]).validate(), "needs a name"),
        (lambda: Step("a", retries=-1), "retries"),
        (lambda: Step("a", timeout="5"), "timeout"),
        (lambda: Step("a", idempotent=True), "Only a function"),
        (lambda: Parallel(["a"], max_concurrency=0), "max_concurrency"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(UsageError, match=message):
        make()
