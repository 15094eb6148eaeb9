"""The agents that the command's tests talk to."""

import asyncio
from pathlib import Path

from protolink_bus import Agent, CapabilityPolicy, Limit, MockLLM, Task
from protolink_bus.errors import OutcomeUnknownError
from protolink_bus.flows import END, Graph, Parallel, Pipeline, Step

clerk = Agent("clerk", "Does sums.", version="2.7.1", policy=CapabilityPolicy({"write": "require_approval"}))


@clerk.tool
def divide(a: int, b: int) -> float:
    """Divide two numbers."""
    return a / b


@clerk.tool(capabilities=["write"], preview=lambda path, text: f"--- {path}\n+++ {path}\n+{text}\n")
def append(path: str, text: str) -> str:
    with Path(path).open("a") as file:
        file.write(text)
    return "appended"


@clerk.tool
def post(path: str) -> str:
    if Path(path).exists():
        return "posted again"
    Path(path).touch()
    raise OutcomeUnknownError("The line went dead.")


@clerk.tool
async def dawdle() -> None:
    await asyncio.Event().wait()


def delegation(tool, **args):
    return {"type": "agent_call", "agent": "clerk", "action": "tool_call", "tool": tool, "args": args}


thinker = Agent("thinker", llm=MockLLM([delegation("divide", a=6, b=3), lambda said: f"So: {said[-1].content[-3:]}"]))
parrot = Agent("parrot", llm=MockLLM(lambda said: {"type": "final", "content": said[-1].content}))
chorus = Pipeline(["thinker", Parallel(["parrot", "sleeper"])], name="chorus")
sleeper = Agent("sleeper")
manager, director, curious = Agent("manager"), Agent("director"), Agent("curious")


@manager.handler
async def manage(task, run):
    if task.prompt == "dawdle":
        return await run.call("clerk", Task.create_tool_call("dawdle"))
    if task.prompt.startswith("both "):
        calls = [Task.create_tool_call("append", {"path": task.prompt[5:], "text": text}) for text in "ab"]
        return [each.state for each in await asyncio.gather(*(run.call("clerk", each, check=False) for each in calls))]
    await run.call("clerk", Task.create_tool_call("no_such_tool"), check=False)
    return await run.call("clerk", Task.create_tool_call("divide", {"a": 1, "b": 0}))


@director.handler
async def direct(task, run):
    return (await run.call("manager", task.prompt)).result


@sleeper.handler
async def nap(task, run):
    run.progress("yawning")
    await run.sleep(0.01)
    return await run.step("count", len, task.prompt)


@curious.handler
async def ask(task, run):
    return {"heard": await run.ask(task.prompt)}


async def invert(number):
    """It never gets done with a negative number."""
    return 1 / number if number >= 0 else await asyncio.Event().wait()


batch = Parallel.map(Step(invert, idempotent=True), max_concurrency=1, collect_failures=True, name="batch")
twice = Pipeline([Parallel.map(invert, [1, 0], collect_failures=True), Parallel.map(str, [1, 2, 3])], name="twice")
rounds = Graph(name="rounds").add_node("each", Parallel.map(invert, collect_failures=True))
rounds.add_node("mend", lambda results: [1] if len(results) > 1 else [])
rounds.add_edge("each", "mend").add_conditional_edge("mend", lambda task: bool(task.result), {True: "each", False: END})

narrow = Agent("narrow", limits=[Limit(concurrency=1)])


@narrow.handler
async def occupy(task, run):
    if task.prompt == "ask":
        await run.ask("Go on?")
    await run.step("dawdle", asyncio.Event().wait, idempotent=True)
