"""The official clients, as the tests of the doors use them."""

import ssl
from contextlib import asynccontextmanager

import httpx2
import mcp
import openai
from mcp.client.streamable_http import streamable_http_client
from mcp.types import ElicitResult

KEYS = {"ann": "a" * 16, "bob": "b" * 16}
SIGN_IN = {"api_keys": KEYS, "approvers": ["key:ann"]}
_HTTP = {"trust_env": False, "verify": ssl.create_default_context()}  # making one for each client stalls the loop


@asynccontextmanager
async def mcp_client(address, who="ann", headers=None, **options):
    async with (
        httpx2.AsyncClient(headers=headers or {"X-API-Key": KEYS[who]}, **_HTTP, timeout=60) as http,
        mcp.Client(streamable_http_client(f"{address}/mcp", http_client=http), **options) as client,
    ):
        yield client


def filling(action="accept", **content):
    """An elicitation callback, which keeps the forms that it is shown."""

    async def fill(context, params):
        fill.forms.append(params)
        return ElicitResult(action=action, content=content or None)

    fill.forms = []
    return fill


def openai_client(address, who="ann", **options):
    http = httpx2.AsyncClient(**_HTTP)
    return openai.AsyncOpenAI(base_url=f"{address}/v1", api_key=KEYS.get(who, who), http_client=http, **options)


class Chat:
    """A chat window: it sends all of its history each time, and an error adds no reply to that."""

    def __init__(self, client, model, stream=False):
        self.client, self.model, self.stream, self.messages = client, model, stream, []

    async def say(self, text, **options):
        self.messages.append({"role": "user", "content": text})
        return await self.again(**options)

    async def again(self, **options):
        asked = {"model": self.model, "messages": self.messages, "stream": self.stream}
        reply = await self.client.chat.completions.create(**asked, **options)
        if self.stream:
            chunks = [each.choices[0] async for each in reply]
            assert chunks[-1].finish_reason == "stop"
            text = "".join(each.delta.content or "" for each in chunks)
        else:
            text = reply.choices[0].message.content
        self.messages.append({"role": "assistant", "content": text})
        return text
