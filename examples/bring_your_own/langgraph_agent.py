"""A LangChain agent, served as it is: protolink-bus serve examples/bring_your_own/langgraph_agent.py"""

import os
import sys

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_openai import ChatOpenAI

from protolink_bus.adapters import wrap

if not os.environ.get("OPENAI_API_KEY"):
    sys.exit("Set OPENAI_API_KEY. For a local server, set it to anything, and set OPENAI_BASE_URL and MODEL.")


def get_weather(city: str) -> str:
    """Get the weather for a city."""
    return "sunny"


def book_hotel(city: str, nights: int) -> str:
    """Book a hotel."""
    return f"Booked {nights} nights in {city}."


model = ChatOpenAI(
    model=os.environ.get("MODEL", "gpt-4o-mini"),
    base_url=os.environ.get("OPENAI_BASE_URL"),
    stream_usage=True,
    temperature=0,
    max_tokens=300,
)
graph = create_agent(
    model,
    [get_weather, book_hotel],
    system_prompt="You are a helpful assistant.",
    middleware=[HumanInTheLoopMiddleware({"book_hotel": True})],
)

travel = wrap(graph, "travel", "Plans trips.", idempotent=["get_weather"])
