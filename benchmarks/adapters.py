"""What `wrap` costs: each framework bare and wrapped on the job of `stand_in.py`, with the caller reading every token.

Bare, the framework runs in the caller's process and stores nothing. Wrapped, the CPU is that of the caller, the worker
and nats-server. The stand-in's is not counted. The two take turns, and each figure is the median of the rounds.

usage: python -m benchmarks.adapters [--seconds S] [--rounds N] [--callers N]... [--bare] [FRAMEWORK...]
"""

import argparse
import os
from contextlib import AsyncExitStack
from statistics import median

import uvloop

from benchmarks.harness import measure, server, worker
from benchmarks.stand_in import ANSWER, INSTRUCTIONS, STREAMED, lookup, stand_in
from protolink_bus import AgentClient, Task
from protolink_bus.adapters import wrap

PROMPT = "Go."


def pydantic_ai(url):
    """Each of these gives the framework's agent, and a function that runs it bare."""
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=url, api_key="none"))
    agent = Agent(model, instructions=INSTRUCTIONS, tools=[lookup])

    async def read(_, events):
        async for _ in events:
            pass

    async def call():
        assert (await agent.run(PROMPT, event_stream_handler=read)).output == ANSWER

    return agent, call


def openai_agents(url):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
    from openai import AsyncOpenAI

    set_tracing_disabled(True)
    model = OpenAIChatCompletionsModel("m", AsyncOpenAI(base_url=url, api_key="none"))
    agent = Agent("a", instructions=INSTRUCTIONS, model=model, tools=[function_tool(lookup)])

    async def call():
        result = Runner.run_streamed(agent, PROMPT)
        async for _ in result.stream_events():
            pass
        assert result.final_output == ANSWER

    return agent, call


def langgraph(url):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="m", base_url=url, api_key="none", stream_usage=True)
    graph = create_agent(model, [lookup], system_prompt=INSTRUCTIONS)

    async def call():
        chunks = graph.astream({"messages": [("user", PROMPT)]}, stream_mode="messages")
        assert "".join([chunk.content async for chunk, _ in chunks if chunk.type != "tool"]) == STREAMED

    return graph, call


FRAMEWORKS = {"pydantic-ai": pydantic_ai, "openai-agents": openai_agents, "langgraph": langgraph}


class Wrapped:
    """For the worker. `lookup` is not declared idempotent, so each call is an effect."""

    def served_agents(self):
        theirs, _ = FRAMEWORKS[os.environ["FRAMEWORK"]](os.environ["MODEL_URL"])
        return [wrap(theirs, "wrapped")]


wrapped = Wrapped()


async def start_wrapped(stack, name, url):
    """Gives a function that runs a task, and the processes that work for it."""
    nats = stack.enter_context(server())
    serving = stack.enter_context(worker(nats.url, "benchmarks.adapters:wrapped", FRAMEWORK=name, MODEL_URL=url))
    client = await stack.enter_async_context(AgentClient(nats.url))

    async def call():
        task = Task.create_infer(PROMPT)
        async with client.watch(task.id) as events:
            await client.submit("wrapped", task)
            tokens = [event.payload["text"] async for event in events if event.type == "llm.stream"]
        assert "".join(tokens) == STREAMED

    return call, serving, nats.process


async def compare(name, url, options):
    async with AsyncExitStack() as stack:
        sides = [(FRAMEWORKS[name](url)[1],)]
        if not options.bare:
            sides.append(await start_wrapped(stack, name, url))
        for callers in options.callers or (1, 64):
            rounds = [
                [(await measure(call, callers, options.seconds, *others))["cpu_us"] / 1000 for call, *others in sides]
                for _ in range(options.rounds)
            ]
            cells = [f"{median(side):.1f}" for side in zip(*rounds, strict=True)]
            if not options.bare:
                ratios = [ours / bare for bare, ours in rounds]
                cells.append(f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
            print(f"| {name} | {callers} | {' | '.join(cells)} |", flush=True)


async def main(options):
    columns = ["Framework", "Callers", "Bare, ms of CPU a task", *([] if options.bare else ["Wrapped", "Ratio"])]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    with stand_in() as url:
        for name in options.frameworks or FRAMEWORKS:
            await compare(name, url, options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("frameworks", nargs="*", metavar="FRAMEWORK", help=f"{', '.join(FRAMEWORKS)}; by default, all")
    parser.add_argument("--seconds", type=float, default=3, help="of each side in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--callers", type=int, action="append", help="by default 1, and then 64")
    parser.add_argument("--bare", action="store_true", help="do not run them wrapped")
    options = parser.parse_args()
    if unknown := set(options.frameworks) - FRAMEWORKS.keys():
        parser.error(f"no such framework: {', '.join(sorted(unknown))}")
    os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = "1"
    uvloop.run(main(options))
