"""A pydantic-ai agent, made durable: `protolink-bus serve examples/bring_your_own/pydantic_ai_agent.py`.

It needs OPENAI_API_KEY, and takes OPENAI_BASE_URL and MODEL.
"""

import os
import sys

from pydantic_ai import Agent

from protolink_bus.adapters import wrap

if not os.environ.get("OPENAI_API_KEY"):
    sys.exit("Set OPENAI_API_KEY. For a local server, set it to anything, and set OPENAI_BASE_URL and MODEL.")

agent = Agent(f"openai-chat:{os.environ.get('MODEL', 'gpt-5-mini')}", instructions="You help a shop's customers.")


@agent.tool_plain
def order_status(order: str) -> str:
    """Tell where an order is."""
    return f"Order {order} was delivered on Monday."


@agent.tool_plain(requires_approval=True)
def refund(order: str, cents: int) -> str:
    """Pay money back for an order."""
    return f"Paid back {cents} cents for order {order}."


shop = wrap(agent, "shop", "Helps with orders.", idempotent=["order_status"])
