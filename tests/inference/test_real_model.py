"""The four wire APIs on a real model, through an agent and a worker."""

from typing import Literal

import pytest
from pydantic import BaseModel

from protolink_bus import Agent
from tests.inference.scripts import events, session
from tests.llm.test_real_model import APIS, model  # noqa: F401

pytestmark = pytest.mark.real_model
PLAIN = {"system_prompt": "You are a helpful assistant.", "override_system_prompt": True}


@pytest.fixture
def settings(nats):
    return nats


@pytest.mark.parametrize("api", APIS)
async def test_a_streamed_answer_and_a_second_turn(client, serve, model, api):  # noqa: F811
    await serve(Agent("a", llm=model(api), **PLAIN))
    first = await client.send_task("a", "What is the capital of France?", **session())
    assert "Paris" in first.raise_for_state().result
    task_id = await client.submit("a", "What is the capital of Italy?", **session())
    streamed = [each.payload["text"] async for each in client.events(task_id) if each.type == "llm.stream"]
    second = await client.get_task(task_id)
    assert "Rome" in second.result and streamed and second.result.endswith("".join(streamed))
    assert second.usage.input_tokens > first.usage.input_tokens + first.usage.output_tokens


@pytest.mark.parametrize("api", APIS)
async def test_a_tool_round_trip(client, serve, model, api):  # noqa: F811
    agent = Agent("a", llm=model(api), **PLAIN)

    @agent.tool
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    await serve(agent)
    task = await client.send_task("a", "Add 17 and 25.")
    assert "42" in task.raise_for_state().result
    assert (await events(client, task.id, "action.completed"))[0].payload["result"] == 42


class City(BaseModel):
    city: Literal["Paris", "Oslo"]
    is_capital: bool


@pytest.mark.parametrize("api", ["openai", "openai-compatible", "ollama"])
async def test_a_typed_answer(client, serve, model, api):  # noqa: F811
    await serve(Agent("a", llm=model(api), output=City, **PLAIN))
    assert (await client.ask("a", "Name the capital of France.")).keys() == {"city", "is_capital"}


async def test_a_conversation_outgrows_the_window_and_goes_on(client, serve, model):  # noqa: F811
    # Each reply is one sentence. After a summary, this model may otherwise list shelves until it is cut off.
    llm = model("ollama", context_window=1024, params={"max_tokens": 200, "stop": [".", "<|im_end|>"]})
    await serve(Agent("a", llm=llm, **PLAIN))
    for number in range(5):
        notes = " ".join(f"Shelf {number}-{n} holds {n * 37} jars." for n in range(22))
        await client.ask("a", f"{notes}\nWhat is the capital of France?", **session())
    assert any(turn.summary for turn in await client.export_conversation("a", "s"))
