"""Typed answers, questions to the caller, and streamed text."""

import asyncio
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from protolink_bus import Agent, MockLLM, Task
from protolink_bus.errors import TaskFailedError
from protolink_bus.llm import LLM, ChatMessage, Reply
from tests.inference.scripts import call, events, seen, session


class Score(BaseModel):
    points: int = Field(le=10)


@pytest.mark.parametrize("by", ["agent", "agent's schema", "task"])
async def test_an_answer_that_does_not_fit_is_asked_for_again(client, serve, by):
    llm = MockLLM(["Seven.", {"points": 70}, '```json\n{"points": 7}\n```'])
    output = {"agent": Score, "agent's schema": Score.model_json_schema(), "task": list[str]}[by]
    await serve(Agent("a", llm=llm, output=output))
    task = Task.create_infer("Rate it.", output_schema=Score if by == "task" else None)
    assert await client.ask("a", task) == {"points": 7}
    assert "points" in seen(llm)[-1] and "10" in seen(llm)[-1] and "points" in llm.calls[0][0].content


@pytest.mark.parametrize(
    ("output", "reply", "value"),
    [
        (Score, {"type": "final", "content": {"points": 1}}, Score(points=1)),
        (list[int], "[1, 2]", [1, 2]),
        (Literal["yes", "no"], {"type": "final", "content": "no"}, "no"),
        (Literal["yes", "no"], '"no"', "no"),
        (str, "Prose.", "Prose."),
    ],
)
async def test_run_infer_gives_the_type_also_on_a_resume(client, serve, output, reply, value):
    agent, got = Agent("a", llm=MockLLM([reply]), output=bool), []

    @agent.handler
    async def typed(task, run):
        got.append(await run.infer("go", output=output))
        await run.sleep(0.5)

    await serve(agent, linger=0)
    await client.ask("a", "go")
    assert got and all(each == value for each in got)


async def test_an_answer_that_never_fits_and_a_wrong_schema_fail(client, serve):
    await serve(Agent("a", llm=(llm := MockLLM("Seven.")), output=Score))
    with pytest.raises(TaskFailedError, match=r"4 unusable replies.*does not fit"):
        await client.ask("a", "go")
    with pytest.raises(TaskFailedError, match="not valid JSON Schema"):
        await client.ask("a", Task.create_infer("go", output_schema={"type": "thing"}))
    assert len(llm.calls) == 4


async def test_a_model_asks_the_caller_only_if_it_may(client, serve, until):
    llm = MockLLM([call("ask_user", question="Which city?"), lambda messages: messages[-1].content])
    worker = await serve(Agent("a", llm=llm, can_ask=True), Agent("unattended", llm=llm), linger=0)
    task = await client.send_task("a", "Book it.")
    assert task.requests[0].prompt == "Which city?"
    await until(lambda: not worker._running)
    await client.reply(task.id, "Oslo")
    assert (await client.wait(task.id, until_end=True)).result.endswith("Oslo")
    assert not (await client.get_agent_card("a")).skills
    assert "has no tool 'ask_user'" in await client.ask("unattended", "Book it.")


class Talker(LLM):
    def __init__(self, **options):
        super().__init__(**options)
        self.go, self.end = asyncio.Event(), asyncio.Event()

    async def generate(self, request, on_token):
        await self.go.wait()
        for number in range(2000):
            on_token(f"{number} ")
            await asyncio.sleep(0)
        await self.end.wait()
        return Reply(ChatMessage("assistant", "unused"))


async def test_tokens_arrive_in_order_in_few_events_and_a_cancel_keeps_them(client, serve):
    await serve(Agent("a", llm=(llm := Talker(metrics_enabled=False))))
    task_id, text, count = await client.submit("a", "go", **session()), "", 0
    async for event in client.events(task_id):
        if event.type == "llm.call.started":
            llm.go.set()
        elif event.type == "llm.stream":
            assert event.payload["offset"] == len(text)
            text, count = text + event.payload["text"], count + 1
            if text.endswith("1999 "):
                await client.cancel_task(task_id)
    assert text.split() == [str(number) for number in range(2000)] and count < 1000
    [turn] = await client.export_conversation("a", "s")
    assert turn.messages[-1].content.startswith(text) and "before the answer was complete" in turn.messages[-1].content
    assert (await events(client, task_id, "llm.call.started"))[0].payload["metrics"] is False
