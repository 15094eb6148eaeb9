"""A message that comes while a turn runs."""

import asyncio

import pytest

from protolink_bus import Agent, Budget, CapabilityPolicy, MockLLM, RunContext, Task
from protolink_bus.errors import BusyError, InputRequiredError, UsageError
from tests.crash.checks import drained, parked, requests, stored

CHAT = RunContext(session_id="s")
SAID = ("tea", "two", "milk", "plain", "refund", "where?")


class Cafe:
    """A first message `tea` or `refund` calls that tool. The answer lists all that the user has said."""

    def __init__(self, name="cafe", **options):
        self.begun, self.released, self.fails = asyncio.Event(), asyncio.Event(), False
        policy = CapabilityPolicy({"money": "require_approval"})
        self.agent = Agent(name, llm=MockLLM([self.reply]), policy=policy, delegates=[], **options)
        self.agent.tool(self.tea, idempotent=True)
        self.agent.tool(lambda: "refunded", name="refund", capabilities=["money"])

    async def tea(self):
        self.begun.set()
        await self.released.wait()

    def reply(self, messages):
        said = [each.content for each in messages if each.role == "user" and each.content in SAID]
        if "is paused" in messages[0].content:
            return f"aside: {messages[-2].content}"
        if messages[-1].content in ("tea", "refund"):
            return {"type": "tool_call", "tool": messages[-1].content, "args": {}}
        return 1 / 0 if self.fails else " ".join(said)

    async def start(self, client, agent="cafe"):
        task_id = await client.submit(agent, "tea", context=CHAT)
        await self.begun.wait()
        return task_id


def steer(client, text, agent="cafe", context=CHAT):
    return client.submit(agent, text, context=context, if_busy="steer")


async def results(client, *ids):
    return [(await client.wait(each, until_end=True)).result for each in ids]


@pytest.mark.parametrize("slots", [1, 100], ids=["still queued", "parked"])
async def test_the_running_turn_takes_the_messages_and_they_end_with_its_answer(serve, client, slots):
    await serve((cafe := Cafe()).agent, max_concurrency=slots, linger=0)
    ids = [await cafe.start(client), await steer(client, "two"), await steer(client, "milk")]
    if slots > 1:
        await asyncio.gather(*(parked(client, each) for each in ids[1:]))
    cafe.released.set()
    assert await results(client, *ids) == ["tea two milk"] * 3
    assert (len(cafe.agent.llm.calls), (await client.get_task(ids[1])).metadata) == (2, {"steered": ids[0]})
    assert await client.ask("cafe", "plain", context=CHAT) == "tea two milk plain"
    await drained(client)
    mesh = client.mesh
    assert not await mesh.bus.subjects(mesh.subjects.records_stream, f"{mesh.subjects.prefix}.turns.>")


@pytest.mark.parametrize("why", ["not next", "permissions", "budget", "schema", "handler"])
async def test_otherwise_it_is_an_ordinary_turn(serve, client, why):
    cafe = Cafe()
    if why == "handler":

        @cafe.agent.handler
        async def handle(task, run):
            return await run.infer(task)

    await serve(cafe.agent)
    first = await cafe.start(client)
    if why == "not next":
        await client.submit("cafe", "plain", context=CHAT)
    limits = {"permissions": {"permissions": {"money": "deny"}}, "budget": {"budget": Budget(max_steps=9)}}.get(why, {})
    message = Task.create_infer("two", output_schema={"type": "string"} if why == "schema" else None)
    second = await steer(client, message, context=RunContext(session_id="s", **limits))
    cafe.released.set()
    assert await results(client, first, second) == ["tea", "tea plain two" if why == "not next" else "tea two"]


async def test_a_message_to_an_idle_conversation_or_a_canceled_one_is_no_matter(serve, client):
    await serve((cafe := Cafe()).agent)
    assert await client.ask("cafe", "plain", context=CHAT, if_busy="steer") == "plain"
    first = await cafe.start(client)
    await client.cancel_task(await steer(client, "two"))
    last = await steer(client, "milk")
    cafe.released.set()
    assert await results(client, first, last) == ["plain tea milk"] * 2


async def test_a_message_ends_as_the_turn_that_took_it_and_a_retry_has_it_too(serve, client):
    await serve((cafe := Cafe()).agent)
    first, second = await cafe.start(client), await steer(client, "two")
    cafe.fails = True
    cafe.released.set()
    assert "ZeroDivisionError" in (await client.wait(second)).error
    cafe.fails = False
    assert (await client.wait(await client.retry(first))).result.endswith("tea two")


async def test_the_holder_of_a_conversation_takes_them_too(serve, client):
    triage = Agent("triage", llm=MockLLM([{"type": "handoff", "agent": "cafe"}]), handoffs=["cafe"])
    await serve(triage, (cafe := Cafe()).agent)
    ids = [await cafe.start(client, "triage"), await steer(client, "two", "triage")]
    cafe.released.set()
    assert await results(client, *ids) == ["tea two"] * 2
    (turn,) = await client.export_conversation("triage", "s")
    assert [each.content for each in turn.messages if each.role == "user"] == ["tea", "two"]
    assert await client.ask("triage", "milk", context=CHAT) == "tea two milk"


async def test_while_a_turn_waits_for_a_person_a_message_is_answered_at_once(serve, client):
    await serve((cafe := Cafe()).agent, linger=0)
    (request,) = await requests(client, first := await client.submit("cafe", "refund", context=CHAT))
    queued = await client.submit("cafe", "plain", context=CHAT)
    answer = await client.ask("cafe", "where?", context=CHAT, if_busy="steer", timeout=30)
    assert "The earlier request was: refund" in answer and "a person to approve refund {}" in answer
    assert "refund" not in cafe.agent.llm.calls[-1][0].content, "it has no tools"
    assert await client.inbox() == [request]
    assert (await client.get_task(queued)).status_message.endswith(f"task {first} waits for a person.")
    await client.approve(request.id)
    assert await results(client, first, queued) == ["refund", "where? refund plain"]


async def test_so_is_one_that_came_before_the_turn_began_to_wait(serve, client):
    cafe = Cafe()

    async def think(messages):
        if messages[-1].content == "refund":
            await cafe.tea()
        return cafe.reply(messages)

    cafe.agent.llm.replies = [think]
    await serve(cafe.agent, linger=0)
    first = await client.submit("cafe", "refund", context=CHAT)
    await cafe.begun.wait()
    await parked(client, second := await steer(client, "where?"))
    assert (await client.get_task(second)).status_message.endswith(f"task {first} has not ended.")
    cafe.released.set()
    assert (await client.wait(second, timeout=30)).result.startswith("aside")


@pytest.mark.parametrize("delay", range(12))
async def test_a_message_that_races_an_approval_is_answered_once(serve, client, delay):
    await serve((cafe := Cafe()).agent)
    (request,) = await requests(client, first := await client.submit("cafe", "refund", context=CHAT))
    second = await steer(client, "where?")
    for _ in range(delay):
        await client.mesh.journals.head(second)
    await client.approve(request.id)
    turn, message = await results(client, first, second)
    is_taken = any(each.type == "conversation.steered" for each in await stored(client, first))
    assert (turn, message == turn) == ("refund where?" if is_taken else "refund", is_taken)
    assert len(cafe.agent.llm.calls) == (2 if is_taken else 3)


@pytest.mark.parametrize("slots", [1, 100])
async def test_an_interruption_cancels_what_came_before(serve, client, slots):
    await serve((cafe := Cafe()).agent, max_concurrency=slots)
    earlier = [await cafe.start(client), await client.submit("cafe", "two", context=CHAT)]
    assert await client.ask("cafe", "milk", context=CHAT, if_busy="interrupt", timeout=30) == "tea milk"
    assert {(await client.get_task(each)).state for each in earlier} == {"canceled"}


async def test_a_busy_conversation_rejects(serve, client):
    await serve((cafe := Cafe()).agent)
    calls = (client.submit("cafe", "tea", context=CHAT, if_busy="reject") for _ in range(5))
    racing = [each for each in await asyncio.gather(*calls, return_exceptions=True) if not isinstance(each, BusyError)]
    await cafe.begun.wait()
    with pytest.raises(BusyError, match="is busy with task"):
        await client.submit("cafe", "two", context=CHAT, if_busy="reject")
    losers = [asyncio.ensure_future(client.wait(each)) for each in racing]
    while sum(each.done() for each in losers) < len(racing) - 1:
        await asyncio.sleep(0.01)
    cafe.released.set()
    assert sorted(each.state for each in await asyncio.gather(*losers)) == [
        "completed",
        *["rejected"] * (len(racing) - 1),
    ]
    assert await client.ask("cafe", "two", context=CHAT, if_busy="reject") == "tea two"


@pytest.mark.parametrize(
    ("context", "if_busy", "cause"), [(CHAT, "stear", "one of queue"), (None, "steer", "session_id")]
)
async def test_a_wrong_if_busy_is_refused(client, context, if_busy, cause):
    with pytest.raises(UsageError, match=cause):
        await client.submit("cafe", "two", context=context, if_busy=if_busy)


async def test_to_retry_a_steering_task_is_to_retry_its_turn(serve, client):
    cafe, poured = Cafe(), []
    cafe.agent.tool(lambda: poured.append(1), name="pour")
    pour = {"type": "tool_call", "tool": "pour", "args": {}}
    cafe.agent.llm.replies = [lambda seen: pour if seen[-1].content == "two" else cafe.reply(seen)]
    await serve(cafe.agent)
    ids = [await cafe.start(client), await steer(client, "two")]
    cafe.fails = True
    cafe.released.set()
    assert await results(client, *ids) == [None, None]
    cafe.fails = False
    (answer,) = await results(client, await client.retry(ids[1]))
    assert answer.endswith("tea two") and poured == [1]


@pytest.mark.parametrize("how", ["ask", "stream"])
async def test_its_caller_learns_that_the_turn_needs_a_person(serve, client, until, how):
    await serve((cafe := Cafe()).agent, linger=0)
    turn, message = await cafe.start(client), Task.create_infer("refund")
    options = {"context": CHAT, "if_busy": "steer"}
    asking = (
        client.ask("cafe", message, **options) if how == "ask" else anext(client.stream("cafe", message, **options))
    )
    asking = asyncio.ensure_future(asking)
    await until(lambda: client.mesh.journals.head(message.id, "cafe"))
    cafe.released.set()
    with pytest.raises(InputRequiredError):
        await asking
    (request,) = (await client.get_task(message.id)).requests
    await client.approve(request.id)
    assert await results(client, turn, message.id) == ["tea refund"] * 2


async def test_a_holder_is_not_told_its_own_turn_again_after_an_aside(serve, client):
    def pass_on(messages):
        return "Soon." if "is paused" in messages[0].content else {"type": "handoff", "agent": "cafe"}

    await serve(Cafe().agent, Agent("door", llm=MockLLM([pass_on]), handoffs=["cafe"]))
    (request,) = await requests(client, turn := await client.submit("door", "refund", context=CHAT))
    assert await results(client, await steer(client, "where?", "door")) == ["Soon."]
    await client.approve(request.id)
    await client.wait(turn, until_end=True)
    _, child = await client.get_tree((await client.send_task("door", "plain", context=CHAT)).id)
    assert [each.parts[0].content for each in child.messages][-3:] == ["where?", "Soon.", "plain"]
