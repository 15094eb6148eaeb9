"""Total each agent's model calls, tool calls and tokens from the mesh's stored events."""

import asyncio
import json
import os
import sys
from collections import Counter
from pathlib import Path

from protolink_bus import Agent, AgentClient, MockLLM, ProtolinkError, Worker
from protolink_bus.flows import Parallel, Pipeline


def spent(event):
    if event.payload.get("reused"):  # a retry took it from the earlier task
        return {}
    is_stopped = event.type in ("llm.call.failed", "action.canceled") and "usage" in event.payload
    if event.type == "llm.call.completed" or is_stopped:
        reply = event.payload.get("usage") or event.payload["result"]
        return {"llm_calls": 1, **{name: reply.get(name, 0) for name in ("input_tokens", "output_tokens")}}
    return {"tool_calls": 1} if event.type == "action.started" and event.payload["kind"] == "tool.call" else {}


async def update(client, book):
    """Add the events that came after the book's cursor."""
    async for event in client.stored_events(after=book["cursor"], follow=False):
        if amounts := spent(event):
            total = Counter(book["totals"].get(event.agent_name))
            total.update(amounts)
            book["totals"][event.agent_name] = dict(total)
        book["cursor"] = event.cursor
    return book


async def of_the_mesh(file):
    book = json.loads(file.read_text()) if file.exists() else {"cursor": None, "totals": {}}
    async with AgentClient() as client:
        await update(client, book)
    # The totals and the cursor are saved as one, so no crash can count an event twice.
    draft = file.with_name(f"{file.name}.new")
    draft.write_text(json.dumps(book))
    draft.replace(file)
    return book


async def of_a_sample():
    model, url = os.environ.get("LLM_PROVIDER"), "memory://usage"
    poet, critic = (
        Agent(name, llm=model or MockLLM(["Rain on the roof."]), delegates=[]) for name in ("poet", "critic")
    )
    async with Worker(Pipeline([poet, Parallel([critic, critic])], name="poem"), url=url), AgentClient(url) as client:
        await client.ask("poem", "One line about rain.")
        return await update(client, {"cursor": None, "totals": {}})


if __name__ == "__main__":
    try:
        book = asyncio.run(of_the_mesh(Path(sys.argv[1])) if sys.argv[1:] else of_a_sample())
        for agent, total in sorted(book["totals"].items()):
            print(agent, *(f"{name}={amount}" for name, amount in total.items()))
    except (ProtolinkError, OSError) as error:
        sys.exit(str(error))
