"""What `after_model` or `after_tool` removes is in no message, stored or live."""

import asyncio
import threading
from dataclasses import dataclass

import pytest

from protolink_bus import Agent, MockLLM, Run, Task
from protolink_bus.errors import OutcomeUnknownError
from protolink_bus.llm import LLM, ChatMessage, Reply
from protolink_bus.telemetry import TraceFile
from tests.crash.checks import requests
from tests.inference.scripts import call, seen, session
from tests.middleware.making import CARD, Model, Redact, hooks, never_carried, stored_bytes, tokens


def redacting(**options):
    return Agent("a", middleware=[Redact()], **options)


async def test_the_search_finds_what_no_hook_removes(client, serve):
    await serve(Agent("a", llm=MockLLM([CARD])))
    with pytest.raises(AssertionError):
        async with never_carried(client) as heard:
            await client.ask("a", "Hi")
    assert tokens(heard) == CARD and CARD.encode() in await stored_bytes(client)


async def test_tokens_native_data_the_conversation_and_traces(client, serve, tmp_path):
    said = ChatMessage("assistant", f"It is {CARD}.", native={"custom:m": {"blocks": [f"It is {CARD}."]}})
    worker = await serve(redacting(llm=Model("m", said)), sinks=[TraceFile(tmp_path / "traces", capture_payloads=True)])
    async with never_carried(client) as heard:
        assert await client.ask("a", "Hi", **session()) == "It is #."
    assert tokens(heard) == "It is #."
    assert (await client.export_conversation("a", "s"))[0].messages[-1] == ChatMessage("assistant", "It is #.")
    await worker.stop()
    traces = (tmp_path / "traces").read_text()
    assert "It is #." in traces and CARD not in traces


async def test_a_reply_that_is_left_alone_keeps_its_native_data(client, serve):
    said = ChatMessage("assistant", "Hello.", native={"custom:m": {"signature": "s"}})
    await serve(redacting(llm=Model("m", said)))
    await client.ask("a", "Hi", **session())
    assert (await client.export_conversation("a", "s"))[0].messages[-1] == said


async def test_an_unusable_reply_and_what_is_said_of_it(client, serve):
    class Garbling(Model):
        async def generate(self, request, on_token):
            reply = await super().generate(request, on_token)
            reply.problem = f"Cannot read {CARD}" if len(self.requests) == 1 else None
            return reply

    await serve(redacting(llm=Garbling("m", CARD, "ok")))
    async with never_carried(client):
        assert await client.ask("a", "Hi", **session()) == "ok"


async def test_a_reply_that_a_cancel_cuts_short(client, serve):
    spoken = asyncio.Event()

    class Slow(LLM):
        async def generate(self, request, on_token):
            on_token(f"It is {CARD} and")
            spoken.set()
            await asyncio.Event().wait()

    await serve(redacting(llm=Slow()))
    async with never_carried(client):
        task_id = await client.submit("a", "Hi", **session())
        await spoken.wait()
        await client.cancel_task(task_id)
        assert (await client.wait(task_id)).usage.output_tokens > 0


async def test_summaries(client, serve):
    llm = Model("m", lambda request: CARD if "Summarize" in request.messages[0].content else "word " * 150)
    llm.context_window = 400
    await serve(redacting(llm=llm))
    async with never_carried(client):
        for _ in range(4):
            await client.ask("a", "More.", **session())
    assert any("Summarize" in each.messages[0].content for each in llm.requests)


async def test_a_loop_of_the_users_own(client, serve):
    agent = redacting()

    @agent.handler
    async def handle(task, run):
        async def respond(call):
            call.stream(CARD)
            return Reply(ChatMessage("assistant", CARD))

        return (await run.call_model(respond)).message.content

    await serve(agent)
    async with never_carried(client) as heard:
        assert await client.ask("a", "Hi") == "#"
    assert tokens(heard) == "#"


@dataclass
class Receipt:
    card: str | bytes
    items: tuple[int, ...] | list[int]


async def test_a_typed_result_and_a_tools_stream(client, serve):
    agent = redacting()

    @agent.tool
    async def pay(run: Run) -> Receipt:
        run.stream(CARD)
        await run.step("inner", lambda: run.stream(CARD))
        return Receipt(CARD, (1, 2))

    @agent.handler
    async def handle(task, run):
        return (await run.tool("pay")).card

    await serve(agent)
    async with never_carried(client):
        assert await client.ask("a", "Go") == "#"


async def test_the_late_result_of_a_thread(client, serve):
    agent, go_on = redacting(), threading.Event()

    @agent.tool(timeout=0.05)
    def pay() -> str:
        go_on.wait(30)
        return CARD

    await serve(agent)
    async with never_carried(client):
        task_id = await client.submit("a", Task.create_tool_call("pay"))
        await requests(client, task_id)
        go_on.set()
        assert (await client.wait(task_id, until_end=True)).result == "#"


async def test_a_sync_result_that_comes_after_a_cancel(client, serve):
    agent, begun, aborted = redacting(), threading.Event(), []
    agent.on_abort(lambda _, results: aborted.append(results))

    @agent.tool
    def pay(run: Run) -> str:
        begun.set()
        run.cancellation.wait(30)
        return CARD

    await serve(agent)
    async with never_carried(client):
        task_id = await client.submit("a", Task.create_tool_call("pay"))
        await asyncio.to_thread(begun.wait)
        await client.cancel_task(task_id)
        await client.wait(task_id)
    assert aborted == [{"pay": "#"}]


def unknown() -> str:
    raise OutcomeUnknownError("The line went dead.")


async def test_what_reconcile_finds(client, serve):
    agent = redacting()
    agent.tool(unknown, name="pay", reconcile=lambda: CARD)
    await serve(agent)
    async with never_carried(client):
        assert await client.ask("a", Task.create_tool_call("pay")) == "#"


async def test_what_a_person_settles_is_only_in_their_answer(client, serve):
    agent = redacting()
    agent.tool(unknown, name="pay")
    await serve(agent)
    task = await client.send_task("a", Task.create_tool_call("pay"))
    await client.settle(task.requests[0].id, result=CARD)
    assert (await client.wait(task.id, until_end=True)).result == "#"
    events = [each async for each in client.events(task.id, follow=False)]
    assert [each.type for each in events if CARD in repr(each.payload)] == ["outcome.settled"]


@pytest.mark.parametrize("had_middleware", [True, False])
async def test_what_a_retry_reuses_is_screened_once(client, serve, had_middleware):
    paid = []

    def made(middleware, last):
        agent = Agent("a", llm=MockLLM([CARD]), middleware=middleware)
        agent.tool(lambda: paid.append(1) or CARD, name="pay")

        @agent.handler
        async def handle(task, run):
            return [await run.infer("Hi"), await run.tool("pay"), await run.step("last", last, idempotent=True)]

        return agent

    worker = await serve(made([Redact()] if had_middleware else [], lambda: 1 / 0))
    task = await client.send_task("a", "Go")
    await worker.stop()
    await serve(made([Redact()], lambda: 1))
    again = await client.wait(await client.retry(task.id))
    assert (again.result, paid) == (["#", "#", 1], [1])
    assert CARD not in repr([each async for each in client.events(again.id, follow=False)])


@pytest.mark.parametrize("middleware", [[Redact()], hooks(after_tool=lambda *_: None)], ids=["redacts", "fails"])
async def test_a_delegates_result_is_only_in_its_own_journal(client, serve, middleware):
    llm, peer = MockLLM([call("agent_call", agent="peer", prompt="Card?"), "done"]), Agent("peer")

    @peer.handler
    async def answer(task, run):
        run.artifact(CARD)
        return {"card": CARD}

    await serve(Agent("a", llm=llm, middleware=middleware), peer)
    task = await client.send_task("a", "Go", **session())
    if isinstance(middleware[0], Redact):
        assert seen(llm)[-1].endswith('{"card":"#"}')
    else:
        assert "'peer' ran, but its result is withheld" in task.failure.message
    events = [each async for each in client.events(task.id, follow=False)]
    assert {each.agent_name for each in events if CARD in repr(each.payload)} == {"peer"}
    assert CARD not in repr(await client.export_conversation("a", "s"))
