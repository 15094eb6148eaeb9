"""Context, budgets and permissions, across processes."""

import asyncio
import os

import pytest

from protolink_bus import Agent, Budget, CapabilityPolicy, MockLLM, Run, RunContext, Task
from tests.crash.checks import stored, types
from tests.processes import gate, record


def boss():
    agent = Agent("boss")

    @agent.handler
    async def handle(task, run):
        match task.prompt.split():
            case ["fan", count]:
                calls = (run.call("thinker", f"number {n}", check=False) for n in range(int(count)))
                return sum(each.state == "completed" for each in await asyncio.gather(*calls))
            case ["chain", count, pause]:
                for n in range(int(count)):
                    await run.call("thinker", f"number {n}")
                    await run.sleep(float(pause))
            case [callee, tool]:  # it asks for more than it has
                wider = RunContext(permissions={"*": "allow"}, budget=Budget(max_steps=1000))
                return (await run.call(callee, Task.create_tool_call(tool), context=wider)).result
        return None

    return agent


def thinker():
    agent = Agent("thinker", llm=MockLLM([lambda _: record("model")]), delegates=[])

    @agent.handler
    async def handle(task, run):
        record("ready")
        await gate("start")
        return await run.infer(task)

    return agent


def coder():
    agent = Agent("coder")

    @agent.tool(capabilities=["files.write"])
    def write() -> str:
        return record("write")

    @agent.tool(idempotent=True)
    async def look(run: Run) -> None:
        context = run.context
        facts = [context.session_id, context.trace_id, context.workspace_uri, context.parent_run_id]
        record("look", facts=facts, chain=context.agent_chain, key=run.idempotency_key)
        run.progress("looking")
        await gate("look")

    return agent


async def test_the_context_and_the_idempotency_key_reach_a_tool_and_outlive_its_worker(client, workers, until):
    await workers.start(boss)
    first = await workers.start(coder)
    context = RunContext(session_id="s", trace_id="t", workspace_uri="file:///work")
    task_id = await client.submit("boss", "coder look", context=context)
    await until(workers.effects)
    first.kill()
    workers.open("look")
    await workers.start(coder)
    await client.wait(task_id)
    await client.ask("boss", "coder look")
    before, after, other = workers.effects()
    assert before["facts"] == after["facts"] == ["s", "t", "file:///work", task_id]
    assert after["chain"] == ["boss", "coder"]
    assert before["key"] == after["key"] != other["key"]
    assert (await types(client, task_id)).count("task.progress") == 1


async def test_20_children_on_4_workers_race_for_the_last_5_model_calls(client, workers, until):
    await workers.start(boss, lease=30)
    await asyncio.gather(*(workers.start(thinker, max_concurrency=5, lease=30) for _ in range(4)))
    task_id = await client.submit("boss", Task.create_infer("fan 20", budget=Budget(max_llm_calls=5)))
    await until(lambda: len(workers.effects("ready")) == 20)
    assert len({each["pid"] for each in workers.effects("ready")}) == 4
    workers.open("start")
    assert (await client.wait(task_id)).result == len(workers.effects("model")) == 5
    events = await types(client, task_id)
    assert (events.count("budget.warning"), events.count("budget.exceeded")) == (1, 15)
    assert sum(each.usage.llm_calls for each in await client.get_tree(task_id)) == 5


@pytest.mark.parametrize(
    ("budget", "pause", "calls"),
    [
        (Budget(max_steps=4), 0, 2),  # a delegation and a model call each time
        (Budget(max_input_tokens=1), 0, 1),
        (Budget(max_output_tokens=1), 0, 1),
        (Budget(max_runtime_seconds=0.3), 0.4, None),
    ],
    ids=["steps", "input tokens", "output tokens", "time"],
)
async def test_no_call_starts_once_the_trees_budget_is_spent(client, workers, budget, pause, calls):
    workers.open("start")
    await asyncio.gather(workers.start(boss, linger=0), workers.start(thinker))
    task = await client.send_task("boss", Task.create_infer(f"chain 5 {pause}", budget=budget))
    assert task.state == "failed" and "budget is spent" in task.error
    assert len(workers.effects("model")) in ([calls] if calls else [0, 1])


async def test_a_task_with_no_budget_writes_no_ledger(client, workers):
    async def ledgers():
        return await mesh.bus.subjects(mesh.subjects.records_stream, f"{mesh.subjects.prefix}.ledger.>")

    mesh = client.mesh
    workers.open("start")
    await asyncio.gather(workers.start(boss), workers.start(thinker))
    await client.ask("boss", "fan 2")
    assert not await ledgers()
    await client.ask("boss", Task.create_infer("fan 2", budget=Budget(max_steps=9)))
    assert len(await ledgers()) == 1


def thrifty():
    llm = MockLLM([lambda _: {"type": "tool_call", "tool": "note", "args": {"text": record("model")}}])
    agent = Agent("thrifty", llm=llm, budget=Budget(max_tool_calls=2), delegates=[])

    @agent.tool
    def note(text: str) -> str:
        return record("note")

    return agent


async def test_a_caller_cannot_raise_an_agents_own_limit(client, workers):
    await workers.start(thrifty)
    task = await client.send_task("thrifty", Task.create_infer("go", budget=Budget(max_tool_calls=100)))
    assert (task.failure.code, len(workers.effects("note"))) == ("budget_exceeded", 2)


async def test_a_child_never_has_more_than_its_parent(client, workers):
    await asyncio.gather(workers.start(boss), workers.start(coder))
    denied = await client.send_task("boss", "coder write", context=RunContext(permissions={"files.*": "deny"}))
    assert "does not allow 'write'" in denied.error
    spent = await client.send_task("boss", "coder write", context=RunContext(budget=Budget(max_steps=1)))
    assert "max_steps is 1" in spent.error
    asked = await client.send_task(
        "boss", "coder write", context=RunContext(permissions={"files.*": "require_approval"})
    )
    assert asked.requests[0].action.name == "write"
    assert workers.effects() == []
    assert (await client.ask("boss", "coder write")).startswith("write#")


def planner():
    agent = Agent("planner", delegates=[])

    @agent.handler
    async def handle(task, run):
        return await run.call("coder", Task.create_tool_call("write"))

    def attempt(messages):
        return {"type": "agent_call", "agent": "coder", "action": "tool_call", "tool": "write", "args": {}}

    return [agent, Agent("model planner", llm=MockLLM([attempt, lambda messages: "I gave up."]), delegates=[])]


async def test_the_planner_is_refused_when_it_tries_the_coder(client, workers):
    await asyncio.gather(workers.start(planner), workers.start(coder))
    assert "may not call 'coder'" in (await client.send_task("planner", "go")).error
    assert await client.ask("model planner", "go") == "I gave up."
    assert workers.effects() == []
    assert await client.list_tasks(agent="coder", children=True) == []


class OnlyThisProcess:
    async def evaluate(self, action, context):
        return "allow" if action.payload.get("pid") == os.getpid() else "deny"


def guarded():
    replies = [{"type": "tool_call", "tool": "bare", "args": {}}, lambda messages: f"Told: {messages[-1].content}"]
    policy = CapabilityPolicy({"files.*": "allow"}, default_effect="deny")
    strict, custom = Agent("strict", llm=MockLLM(replies), policy=policy), Agent("custom", policy=OnlyThisProcess())

    @strict.tool
    def bare() -> str:
        return record("bare")

    @strict.tool(capabilities=["files.read"])
    def read() -> str:
        return record("read")

    @custom.tool
    def greet(pid: int) -> str:
        return record("greet")

    return [strict, custom]


async def test_a_policy_binds_direct_calls_and_models_alike(client, workers):
    worker = await workers.start(guarded)
    assert "declares no capability" in (await client.send_task("strict", Task.create_tool_call("bare"))).error
    task = await client.send_task("strict", "go")
    assert task.result.startswith("Told:") and "does not allow 'bare'" in task.result
    assert [each.type for each in await stored(client, task.id) if each.type.startswith("action.")] == [
        "action.requested",
        "action.denied",
    ]
    await client.ask("strict", Task.create_tool_call("read"))
    for pid in (0, worker.pid):
        await client.send_task("custom", Task.create_tool_call("greet", {"pid": pid}))
    assert workers.names() == ["read", "greet"]
