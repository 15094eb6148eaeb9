"""`client.stream`: what it gives is the answer, or it raises."""

import asyncio
import json

import pytest
from pydantic import BaseModel

from protolink_bus import Agent, AgentClient, BlockingClient, MockLLM, Run, RunContext, RunEvent, Task
from protolink_bus.client.answer import AnswerTokens
from protolink_bus.client.streaming import AnswerText
from protolink_bus.data.ids import now
from protolink_bus.errors import AnswerReplacedError, InputRequiredError, NotFoundError, TaskFailedError, UsageError
from protolink_bus.flows import Pipeline
from tests.bridge import crew
from tests.bridge.crew import STORY, GatedLLM, ScriptedLLM

HALF = STORY[: len(STORY) // 2]


async def read(stream, until=None):
    text = ""
    while text != until and (piece := await anext(stream, None)) is not None:
        text += piece
    return text


async def test_tokens_come_before_the_end_and_a_flow_gives_only_its_last_members(serve, client):
    drafter, teller = Agent("drafter", llm=MockLLM(["A draft."])), Agent("teller", llm=(llm := GatedLLM()))
    await serve(Pipeline([drafter, teller], name="tale"))
    stream = client.stream("tale", "Go.")
    assert await read(stream, HALF) == HALF
    llm.gate.set()
    assert HALF + await read(stream) == STORY


async def test_words_before_a_tool_call_are_a_paragraph_and_a_tools_own_text_is_left_out(serve, client):
    agent = Agent("desk", llm=ScriptedLLM(("Let me look.", "look"), "A private note.", "\nIt is 42.\n"))

    @agent.tool
    async def look(run: Run) -> str:
        run.stream("Reading...")
        return await run.infer("Think.")

    await serve(agent)
    assert await read(client.stream("desk", "Go.")) == "Let me look.\n\nIt is 42.\n"


@pytest.mark.parametrize(("second", "stands"), [(STORY, True), ("Another tale.", False), (HALF[:-3], False)])
async def test_a_reply_that_is_cut_off_and_made_again_goes_on_only_if_it_says_the_same(serve, client, second, stands):
    await serve(Agent("teller", llm=ScriptedLLM([HALF], second)))
    stream = client.stream("teller", "Go.")
    if stands:
        assert await read(stream) == STORY
    else:
        assert await read(stream, HALF) == HALF
        with pytest.raises(AnswerReplacedError) as raised:
            await anext(stream)
        assert (await client.wait(raised.value.task_id)).result == second


@pytest.mark.parametrize("second", [STORY, "Another tale."])
async def test_a_worker_that_takes_over_goes_on_or_ends_the_stream(serve, client, second):
    first = await serve(Agent("teller", llm=GatedLLM()))
    stream = client.stream("teller", "Go.")
    await read(stream, HALF)
    await first.stop()
    await serve(Agent("teller", llm=MockLLM([second])))
    if second == STORY:
        assert HALF + await read(stream) == STORY
    else:
        with pytest.raises(AnswerReplacedError):
            await anext(stream)


async def test_what_code_may_yet_change_comes_whole_unless_drafts_are_asked_for(serve, client):
    class Review(BaseModel):
        score: int
        note: str = "none"

    editor = Agent("editor", llm=MockLLM(["Card 4242."]))

    @editor.handler
    async def edit(task, run):
        return (await run.infer("Say.")).replace("4242", task.prompt)

    await serve(editor, Agent("critic", llm=MockLLM(['{"score": 3}']), output=Review))
    assert [each async for each in client.stream("editor", "****")] == ["Card ****."]
    assert json.loads(await read(client.stream("critic", "Go."))) == await client.ask("critic", "Go.")
    assert await read(client.stream("editor", "4242", drafts=True)) == "Card 4242."
    with pytest.raises(AnswerReplacedError):
        await read(client.stream("editor", "****", drafts=True))


async def test_a_request_raises_unless_it_is_decided_or_waited_for(serve, client, settings, until):
    manager, clerk, paid = crew.office()
    await serve(manager, clerk, linger=0)
    task = Task.create_infer("1")
    with pytest.raises(InputRequiredError):
        await read(client.stream("manager", task))
    again = asyncio.create_task(read(client.stream("manager", task, until_end=True)))
    await client.approve((await client.approvals())[0].id)
    assert await again == "paid"
    async with AgentClient(**settings, approval_handler=lambda request: True) as approving:
        assert await read(approving.stream("manager", "2")) == "paid"
    assert paid == [1, 2]


async def test_errors_and_submits_options(serve, client):
    await serve(crew.helper())
    for agent, task, error in ("helper", "crash", TaskFailedError), ("nobody", "", NotFoundError), ("a", 1, UsageError):
        with pytest.raises(error):
            await read(client.stream(agent, task))
    assert await read(client.stream("helper", "Hi", context=RunContext(session_id="s"))) == "Hi"
    assert len(await client.list_tasks(session_id="s")) == 1


async def test_leaving_does_not_cancel_and_a_script_can_stream(serve, client, nats, settings):
    await serve(Agent("teller", llm=(llm := GatedLLM())))
    stream = client.stream("teller", task := Task.create_infer("Go."))
    await read(stream, HALF)
    await stream.aclose()
    llm.gate.set()
    assert (await client.wait(task.id)).result == STORY

    def script():
        with BlockingClient(**settings) as blocking:
            return "".join(blocking.stream("teller", "Go."))

    if settings == nats:
        assert await asyncio.to_thread(script) == STORY


def event(task, type, step="a", **payload):
    return RunEvent(type, task, "agent", int(type != "llm.stream"), now(), payload, step)


def test_a_child_that_answers_speaks_to_any_depth_and_no_other_does():
    tokens = AnswerTokens("root")
    for parent, child, answers in ("root", "one", True), ("one", "two", True), ("root", "x", False), ("x", "y", True):
        tokens.see(event(parent, "action.started", child_id=child, **{"answers": True} if answers else {}))
        tokens.see(event(child, "context.prepared", result={}))
        tokens.see(event(child, "llm.call.started"))
    heard = {id: tokens.see(event(id, "llm.stream", text=id, offset=0, attempt=1)) for id in ("two", "x", "y")}
    assert heard == {"two": ("two", 0, False), "x": None, "y": None}


def test_lost_tokens_are_made_up_for_and_a_remark_that_is_not_made_again_does_not_stand():
    def begin():
        answer = AnswerText("root")
        answer.tokens.see(event("root", "context.prepared", result={}))
        answer.tokens.see(event("root", "llm.call.started"))
        assert answer.see(answer.tokens.see(event("root", "llm.stream", text="Let ", offset=0, attempt=1))) == "Let "
        return answer

    def called(content):
        return event("root", "llm.call.completed", result={"message": {"content": content, "tool_calls": [{}]}})

    answer = begin()
    assert answer.tokens.see(event("root", "llm.stream", text="look.", offset=7, attempt=1)) is None
    assert answer.see(called("Let me look.")) == "me look."
    assert begin().see(called("")) == ""  # prose round a JSON action
    (answer := begin()).see(event("root", "llm.call.started"))
    with pytest.raises(AnswerReplacedError):
        answer.see(called(""))
