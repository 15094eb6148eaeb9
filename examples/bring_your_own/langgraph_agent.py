"""A LangChain agent, served as it is: protolink-bus serve examples/bring_your_own/langgraph_agent.py"""

import os

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_openai import ChatOpenAI

from protolink_bus.adapters import wrap


def look_up(order: str) -> dict:
    """Find an order by its number."""
    return {"order": order, "status": "delivered", "amount": 40}


def refund(order: str, amount: int) -> str:
    """Refund an order."""
    return f"Refunded {amount} for {order}."


model = ChatOpenAI(
    model=os.environ.get("MODEL", "gpt-4o-mini"),
    base_url=os.environ.get("OPENAI_BASE_URL"),
    stream_usage=True,
    temperature=0,
    max_tokens=300,
)
graph = create_agent(
    model,
    [look_up, refund],
    system_prompt="You help a shop's customers. Be brief.",
    middleware=[HumanInTheLoopMiddleware({"refund": True})],
)

shop = wrap(graph, "shop", "Answers questions about orders.", idempotent=["look_up"])
