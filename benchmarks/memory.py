"""Tokens streamed to another process, and the bytes that a conversation stores. Run `python -m benchmarks.memory`."""

import asyncio
import statistics
import time

import nats

from benchmarks.harness import server, worker
from protolink_bus import Agent, AgentClient, MockLLM, RunContext
from protolink_bus.llm import LLM, ChatMessage, Reply

TOKENS, ROUNDS = 10_000, 7


class Fast(LLM):
    """It starts a moment late, so that the reader is listening. Its prompt says whether it yields between tokens."""

    async def generate(self, request, on_token):
        await asyncio.sleep(0.2)
        tokens = [f"{time.time():.6f} ", *["word "] * (TOKENS - 1)]
        for token in tokens:
            on_token(token)
            if request.messages[-1].content == "yielding":
                await asyncio.sleep(0)
        return Reply(ChatMessage("assistant", "".join(tokens)))


talker = Agent("talker", llm=Fast(), delegates=[])
chat = Agent("chat", llm=MockLLM("An answer of some length. " * 20), delegates=[])


async def stream(client, mode):
    """Tokens a second, from the model's first to the reader's last, and the number of events that carried them."""
    pieces, last = [], 0
    async for event in client.events(await client.submit("talker", mode)):
        if event.type == "llm.stream":
            pieces.append(event.payload["text"])
            last = time.time()
    tokens = "".join(pieces).split()
    if len(tokens) != TOKENS:
        raise RuntimeError(f"{len(tokens)} of {TOKENS} tokens arrived")
    return TOKENS / (last - float(tokens[0])), len(pieces)


async def stored_bytes(url):
    """All that JetStream holds, by the server's own count."""
    connection = await nats.connect(url)
    try:
        return (await connection.jetstream().account_info()).storage
    finally:
        await connection.close()


async def main():
    with server() as bus, worker(bus.url, "benchmarks.memory:talker", "benchmarks.memory:chat"):
        async with AgentClient(bus.url) as client:
            for mode in "at once", "yielding":
                rates, events = zip(*[await stream(client, mode) for _ in range(ROUNDS)], strict=True)
                middle = f"{statistics.median(rates):,.0f} tokens/s in {statistics.median(events)} events"
                print(f"{TOKENS:,} tokens, {mode}: {middle} (median of {ROUNDS}; slowest {min(rates):,.0f})")

            empty, sizes = await stored_bytes(bus.url), []
            for turn in range(1, 201):
                began = time.perf_counter()
                await client.ask("chat", f"Question {turn}. " * 20, context=RunContext(session_id="long"))
                if turn % 100 == 0:
                    took = time.perf_counter() - began
                    sizes.append(await stored_bytes(bus.url) - empty)
                    print(f"{turn} turns: {sizes[-1]:,} bytes with the journals; the last took {took * 1000:.0f} ms")
            print(f"200 turns store {sizes[1] / sizes[0]:.2f} times the bytes of 100")


if __name__ == "__main__":
    asyncio.run(main())
