"""Hooks, models and a search of all that the bus has carried."""

import json
from contextlib import asynccontextmanager

from protolink_bus import Agent, Middleware, MockLLM
from protolink_bus.errors import ModelError, RejectedError
from protolink_bus.llm import LLM, ChatMessage, Reply, RetryPolicy

CARD = "4111-1111"


def hide(value):
    """Not idempotent, so that a second pass shows."""
    return json.loads(json.dumps(value).replace("#", "##").replace(CARD, "#"))


class Redact(Middleware):
    def after_model(self, reply, run):
        reply.message.content = hide(reply.message.content)
        return reply

    async def after_tool(self, name, result, run):
        return hide(result)


def hooks(**functions):
    return [type("Guard", (Middleware,), {name: staticmethod(each) for name, each in functions.items()})()]


def raising(error):
    def hook(*_):
        raise error

    return hook


def failure(status, **options):
    error = ModelError(f"status {status}", retryable=status in (429, 500, 503), **options)
    error.status = status
    return error


class Model(LLM):
    """Gives its replies in turn, and then the last again. Each is an error, a text or a message."""

    def __init__(self, name, *replies, **options):
        super().__init__(name, **options)
        self.replies, self.requests = replies, []

    async def generate(self, request, on_token):
        self.requests.append(request)
        reply = self.replies[min(len(self.requests), len(self.replies)) - 1]
        reply = reply(request) if callable(reply) else reply
        if isinstance(reply, Exception):
            raise reply
        message = ChatMessage("assistant", reply) if isinstance(reply, str) else reply
        for letter in message.content if on_token else ():
            on_token(letter)
        return Reply(message, 10, 5)


def eventful(name="desk"):
    """Its task falls back, retries a tool, has a result redacted, skips a model that is held back, and is rejected."""

    def no_answers(reply, run):
        if not reply.message.tool_calls:
            raise RejectedError("No.")
        return reply

    backup, errors = (
        MockLLM([{"type": "tool_call", "tool": "look", "args": {}}, "ok"], model="small"),
        [OSError("Busy.")],
    )
    llm = [Model("big", failure(429, retry_after=20)), backup]
    agent = Agent(name, llm=llm, middleware=[Redact(), *hooks(after_model=no_answers)])

    @agent.tool(idempotent=True, retry=RetryPolicy(initial_delay=0))
    def look() -> str:
        if errors:
            raise errors.pop()
        return CARD

    return agent


async def stored_bytes(client):
    """Every message of every stream of the mesh."""
    subjects, bus = client.mesh.subjects, client.mesh.bus
    streams = [getattr(subjects, name) for name in dir(subjects) if name.endswith("_stream")]
    return b"\n".join([each.data for stream in streams async for each in bus.scan(stream, ">")])


@asynccontextmanager
async def never_carried(client, marker=CARD):
    """Fails if any message that is published meanwhile, or is stored at the end, has the marker."""
    heard, bus = [], client.mesh.bus
    stop = await bus.subscribe(f"{client.mesh.subjects.prefix}.>", lambda _, body, __: heard.append(body))
    await bus.confirm(f"{client.mesh.subjects.prefix}.>")
    yield heard
    stored = await stored_bytes(client)
    stop()
    assert b"task.status" in stored and any(b"task.status" in each for each in heard)
    assert marker.encode() not in stored
    assert [each for each in heard if marker.encode() in each] == []


def tokens(heard):
    events = [json.loads(each) for each in heard if b'"llm.stream"' in each]
    return "".join(each["payload"]["text"] for each in events)
