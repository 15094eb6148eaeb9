"""A stand-in for a model's server, and the job that it sets: a tool loop with streamed replies and a growing history.

It speaks chat completions and answers at once. It calls `lookup` five times, each after 40 tokens of text, and then
answers in 200 tokens. Each result is 2 kB.

usage: python -m benchmarks.stand_in PORT
"""

import json
import sys
from contextlib import contextmanager

import uvloop
from aiohttp import web

from benchmarks.harness import process
from benchmarks.peers import forever, free_port

CALLS, TOKEN, TOKENS_BEFORE_A_CALL, TOKENS_OF_THE_ANSWER = 5, "tok ", 40, 200
INSTRUCTIONS = "You look things up. " * 100
RECORD = "word " * 400
ANSWER = TOKEN * TOKENS_OF_THE_ANSWER
STREAMED = TOKEN * TOKENS_BEFORE_A_CALL * CALLS + ANSWER
"""All the text of one task."""


async def lookup(key: str) -> str:
    """Look a key up."""
    return RECORD


@contextmanager
def stand_in():
    """The base URL of one in a process of its own, so that its CPU need not be counted."""
    port = free_port()
    with process("-m", "benchmarks.stand_in", str(port)):
        yield f"http://127.0.0.1:{port}/v1"


def _reply(number):
    """The whole body of the reply that follows so many results."""
    is_last = number == CALLS
    deltas = [{"role": "assistant", "content": ""}]
    deltas += [{"content": TOKEN}] * (TOKENS_OF_THE_ANSWER if is_last else TOKENS_BEFORE_A_CALL)
    if not is_last:
        call = {"id": f"call{number}", "type": "function", "function": {"name": "lookup", "arguments": ""}}
        pieces = [{"function": {"arguments": each}} for each in ('{"key', '":"', str(number), '"}')]
        deltas += [{"tool_calls": [{"index": 0, **each}]} for each in (call, *pieces)]
    choices = [{"delta": each, "finish_reason": None} for each in deltas]
    choices.append({"delta": {}, "finish_reason": "stop" if is_last else "tool_calls"})
    chunks = [{"choices": [{"index": 0, **each}]} for each in choices]
    chunks.append({"choices": [], "usage": {"prompt_tokens": 900, "completion_tokens": 50, "total_tokens": 950}})
    head = {"id": f"r{number}", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    return "".join(f"data: {each}\n\n" for each in (*(json.dumps(head | each) for each in chunks), "[DONE]")).encode()


async def _serve(port):
    replies, result = [_reply(number) for number in range(CALLS + 1)], RECORD.strip().encode()

    async def complete(request):
        return web.Response(body=replies[(await request.read()).count(result)], content_type="text/event-stream")

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=1024).start()
    await forever()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
