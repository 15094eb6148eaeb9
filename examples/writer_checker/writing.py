"""A writer revises a text until a checker passes it."""

import asyncio
import os
import sys

from protolink_bus import Agent, MockLLM, ProtolinkError, Task
from protolink_bus.flows import END, Graph

MODEL = os.environ.get("LLM_PROVIDER")


def write(messages):
    revising = "Notes:" in messages[-1].content
    return "Version 2 is out today, and starts in half the time." if revising else "Version 2 is out."


def check(messages):
    return "PASS" if "half the time" in messages[-1].content else "Say what is better about it."


writer = Agent(
    "writer",
    "Writes short texts, and revises them from notes.",
    llm=MODEL or MockLLM([write]),
    system_prompt="Answer with only the text.",
    delegates=[],
)
checker = Agent(
    "checker",
    "Checks that a text does what was asked.",
    llm=MODEL or MockLLM([check]),
    system_prompt="If the text will do, answer with the one word PASS. Otherwise say what to change.",
    delegates=[],
)


def latest_draft(task: Task) -> str:
    """Gives the writer's newest text."""
    return next(each.parts[-1].content for each in reversed(task.artifacts) if each.name == "write")


def brief(notes: str, task: Task) -> str:
    """Hands the draft back to the writer, with the notes."""
    return f"Revise this draft: {latest_draft(task)}\nNotes: {notes}"


def passed(task: Task) -> bool:
    return task.result.strip(" \n.*").upper() == "PASS"


writing = (
    Graph(name="writing", description="Writes a text and has it checked.", max_node_visits=4)
    .add_node("write", writer)
    .add_node("check", checker)
    .add_node("brief", brief, idempotent=True)
    .add_node("deliver", latest_draft, idempotent=True)
    .add_edge("write", "check")
    .add_conditional_edge("check", passed, {True: "deliver", False: "brief"})
    .add_edge("brief", "write")
    .add_edge("deliver", END)
)

if __name__ == "__main__":
    try:
        request = " ".join(sys.argv[1:]) or "Announce version 2, which starts twice as fast, in one sentence."
        for made in asyncio.run(writing.execute(request)).raise_for_state().artifacts:
            if made.name != "brief":
                print(f"{made.name}: {made.parts[-1].content}")
    except ProtolinkError as error:
        sys.exit(str(error))
