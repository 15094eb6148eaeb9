"""The jobs of `peers.py`, as agents."""

import asyncio
import json

from benchmarks.peers import TEXT
from protolink_bus import Agent, MockLLM


async def echo(text: str) -> str:
    """Return the text."""
    return text


async def slow() -> None:
    """Wait as an outside API would."""
    await asyncio.sleep(0.2)


def reply(messages):
    if (turn := sum(each.role == "assistant" for each in messages)) < 5:
        return json.dumps({"type": "tool_call", "tool": "echo", "args": {"text": f"{turn}{TEXT}"}})
    return json.dumps({"type": "final", "content": TEXT})


tools = Agent("echo", "echo", tools=[echo, slow])
loop = Agent("loop", "echo", tools=[echo], llm=MockLLM([reply]))
steps = Agent("steps", "echo")


@steps.handler
async def ten_steps(task, run):
    text = task.prompt
    for number in range(10):
        text = await run.step(f"echo{number}", echo, text)
    return text
