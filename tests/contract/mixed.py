"""A run that uses every subject and every event type. As a script, it adds the golden messages that are missing."""

import asyncio
import json
import tempfile
from contextlib import asynccontextmanager, suppress
from unittest.mock import patch

import nats

from protolink_bus import (
    Agent,
    AgentClient,
    Budget,
    CapabilityPolicy,
    Limit,
    MockLLM,
    RequireApproval,
    Run,
    RunContext,
    Task,
    Worker,
)
from protolink_bus.data.events import RunEvent
from protolink_bus.data.values import encode
from protolink_bus.data.wire import JournalEntry, Wake
from protolink_bus.engine import journal
from protolink_bus.errors import ModelError, OutcomeUnknownError, ToolError, WaitTimeoutError
from protolink_bus.flows import Parallel, Pipeline, Router, Step
from protolink_bus.storage import MemoryStorage
from protolink_bus.triggers import on_schedule
from tests.contract import contract
from tests.crash.checks import parked
from tests.middleware.making import eventful
from tests.nats_server import NatsServer

BIG = "x" * 1_200_000


def clerk():
    in_turn = RequireApproval("support", timeout=0.05, then=RequireApproval("finance"))
    policy = CapabilityPolicy({"books.write": "require_approval", "money": in_turn})
    agent = Agent("clerk", "Keeps the books.", policy=policy)

    @agent.tool(capabilities=["money"])
    def refund(amount: int) -> int:
        return amount

    @agent.tool(idempotent=True)
    def echo(text: str) -> str:
        """Say it again."""
        return text

    @agent.tool(capabilities=["books.write"], preview=lambda text: f"+{text}")
    def save(text: str) -> str:
        return "saved"

    @agent.tool
    def pay() -> str:
        raise OutcomeUnknownError

    @agent.tool
    def jam() -> str:
        raise ToolError("The printer has jammed.")

    return agent


def desk(first_step="greet"):
    agent = Agent("desk", "Asks, waits and delegates.", storage=MemoryStorage())

    @agent.handler
    async def handle(task, run):
        await run.step(first_step, str, "hello")
        run.progress("Begun.", at=run.now())
        await run.record("mood", str)
        if task.prompt == "wait":
            with suppress(WaitTimeoutError):
                await run.wait_for(run.ask("Anyone there?"), 0.5)
            return await run.step("shrug", str, "waited")
        if task.prompt == "delegate":
            await run.state.task.set("begun", True)
            await run.state.flow.set("begun", True)
            return (await run.call("clerk", save())).result
        return await run.ask("Which colour?")

    return agent


def filer():
    """It gives a tool up once that has had its effect, and calls it again."""
    agent, is_filed = Agent("filer"), asyncio.Event()

    @agent.tool(idempotent=True)
    async def file(run: Run) -> None:
        run.artifact("A draft.", "draft")
        await run.step("stamp", str)
        if not is_filed.is_set():
            is_filed.set()
            await asyncio.Event().wait()

    @agent.handler
    async def handle(task, run):
        first = asyncio.create_task(run.tool("file"))
        await run.step("watch", is_filed.wait, idempotent=True)
        first.cancel()
        await run.tool("file")

    return agent


def counter():
    """Its first round is long, and it loses its task once to a worker that only seemed dead."""
    agent = Agent("counter")

    @agent.handler
    async def handle(task, run):
        if task.prompt == "again":
            return await run.ask("Enough?")
        await run.step("count", str)
        await run.continue_as_new("again")
        return None

    return agent


async def count(client):
    with patch.object(journal, "LONG", 2), patch.object(journal, "SUMMARY_FROM", 0):
        task = await client.send_task("counter", "first")
    await parked(client, task.id)
    mesh, history = client.mesh, await client.mesh.journals.load(task.id)
    claim = {"reason": "crash", "replica": "other", "version": "1", "engine": 2}
    event = RunEvent("task.resumed", task.id, "counter", history.sequence + 1, history.updated_at, claim)
    entry = encode(JournalEntry(history.state, [event], "other"))
    await mesh.bus.append(mesh.subjects.journal_stream, mesh.subjects.journal(task.id, "counter"), entry)
    await mesh.queues.wake("counter", task.id, Wake(returned=history.replica))
    async for event in client.events(task.id):
        if event.type == "worker.returned":
            break
    await client.reply(task.id, "yes", by="bob")
    assert (await client.wait(task.id)).result == "yes"


def greeter():
    """It hands off to the thinker."""
    return Agent("greeter", llm=MockLLM([{"type": "handoff", "agent": "thinker"}]), handoffs=["thinker"])


async def steer(client):
    context = RunContext(session_id="s2")
    async with Worker(greeter(), url=client.settings.url):
        pass
    await client.submit("greeter", "Greet.", context=context)
    steering = await client.submit("greeter", "Warmly.", context=context, if_busy="steer")
    async with Worker(greeter(), url=client.settings.url):
        assert "steered" in (await client.wait(steering)).metadata


def usher():
    """It has one place, which a task keeps until another is held back."""
    agent = Agent(
        "usher", limits=[Limit(concurrency=1, per="tenant"), Limit(rate=9, period=1)], storage=MemoryStorage()
    )
    agent.is_free = asyncio.Event()

    @agent.handler
    async def handle(task, run):
        await run.state.conversation.set("seen", True)
        await agent.is_free.wait()

    return agent


async def serve_tenant(client, eraser, agent):
    """Every lane, a limit, and erasure."""
    first = await client.submit("usher", "First.", context=RunContext(tenant="acme", session_id="s"))
    async for event in client.events(first):
        if event.step:
            break
    ids = [
        await client.submit("usher", BIG, context=RunContext(tenant="acme", priority="high")),
        await client.submit("usher", "Later.", context=RunContext(tenant="acme", priority="low"), delay=0.01),
    ]
    async for event in client.events(ids[0]):
        if event.type == "task.held":
            agent.is_free.set()
    assert (await client.wait(ids[1])).state == "completed"
    await eraser.delete_task(ids[1])
    ids[1] = await client.submit("usher", "Never.", context=RunContext(tenant="acme"), delay=3600)
    erasure = await eraser.erase(tenant="acme")
    assert erasure.is_complete and sorted(erasure.removed) == sorted([first, *ids])


def thinker():
    call = {"type": "agent_call", "agent": "clerk", "action": "tool_call", "tool": "echo", "args": {"text": "hi"}}
    return Agent("thinker", "Thinks.", llm=MockLLM([json.dumps(call), "The clerk said hi."]))


def broken():
    def refuse(messages):
        raise ModelError("The model is away.")

    return Agent("broken", llm=MockLLM([refuse]), delegates=[])


def flows():
    def jam(task):
        raise ToolError("The printer has jammed.")

    routes = {"think": "thinker", "jam": Parallel(["desk", Step(jam, retries=1, retry_delay=0)])}
    routes["count"] = Parallel.map(str, [1])
    return Pipeline([Router(routes, choose=lambda task: task.prompt)], name="triage")


def save():
    return Task.create_tool_call("save", {"text": "tea"})


def echo(text, **options):
    return Task.create_tool_call("echo", {"text": text}, **options)


def scheduled(agent, task):
    on_schedule(agent, "* * * * * *", tz="Europe/Berlin", task=task, name="each second")
    return agent


async def scheduled_run(client, agent):
    """The task of the schedule's first run, once it has ended."""
    while not (task_id := (await client.schedules(agent))[0].last_task_id):
        await asyncio.sleep(0.02)
    return await client.wait(task_id)


async def submit_work(client, approver):
    """What callers do with `clerk`, `desk` and `thinker`, with `approver` for what only a person may decide."""

    async def ended(task):
        return await client.wait(task.id, until_end=True)

    assert await client.ask("clerk", echo("hi", id="order-1")) == "hi"
    assert await client.ask("clerk", echo(BIG)) == BIG
    assert "jammed" in (await client.send_task("clerk", Task.create_tool_call("jam"))).error
    assert await client.ask("thinker", Task.create_infer("Greet.", session_id="s1")) == "The clerk said hi."
    spent = await client.send_task("thinker", Task.create_infer("Greet.", budget=Budget(max_llm_calls=1)))
    assert spent.failure.code == "budget_exceeded"

    task = await client.send_task("desk", "delegate")
    await approver.approve(task.requests[0].id, by="ann")
    assert (await ended(task)).result == "saved"
    task = await client.send_task("clerk", Task.create_tool_call("refund", {"amount": 500}))
    async for event in client.events(task.id):
        if event.type == "approval.escalated":
            await approver.approve(event.payload["request_id"], args={"amount": 200}, by="ann")
    assert (await ended(task)).result == 200
    task = await client.send_task("clerk", save())
    await approver.deny(task.requests[0].id, reason="Not today.", by="ann")
    assert (await ended(task)).failure.code == "denied"
    task = await client.send_task("clerk", Task.create_tool_call("pay"))
    await approver.settle(task.id, result="paid", by="ann")
    assert (await ended(task)).result == "paid"

    task = await client.send_task("desk", "ask")
    await client.reply(task.id, "blue", by="bob")
    assert (await ended(task)).result == "blue"
    assert (await ended(await client.send_task("desk", "wait"))).result == "waited"
    task = await client.send_task("desk", "delegate")
    assert (await client.cancel_task(task.id, "Never mind.")).state == "canceled"
    assert sum([event.final async for event in client.events(task.id)]) == 2


async def run(url):
    async with AgentClient(url) as client:
        async with Worker(clerk(), desk(), thinker(), broken(), flows(), filer(), counter(), url=url, linger=0):
            await count(client)
            await steer(client)
            await submit_work(client, client)
            assert (await client.send_task("filer", "File it.")).state == "completed"
            assert "away" in (await client.send_task("broken", "Think.")).error
            assert await client.ask("triage", "think") == "The clerk said hi."
            assert await client.ask("triage", "count") == ["1"]
            for prompt in "jam", "neither":
                task = await client.wait(await client.submit("triage", prompt), until_end=True)
                assert task.state == "failed"
            spent = await client.send_task("thinker", Task.create_infer("Greet.", budget=Budget(max_llm_calls=1)))
            assert (await client.wait(await client.retry(spent.id))).state == "completed"
            await client.storage("shop", ttl=60).put("carts/ann", b"[]")
            await client.storage("shop").delete("carts/ann")
            assert await client.list_conversations("desk") == []
            async with Worker(agent := usher(), url=url):
                await serve_tenant(client, client, agent)
            parked = await client.send_task("desk", "ask")
        async with Worker(scheduled(clerk(), echo("tick")), url=url):
            assert (await scheduled_run(client, "clerk")).result == "tick"
        async with Worker(eventful("guarded"), url=url):
            assert (await client.send_task("guarded", "Go")).state == "rejected"
        async with Worker(desk("renamed"), url=url):
            await client.reply(parked.id, "red", by="bob")
            async for event in client.events(parked.id):
                if event.type == "task.blocked":
                    break
        assert [event async for event in client.consume("audit", follow=False)]
        await client.remove_agent("broken")


@asynccontextmanager
async def recording(url):
    """A list of every (subject, body) that crosses the server, but for JetStream's API and replies."""
    link, heard = await nats.connect(url), []

    async def hear(message):
        heard.append((message.subject, message.data))

    for subject in "protolink.>", "$KV.>", "$O.>":  # with ">", a stopped worker's inbox would seem alive
        await link.subscribe(subject, cb=hear)
    await link.request("$JS.API.INFO", timeout=10)  # the subscription is in place
    try:
        yield heard
    finally:
        await link.drain()


async def _add_golden_messages():
    with (
        tempfile.TemporaryDirectory() as folder,
        NatsServer(folder) as server,
        patch("socket.gethostname", lambda: "host"),
    ):
        async with recording(server.url) as heard:
            await run(server.url)
    paths = [contract.FOLDER / f"golden/{name}.json" for name in ("messages", "events")]
    messages, events = (json.loads(path.read_text()) if path.exists() else {} for path in paths)
    for subject, data in heard:
        channel, found = contract.check(subject, data)
        if data and channel != "chunk" and not channel.endswith("Value"):
            messages.setdefault(channel, {"subject": subject, "body": json.loads(data)})
        for event in found:
            events.setdefault(event["type"], event)
    for path, golden in zip(paths, (messages, events), strict=True):
        text = json.dumps(dict(sorted(golden.items())), indent=2)
        path.write_text(text.replace(f"{contract.FOLDER.parent}/", "") + "\n")  # in tracebacks


if __name__ == "__main__":
    asyncio.run(_add_golden_messages())
