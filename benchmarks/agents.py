"""The jobs of `peers.py`, as agents."""

import asyncio
import json
import os

from benchmarks.peers import TEXT
from protolink_bus import Agent, CapabilityPolicy, Limit, MockLLM, Tool


async def echo(text: str) -> str:
    """Return the text."""
    return text


async def slow() -> None:
    """Wait as an outside API would."""
    await asyncio.sleep(0.2)


async def stuck() -> None:
    """Wait until it is canceled."""
    await asyncio.Event().wait()


def reply(messages):
    if (turn := sum(each.role == "assistant" for each in messages)) < 5:
        return json.dumps({"type": "tool_call", "tool": "echo", "args": {"text": f"{turn}{TEXT}"}})
    return json.dumps({"type": "final", "content": TEXT})


tools = Agent("echo", "echo", tools=[echo, slow])
loop = Agent("loop", "echo", tools=[echo], llm=MockLLM([reply]))
roomy = Agent("roomy", tools=[echo], limits=[Limit(concurrency=1000)])
limited = Agent("limited", tools=[echo, stuck], limits=[Limit(concurrency=5, per="tenant")])
steps = Agent("steps", "echo")
guarded = Agent(
    "echo",
    tools=[echo, Tool(echo, name="risky", capabilities=["risk"])],
    policy=CapabilityPolicy({"risk": "require_approval"}),
)
DELEGATION = {"type": "agent_call", "agent": "echo", "action": "tool_call", "tool": "echo", "args": {"text": TEXT}}
delegator = Agent("delegator", llm=MockLLM([DELEGATION, "Done."]))
parent, waiter, long = Agent("parent"), Agent("waiter"), Agent("long")


class Crowd:
    def served_agents(self):
        return [Agent(f"agent-{n}", "One of many agents.", tools=[echo]) for n in range(int(os.environ["CROWD"]))]


crowd = Crowd()


@steps.handler
async def ten_steps(task, run):
    text = task.prompt
    for number in range(10):
        text = await run.step(f"echo{number}", echo, text)
    return text


@parent.handler
async def fan_out(task, run):
    async def child(number):
        run.progress((await run.call("waiter", f"ask {number}")).result)

    await asyncio.gather(*map(child, range(int(task.prompt))))


@waiter.handler
async def wait(task, run):
    match task.prompt.split():
        case ["ask", _]:
            return await run.ask(task.prompt)
        case ["child"]:
            return (await run.call("long", "0")).result
        case ["timer", seconds]:
            return await run.sleep(float(seconds))
        case ["bulk"]:
            return await run.step("work", slow, idempotent=True)
    return task.prompt


@long.handler
async def many_steps(task, run):
    for number in range(int(task.prompt)):
        await run.step("echo", echo, str(number), idempotent=True)
    return await run.ask("Enough?")
