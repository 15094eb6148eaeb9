"""What a model is shown, and how that stays inside its window."""

import random

import pytest

from protolink_bus import Agent, AgentCard, AgentSkill, Artifact, Message, MockLLM, Part, Task
from protolink_bus.data.wire import Heartbeat
from protolink_bus.errors import ModelError, TaskFailedError, UsageError
from protolink_bus.knowledge import Knowledge, Text
from protolink_bus.llm import LLM, Attachment, ChatMessage, ContextOverflowError, Reply, ToolCall
from protolink_bus.llm.base import estimate_tokens
from tests.inference.scripts import assert_paired, call, events, seen, session


async def test_earlier_messages_artifacts_and_files_reach_the_model(client, serve):
    await serve(Agent("a", llm=(llm := MockLLM())))
    files = [Part.file(b"png", filename="a.png"), Part.uri("https://x.test/b.pdf"), Part.uri("https://x.test/page")]
    messages = [Message.user("request"), Message.agent("draft"), Message.user("Check it.", *files)]
    artifacts = [Artifact([Part.text("draft")]), Artifact([Part.json({"n": 1})], name="figures")]
    task = await client.send_task("a", Task(messages=messages, artifacts=artifacts))
    assert seen(llm) == ["request", "draft", 'Made earlier (figures):\n{"n":1}', "Check it.\n\nhttps://x.test/page"]
    assert [each.role for each in llm.calls[0][1:]] == ["user", "assistant", "user", "user"]
    assert llm.calls[0][-1].attachments == [
        Attachment("image/png", b"png", filename="a.png"),
        Attachment("application/pdf", url="https://x.test/b.pdf"),
    ]
    [prepared] = await events(client, task.id, "context.prepared")
    assert prepared.payload["result"]["prompt"].startswith("Check it.")


async def test_a_long_result_is_shortened_for_the_model_and_whole_in_the_record(client, serve):
    text = f"first {'x' * 50_000} last"
    agent = Agent("a", llm=(llm := MockLLM([call("read"), "ok"], context_window=4000)))
    agent.tool(lambda: text, name="read")
    await serve(agent)
    task = await client.send_task("a", "go")
    shown = seen(llm)[-1]
    assert len(shown) < 4200 and "first" in shown and shown.endswith("last") and "46,011 of 50,011 characters" in shown
    assert (await events(client, task.id, "action.completed"))[0].payload["result"] == text


class Narrow(LLM):
    """Refuses what is past its limit. A prompt that is a number asks for that many rounds of parallel calls."""

    def __init__(self, limit, **options):
        super().__init__(**options)
        self.limit, self.refusals, self.requests, self.summaries = limit, 0, [], 0

    async def generate(self, request, on_token):
        assert_paired(request.messages)
        if estimate_tokens(request.messages) > self.limit:
            self.refusals += 1
            raise ContextOverflowError("Too long.")
        if request.messages[0].content.startswith("Summarize"):
            self.summaries += 1
            return Reply(ChatMessage("assistant", "She is Ann." if "Ann" in request.messages[1].content else "Chat."))
        self.requests.append(request.messages)
        prompt = next(each.content for each in reversed(request.messages) if each.role == "user")
        if prompt.isdecimal() and request.call_number < int(prompt):
            calls = [ToolCall(f"c{request.call_number}_{n}", "fill", {"n": n}) for n in range(1 + int(prompt) % 3)]
            return Reply(ChatMessage("assistant", tool_calls=calls))
        return Reply(ChatMessage("assistant", "word " * 100))


def fill(n: int) -> str:
    return "data " * 120


@pytest.mark.parametrize("window", [2000, None], ids=["known window", "unknown window"])
@pytest.mark.parametrize("seed", range(2))
async def test_a_long_conversation_is_compacted_and_keeps_its_facts(client, serve, window, seed):
    rng = random.Random(seed)
    await serve(Agent("a", llm=(llm := Narrow(2000, context_window=window)), tools=[fill]))
    prompts = ["I am Ann.", *(rng.choice([str(rng.randrange(12)), "text " * rng.randrange(300)]) for _ in range(12))]
    for prompt in prompts:
        await client.ask("a", prompt, **session())
        assert "Ann" in repr(llm.requests[-1])
    assert 0 < llm.summaries < len(llm.requests) and (llm.refusals == 0) == bool(window)
    turns = await client.export_conversation("a", "s")
    assert [turn.messages[0].content for turn in turns] == prompts


@pytest.mark.parametrize("window", [2000, None], ids=["known window", "unknown window"])
async def test_a_resume_compacts_where_it_did_whatever_the_window_is_now(client, serve, until, window):
    def agent(llm):
        made = Agent("a", llm=llm, tools=[fill])

        @made.handler
        async def work(task, run):
            await run.infer("11")
            return await run.ask("Done?")

        return made

    worker = await serve(agent(first := Narrow(2000, context_window=window)), linger=0)
    task = await client.send_task("a", "go", **session())
    await worker.stop()
    await serve(agent(second := Narrow(2000, context_window=500)))
    await client.reply(task.id, "yes")
    assert (await client.wait(task.id, until_end=True)).result == "yes"
    assert first.summaries and not second.summaries and not second.requests
    assert (await client.export_conversation("a", "s"))[0].summary == "Chat."


async def test_a_prompt_that_cannot_fit_fails_and_leaves_the_conversation_as_it_was(client, serve):
    await serve(Agent("a", llm=(llm := Narrow(2000, context_window=2000))))
    await client.ask("a", "I am Ann.", **session())
    assert (await client.send_task("a", "text " * 5000, **session())).failure.code == "context_overflow"
    await client.ask("a", "Who am I?", **session())
    assert llm.requests[-1][1].content == "I am Ann." and len(llm.requests[-1]) == 4


async def test_a_thousand_agents_fit_the_prompt_and_can_be_searched(client, serve):
    registry, skill = client.mesh.registry, AgentSkill("run", "Runs.", {"type": "object"})
    cards = [AgentCard(f"agent-{n}", f"Handles the ledger of région {n}.", skills=[skill]) for n in range(999)]
    cards.append(AgentCard("zoe", "Translates Finnish.", skills=[skill]))
    for card in cards:
        await registry.register(card)
    await registry.beat("elsewhere", Heartbeat(600, {card.name: "" for card in cards}))
    script = [call("agent_search", query="a finnish translation"), call("agent_search", query="region 731"), "ok"]
    await serve(Agent("boss", llm=(llm := MockLLM(script))))
    await client.ask("boss", "go")
    system = llm.calls[0][0].content
    assert len(system.encode()) < 16_000 and "zoe" not in system and "more agents" in system
    assert "- zoe:" in seen(llm)[2] and "tool run" in seen(llm)[2] and "- agent-731:" in seen(llm)[4]


def handbook():
    return Knowledge(Text("Refunds are paid within 30 days."), name="handbook")


@pytest.mark.parametrize(
    ("agents", "tasks", "searched"),
    [("auto", "auto", False), ("always", "auto", True), ("auto", "always", True), ("required", "auto", True)],
)
async def test_retrieval_before_the_first_call(client, serve, agents, tasks, searched):
    await serve(Agent("a", llm=(llm := MockLLM()), knowledge=handbook(), retrieval=agents))
    await client.ask("a", Task.create_infer("When are refunds paid?", metadata={"retrieval": tasks}))
    assert ("30 days" in repr(llm.calls[0])) == searched and seen(llm)[-1] == "When are refunds paid?"


async def test_a_model_searches_by_itself(client, serve):
    llm = MockLLM([call("search_handbook", query="refunds"), lambda messages: messages[-1].content])
    await serve(Agent("a", llm=llm, knowledge=[handbook()]))
    assert "30 days" in await client.ask("a", "go")


async def test_required_retrieval_fails_before_any_model_call(client, serve):
    await serve(Agent("a", llm=(llm := MockLLM()), knowledge=handbook(), retrieval="required"))
    with pytest.raises(TaskFailedError, match="no passage was found"):
        await client.ask("a", "zebra")
    with pytest.raises(TaskFailedError, match="retrieval is one of"):
        await client.ask("a", Task.create_infer("refunds", metadata={"retrieval": "never"}))
    assert not llm.calls


@pytest.mark.parametrize(
    "options",
    [
        {"knowledge": "docs/"},
        {"retrieval": "never"},
        {"retrieval": "required"},
        {"storage": "redis://"},
        {"max_result_chars": 0},
        {"output": {"type": "thing"}},
        {"output": "int"},
    ],
    ids=str,
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Agent("a", **options)


@pytest.mark.parametrize("sees", [True, False])
@pytest.mark.parametrize("source", ["tool", "agent", "mcp"])
async def test_a_picture_in_a_result_is_attached_if_the_model_takes_it(client, serve, source, sees):
    def look(messages):
        if not sees and messages[-1].attachments:
            raise ModelError("It takes no images.")
        served.append(messages)
        return "ok"

    served = []
    picture = Part.file(b"png", "image/png")
    painter = Agent("painter")
    painter.handler(lambda task, run: Message.agent("Here.", picture))
    first = {"type": "agent_call", "agent": "painter", "prompt": "Paint."} if source == "agent" else call("draw")
    as_mcp = {"content": [{"type": "image", "data": picture.content, "mimeType": "image/png"}]}
    agent = Agent("a", llm=(llm := MockLLM([first, look])))
    agent.tool(lambda: as_mcp if source == "mcp" else picture, name="draw")
    await serve(agent, painter)
    assert await client.ask("a", "go") == "ok"
    [[*_, result]] = served
    assert len(llm.calls) == (2 if sees else 5)  # refused twice before the lighter form, and once after
    assert list(result.attachments) == ([Attachment("image/png", b"png")] if sees else [])
    assert picture.content not in result.content and ("is not shown" in result.content) != sees
