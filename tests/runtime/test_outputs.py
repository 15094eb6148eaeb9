"""`output=T` gives a `T`, from a task, a model or a person."""

from datetime import date
from typing import Literal

import pytest
from pydantic import BaseModel, field_validator

from protolink_bus import Agent, Message, MockLLM, Task
from protolink_bus.data.requests import Answer
from protolink_bus.errors import InvalidOutputError, UsageError
from tests.crash.checks import parked


class Review(BaseModel):
    stars: int
    day: date

    @field_validator("day")
    @classmethod
    def on_a_workday(cls, day):
        if day.weekday() > 4:
            raise ValueError("not a workday")
        return day


MONDAY = {"stars": 4, "day": "2027-01-04"}


@pytest.mark.parametrize("make", [str, Task.create_infer, lambda text: Task.create(Message.user(text))])
async def test_a_model_is_held_to_the_type_that_a_client_asks_for(serve, client, make):
    await serve(Agent("critic", llm=MockLLM(["Quite good.", MONDAY])))
    task = make("Review this.")
    before = repr(task)
    assert await client.ask("critic", task, output=Review) == Review(**MONDAY)
    assert repr(task) == before


async def test_any_result_is_read_as_the_type_or_raises(serve, client):
    agent = Agent("echo")
    agent.handler(lambda task, run: task.metadata["result"])
    await serve(agent)

    def ask(result, output):
        return client.ask("echo", Task.create("Go.", metadata={"result": result}), output=output)

    assert await ask([MONDAY], list[Review]) == [Review(**MONDAY)]
    assert await ask('"quoted"', str) == '"quoted"'
    assert await ask("[1]", list[int]) == [1]
    assert await ask(None, int | None) is None
    assert await ask(3, {"type": "integer"}) == 3
    for output in Review, {"type": "integer"}:
        with pytest.raises(InvalidOutputError, match="has completed, but its result does not fit") as caught:
            await ask({"stars": 1}, output)
        assert (await client.get_task(caught.value.task_id)).result == {"stars": 1}
    for output in "Review", {"type": "whole"}:
        with pytest.raises(UsageError, match="JSON Schema"):
            await ask(3, output)


def asking(output, got, timeout=None):
    agent = Agent("asker")

    @agent.handler
    async def handle(task, run):
        got.append(await run.ask("Well?", output=output, timeout=timeout))
        await run.ask("Sure?")

    return agent


@pytest.mark.parametrize(
    ("output", "wrong", "right", "value"),
    [
        (Review, {"stars": "many"}, MONDAY, Review(**MONDAY)),
        (int, "many", "42", 42),
        (str, 42, "42", "42"),
        (Literal["red", "blue"], "green", "red", "red"),
        ({"type": "array"}, "{}", "[1]", [1]),
    ],
)
async def test_a_wrong_reply_raises_for_its_sender_and_the_question_stays(serve, client, output, wrong, right, value):
    await serve(asking(output, got := []), linger=0)
    (question,) = (task := await client.send_task("asker", "Go.")).requests
    with pytest.raises(UsageError, match="does not fit what was asked for"):
        await client.reply(question.id, wrong)
    assert await client.inbox() == [question]
    await client.reply(question.id, right)
    await client.wait(task.id)
    await parked(client, task.id)
    await client.reply(task.id, "yes")
    assert (await client.wait(task.id)).state == "completed"
    assert len(got) > 1 and all(each == value for each in got)


async def test_a_reply_that_only_the_worker_can_refuse_is_asked_for_again(serve, client):
    await serve(asking(Review, got := [], timeout=3600), linger=0)
    (first,) = (task := await client.send_task("asker", "Go.")).requests
    await client.reply(first.id, {"stars": 4, "day": "2027-01-03"})
    (second,) = (await client.wait(task.id)).requests
    assert (second.prompt, second.follows, second.expires_at) == ("Well?", first.id, first.expires_at)
    assert "not a workday" in second.reason
    await parked(client, task.id)
    await client.mesh.inbox.answer(second, Answer(second.id, second.digest, "reply", "unchecked"))
    (third,) = (await client.wait(task.id)).requests
    assert (third.follows, got) == (second.id, [])
    await client.reply(third.id, MONDAY)
    assert [each.prompt for each in (await client.wait(task.id)).requests] == ["Sure?"]
    assert got[0] == Review(**MONDAY)
