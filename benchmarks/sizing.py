"""What one task takes in the store, by kind: python -m benchmarks.sizing [TASKS]"""

import asyncio
import json
import sys

import nats

from benchmarks import harness
from protolink_bus import Agent, AgentClient, CapabilityPolicy, MockLLM, Task, Worker

TEXT = "All work and no play makes Jack a dull boy, said he. " * 2


def agents():
    def echo(text: str) -> str:
        """Say it again."""
        return text

    calls = [json.dumps({"type": "tool_call", "tool": "echo", "args": {"text": TEXT}})] * 4
    boss = Agent("boss")

    @boss.handler
    async def delegate(task, run):
        return (await run.call("echo", tool_call())).result

    guarded = Agent("guarded", policy=CapabilityPolicy({"speak": "require_approval"}))
    guarded.tool(capabilities=["speak"])(echo)
    model = Agent("model", llm=MockLLM([*calls, TEXT]), tools=[echo], delegates=[])
    return Agent("echo", tools=[echo]), model, boss, guarded


def tool_call():
    return Task.create_tool_call("echo", {"text": TEXT})


KINDS = {
    "tool call": ("echo", tool_call),
    "five model calls and four tool calls": ("model", lambda: TEXT),
    "delegation, parent and child": ("boss", lambda: TEXT),
    "waiting for approval": ("guarded", tool_call),
}


async def used(server):
    async with await nats.connect(server.url) as link:
        streams = await link.jsm().streams_info()
    return sum(each.state.bytes for each in streams), sum(each.state.messages for each in streams)


async def measure(agent, make, count):
    async def caller(share):
        for _ in range(share):
            task = await client.send_task(agent, make())
            assert task.state in ("completed", "input-required"), task.error

    with harness.server() as server:
        async with Worker(*agents(), url=server.url, linger=0), AgentClient(server.url) as client:
            empty = await used(server)
            await asyncio.gather(*(caller(count // 20) for _ in range(20)))
        full = await used(server)
    return [(after - before) / (count // 20 * 20) for before, after in zip(empty, full, strict=True)]


async def main(count):
    print(f"{count} tasks of each kind; every prompt, argument and result is {len(TEXT)} bytes.\n")
    print("| Task | Stored bytes | Messages |\n|---|---|---|")
    for name, (agent, make) in KINDS.items():
        stored, messages = await measure(agent, make, count)
        print(f"| {name} | {stored:,.0f} | {messages:.1f} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 1000))
