"""A coordinator plans a trip with an advisor, a weather agent and a hotel agent. A person approves the booking."""

import asyncio
import os
import sys
from typing import Annotated

from pydantic import Field

from protolink_bus import Agent, AgentClient, CapabilityPolicy, MockLLM, ProtolinkError, Run, Worker
from protolink_bus.errors import ToolError
from protolink_bus.flows import Pipeline

MODEL = os.environ.get("LLM_PROVIDER")
# Made-up data, in place of two outside services.
FORECASTS = {"Lisbon": "sunny, 24 °C", "Bergen": "rain, 11 °C", "Naxos": "windy, 26 °C"}
HOTELS = {"Lisbon": {"Casa Azul": 120}, "Bergen": {"Fjord Inn": 180}, "Naxos": {"Meltemi Rooms": 90}}
bookings = {}

weather = Agent("weather", "Gives forecasts.")
hotel = Agent("hotel", "Finds and books hotels.", policy=CapabilityPolicy({"hotel.book": "require_approval"}))


@weather.tool(idempotent=True)
def forecast(city: str) -> str:
    """The weather in a city for the coming week."""
    return FORECASTS.get(city, f"No forecast. There is one for {', '.join(FORECASTS)}.")


@hotel.tool(idempotent=True)
def search(city: str) -> dict[str, int]:
    """A city's hotels, with the price of a night in euros."""
    return HOTELS.get(city, {})


def quote(city: str, name: str, nights: int) -> str:
    if name not in search(city):
        raise ToolError(f"{city} has no hotel called {name}.")
    return f"{nights} nights at {name}, {city}, for {HOTELS[city][name] * nights} euros"


@hotel.tool(capabilities=["hotel.book"], preview=quote, idempotent=True)
def book(city: str, name: str, nights: Annotated[int, Field(ge=1)], run: Run) -> str:
    """Book a hotel."""
    return bookings.setdefault(run.idempotency_key, f"Booked {quote(city, name, nights)}.")


def call(agent, tool, **args):
    return {"type": "agent_call", "agent": agent, "action": "tool_call", "tool": tool, "args": args}


SCRIPT = [
    call("weather", "forecast", city="Lisbon"),
    call("hotel", "search", city="Lisbon"),
    call("hotel", "book", city="Lisbon", name="Casa Azul", nights=3),
    lambda messages: messages[-1].content.partition("\n")[2],  # what the hotel said, without its heading
]

advisor = Agent(
    "advisor",
    "Suggests where to go.",
    llm=MODEL or MockLLM(["Lisbon suits a short, warm city trip."]),
    system_prompt=f"Choose among {', '.join(HOTELS)}.",
    delegates=[],
)
coordinator = Agent(
    "coordinator",
    "Checks the weather at a destination, and books a hotel there.",
    llm=MODEL or MockLLM(SCRIPT),
    system_prompt="Check the forecast, search for a hotel, then book it. If the booking is denied, say so and stop.",
    delegates=[weather, hotel],
)
vacation = Pipeline([advisor, coordinator], name="vacation", description="Plans and books a vacation.")


def ask(request):
    print(f"Book {request.action.artifacts[0].parts[0].content}? [y/N]", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


async def main(wish):
    url = os.environ.get("NATS_URL", "memory://vacation")
    async with Worker(vacation, weather, hotel, url=url), AgentClient(url, approval_handler=ask) as client:
        print(await client.ask("vacation", wish))


if __name__ == "__main__":
    try:
        asyncio.run(main(" ".join(sys.argv[1:]) or "Three nights somewhere warm."))
    except ProtolinkError as error:
        sys.exit(str(error))
