"""An agent of the OpenAI Agents SDK, made durable by its last line.

OPENAI_API_KEY=... protolink-bus dev examples/bring_your_own/openai_agents_agent.py
"""

import os
import sys

from agents import Agent, OpenAIChatCompletionsModel, function_tool
from openai import AsyncOpenAI

from protolink_bus.adapters import wrap

if not os.environ.get("OPENAI_API_KEY"):
    sys.exit("Set OPENAI_API_KEY. For a local server, set it to anything, and set OPENAI_BASE_URL and MODEL.")

client = AsyncOpenAI()
model = OpenAIChatCompletionsModel(os.environ.get("MODEL", "gpt-4.1-mini"), client)


@function_tool
def lookup(order: str) -> str:
    """Say what an order cost, and where it is."""
    return f"Order {order} cost 40 euros, and was lost in the post."


@function_tool(needs_approval=True)
def refund(order: str, euros: int) -> str:
    """Pay an order back."""
    return f"{euros} euros are paid back for order {order}."


billing = Agent("Billing", instructions="Refund orders that were lost.", model=model, tools=[lookup, refund])
triage = Agent("Triage", instructions="Help briefly. Hand refunds to Billing.", model=model, handoffs=[billing])

shop = wrap(triage, "shop", "Answers questions about orders.", idempotent=["lookup"])
