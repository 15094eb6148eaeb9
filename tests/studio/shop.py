"""A small shop's agents on mock models, which take their time and fail now and then: a mesh worth a screenshot."""

import asyncio
import json
import random

from protolink_bus import Agent, CapabilityPolicy, MockLLM
from protolink_bus.flows import Parallel, Pipeline
from protolink_bus.tools import Workspace

RETURNS = (
    "# Returns\n\nWe take back unused goods.\nReturns are accepted for 14 days.\nRefunds go to the card that paid.\n"
)
chance = random.Random(7)


async def work(seconds):
    await asyncio.sleep(seconds * chance.uniform(0.6, 1.5))


def model(name, seconds, *replies):
    def slowly(reply):
        async def answer(_):
            await work(seconds)
            return reply if isinstance(reply, str) else json.dumps(reply)

        return answer

    return MockLLM([slowly(each) for each in replies], model=name)


def ask(agent, prompt):
    return {"type": "agent_call", "agent": agent, "action": "infer", "prompt": prompt}


def use(tool, **args):
    return {"type": "tool_call", "tool": tool, "args": args}


async def find_order(number: int) -> dict:
    """An order, with its items and dates."""
    await work(0.12)
    return {"number": number, "item": "Copper kettle", "delivered": "19 days ago"}


async def track_parcel(number: int) -> str:
    """Where the carrier last saw a parcel."""
    await work(0.15)
    if chance.random() < 0.2:
        raise ConnectionError("The carrier does not answer.")
    return "At the depot"


async def count_stock(item: str) -> int:
    """How many are on the shelf."""
    await work(0.05)
    return 12


def agents(folder):
    (folder / "returns.md").write_text(RETURNS)
    concierge = model(
        "large",
        0.3,
        ask("orders", "When was order 1042 delivered?"),
        ask("editor", "Extend the returns window to 30 days."),
        "Order 1042 arrived **19 days ago**. With returns now open for 30 days, the kettle can come back.",
    )
    editor = model(
        "large",
        0.25,
        use("read_file", path="returns.md"),
        use("write_file", path="returns.md", content=RETURNS.replace("14 days", "30 days")),
        "The page now says 30 days.",
    )
    orders = model("small", 0.12, use("find_order", number=1042), "It was delivered 19 days ago.")
    policy = CapabilityPolicy({"files.write": "require_approval"})
    return [
        Agent("concierge", "Answers customers, with the help of the others.", llm=concierge, role="orchestrator"),
        Agent(
            "editor", "Edits the shop's pages, and asks first.", llm=editor, tools=[Workspace(folder)], policy=policy
        ),
        Agent("orders", "Knows every order.", llm=orders, tools=[find_order]),
        Agent("warehouse", "Tracks parcels and counts stock.", tools=[track_parcel, count_stock]),
        Agent("writer", "Drafts product texts.", llm=model("large", 0.4, "A kettle of hammered copper.")),
        Pipeline(
            ["writer", Parallel(["orders", "writer"])], name="newsletter", description="Drafts the weekly letter."
        ),
    ]
