"""A model passes its conversation on."""

import asyncio

import pytest
from pydantic import BaseModel

from protolink_bus import Agent, Budget, CapabilityPolicy, Message, Middleware, MockLLM, Part, RunContext, Task
from protolink_bus.errors import ModelError, RejectedError, UsageError
from protolink_bus.flows import Pipeline, Router
from tests.crash.checks import drained, parked, requests, stored

CHAT = RunContext(session_id="s")


def to(agent):
    return {"type": "handoff", "agent": agent}


def words(messages):
    return [each.content for each in messages[1:]]


def speaker(name, **options):
    """It hands off when the user's newest message is `to NAME`, and otherwise says who it is."""

    def reply(messages):
        target = messages[-1].content.removeprefix("to ")
        return to(target) if messages[-1].content.startswith("to ") and target != name else f"{name} here"

    return Agent(name, f"Does {name}.", llm=MockLLM([reply]), delegates=[], **options)


async def test_the_next_agent_sees_the_history_and_later_turns_go_straight_to_it(serve, client):
    triage, billing = speaker("triage", handoffs=["billing"]), speaker("billing")
    await serve(triage, billing)
    answers = [await client.ask("triage", text, context=CHAT) for text in ("I am Ann", "to billing", "And more")]
    assert answers == ["triage here", "billing here", "billing here"]
    assert len(triage.llm.calls) == 2 and "- billing: Does billing." in triage.llm.calls[0][0].content
    assert words(billing.llm.calls[-1]) == ["I am Ann", "triage here", "to billing", "billing here", "And more"]
    turns = await client.export_conversation("triage", "s")
    assert [(each.holder, each.messages[-1].content) for each in turns[1:]] == [("billing", "billing here")] * 2
    assert await client.ask("triage", "Hello", context=RunContext(session_id="other")) == "triage here"
    await client.delete_conversation("triage", "s")
    assert await client.ask("triage", "to billing", context=CHAT) == "billing here"
    assert words(billing.llm.calls[-1]) == ["to billing"]


async def test_a_conversation_passes_on_and_back_without_growing_deep_or_losing_a_word(serve, client):
    names = ["triage", "billing", "tech"]
    agents = {name: speaker(name, handoffs=[each for each in names if each != name], max_depth=2) for name in names}
    agents["triage"].llm.replies = [lambda seen: to("billing") if seen[-1].content == "to billing" else "triage here"]
    await serve(*agents.values())
    said = []
    for target in ["billing", "tech", "triage", "billing", "tech", "billing"] * 2:
        task = await client.send_task("triage", f"to {target}", context=CHAT)
        assert task.result == f"{target} here"
        assert max(len(each.context.agent_chain) for each in await client.get_tree(task.id)) <= 2
        said.append(f"note {len(said)}")
        assert await client.ask("triage", said[-1], context=CHAT) == f"{target} here"
        assert [each for each in words(agents[target].llm.calls[-1]) if each.startswith("note")] == said


async def test_what_was_looked_up_and_shown_goes_along(serve, client):
    replies = [{"type": "tool_call", "tool": "order", "args": {}}, to("billing")]
    triage, billing = Agent("triage", llm=MockLLM(replies), handoffs=["billing"]), speaker("billing")
    triage.tool(lambda: "A-17, paid twice", name="order")
    await serve(triage, billing)
    task = await client.send_task("triage", Task.create(Message.user("Look", Part.file(b"png", "image/png"))))
    *_, looked_up, prompt = billing.llm.calls[0]
    assert "A-17, paid twice" in looked_up.content and (prompt.content, prompt.attachments[0].data) == ("Look", b"png")
    events = await stored(client, task.id)
    assert [each.payload["to"] for each in events if each.type == "conversation.handed_off"] == ["billing"]
    assert [each.payload["name"] for each in events if each.payload.get("answers")] == ["billing"]


@pytest.mark.parametrize("kind", ["forgetful", "handler"])
async def test_a_holder_that_keeps_no_conversation_is_told_all_of_it_once(serve, client, kind):
    billing = speaker("billing", remember=kind == "handler")
    if kind == "handler":
        billing.handler(lambda task, run: run.infer(task))
    await serve(speaker("triage", handoffs=["billing"]), billing)
    for text in "one", "to billing", "three":
        await client.ask("triage", text, context=CHAT)
    assert words(billing.llm.calls[-1]) == ["one", "triage here", "to billing", "billing here", "three"]


async def test_a_turn_stores_no_more_as_the_conversation_grows(serve, client):
    await serve(speaker("triage", handoffs=["billing"]), speaker("billing"))
    await client.ask("triage", "to billing", context=CHAT)
    tasks = [await client.send_task("triage", "x" * 1000, context=CHAT) for _ in range(20)]
    first, last = [len(str(await stored(client, each.id))) for each in (tasks[0], tasks[-1])]
    assert last < first * 1.1


@pytest.mark.parametrize("why", ["not listed", "not registered", "denied"])
async def test_a_hand_off_that_cannot_be_made_goes_back_to_the_model(serve, client, why):
    policy = CapabilityPolicy({"agent.delegate": "deny" if why == "denied" else "allow"})
    llm = MockLLM([to("tech" if why == "not listed" else "billing"), lambda seen: seen[-1].content])
    others = [] if why == "not registered" else [speaker("billing"), speaker("tech")]
    await serve(Agent("triage", llm=llm, handoffs=["billing"], policy=policy), *others)
    cause = {"not listed": "only to: billing", "not registered": "No agent named", "denied": "does not allow"}[why]
    assert cause in await client.ask("triage", "Help", context=CHAT)
    llm.replies = ["triage here"]
    assert await client.ask("triage", "Again", context=CHAT) == "triage here"


async def test_agents_that_pass_it_to_and_fro_are_stopped_and_share_the_budget(serve, client):
    pairs = ("triage", "a"), ("a", "b"), ("b", "a")
    await serve(*(Agent(name, llm=MockLLM([to(other)]), handoffs=[other]) for name, other in pairs))
    assert "handed off 11 times" in (await client.send_task("triage", "Help")).error
    task = await client.send_task("triage", Task.create_infer("Help", budget=Budget(max_llm_calls=2)))
    assert "max_llm_calls" in task.error


async def test_a_holders_approval_outlives_the_worker_and_its_answer_is_typed(serve, client):
    class Refund(BaseModel):
        amount: int

    def agents():
        llm = MockLLM(
            [{"type": "tool_call", "tool": "refund", "args": {}}, {"type": "final", "content": {"amount": 5}}]
        )
        billing = Agent("billing", llm=llm, policy=CapabilityPolicy(default_effect="require_approval"), delegates=[])
        billing.tool(lambda: "done", name="refund")
        return Agent("triage", llm=MockLLM([to("billing")]), handoffs=[billing], output=Refund), billing

    worker = await serve(*agents(), linger=0)
    (request,) = await requests(client, task_id := await client.submit("triage", "Refund", context=CHAT))
    await asyncio.gather(parked(client, task_id), parked(client, request.task_id))
    await worker.stop()
    await serve(*agents())
    await client.approve(request.id)
    assert (await client.wait(task_id)).result == {"amount": 5}


@pytest.mark.parametrize("options", [{"handoffs": ["b"]}, {"llm": "mock", "handoffs": ["a"]}])
def test_handoffs_need_a_model_and_another_agent(options):
    with pytest.raises(UsageError, match="handoffs names the other agents"):
        Agent("a", **options)


@pytest.mark.parametrize("nested", [False, True])
async def test_a_routers_model_and_its_member_see_the_conversation(serve, client, nested):
    def route(messages):
        topics = [each.content for each in messages[1:] if each.content in ("bill", "bug")]
        return f"[ROUTE: {topics[-1]}]"

    billing, tech = speaker("billing"), speaker("tech")
    router = Router({"bill": billing, "bug": tech}, llm=MockLLM([route]), name=None if nested else "desk")
    await serve(Pipeline([router], name="desk") if nested else router)
    texts = "bill", "bug", "yes please", "bill"
    answers = [await client.ask("desk", text, context=CHAT) for text in texts]
    assert answers == ["billing here", "tech here", "tech here", "billing here"]
    assert words(tech.llm.calls[-1]) == ["bill", "billing here", "bug", "tech here", "yes please"]
    assert words(billing.llm.calls[-1]) == [
        "bill",
        "billing here",
        "bug",
        "tech here",
        "yes please",
        "tech here",
        "bill",
    ]
    await drained(client)
    await client.delete_conversation("desk", "s")
    await client.ask("desk", "bug", context=CHAT)
    assert words(tech.llm.calls[-1]) == ["bug"]


class Guard(Middleware):
    async def before_model(self, request, run):
        if any("evil" in each.content for each in request.messages):
            raise RejectedError("No.")
        return request


def refusing(messages):
    if any("evil" in each.content for each in messages):
        raise ModelError("No.")
    return "billing here"


@pytest.mark.parametrize("state", ["rejected", "failed"])
@pytest.mark.parametrize("said", [["to billing", "evil"], ["evil", "to billing"]])
async def test_what_a_holder_refuses_stops_no_later_turn(serve, client, said, state):
    billing = Agent("billing", llm=MockLLM([refusing]), middleware=[Guard()] if state == "rejected" else [])
    await serve(speaker("triage", handoffs=["billing"]), billing)
    assert [(await client.send_task("triage", text, context=CHAT)).state for text in said] == ["completed", state]
    assert await client.ask("triage", "Hello", context=CHAT) == "billing here"


def refunding(refund, fails):
    def reply(messages):
        if messages[-1].content == "to billing":
            return {"type": "tool_call", "tool": "refund", "args": {}}
        return fails.pop() / 0 if fails else "Refunded."

    billing = Agent("billing", llm=MockLLM([reply]))
    billing.tool(refund, name="refund")
    return speaker("triage", handoffs=["billing"]), billing


async def test_a_retry_of_the_turn_that_handed_off_reuses_the_holders_steps(serve, client):
    refunds = []
    await serve(*refunding(lambda: refunds.append(1), [1]))
    failed = await client.send_task("triage", "to billing", context=CHAT)
    assert (failed.state, (await client.wait(await client.retry(failed.id))).result) == ("failed", "Refunded.")
    assert refunds == [1]


@pytest.mark.parametrize("canceled", [0, 1], ids=["the turn", "the holder"])
async def test_a_holders_effect_that_is_cut_short_may_have_happened(serve, client, canceled):
    begun = asyncio.Event()

    async def refund():
        begun.set()
        await asyncio.Future()

    await serve(*refunding(refund, []))
    task_id = await client.submit("triage", "to billing", context=CHAT)
    await begun.wait()
    await client.cancel_task((await client.get_tree(task_id))[canceled].id)
    (effect,) = (await client.wait(task_id, until_end=True)).may_have_happened
    assert [effect] == (await client.wait((await client.get_tree(task_id))[1].id)).may_have_happened
