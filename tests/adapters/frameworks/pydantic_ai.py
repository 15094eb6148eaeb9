"""pydantic-ai, on its OpenAI client."""

from openai import AsyncOpenAI
from pydantic_ai import Agent, DeferredToolRequests, Tool
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import protolink_bus.adapters.pydantic_ai  # noqa: F401 (so that workers are forked with it)

# The client imports its resources at their first use, which would take each worker a second.
AsyncOpenAI(api_key="none").chat.completions  # noqa: B018

STATUS_ERROR = "ModelRequestRejectedError"


def model_at(url, name="scripted"):
    client = AsyncOpenAI(base_url=url, api_key="none", max_retries=0)
    return OpenAIChatModel(name, provider=OpenAIProvider(openai_client=client))


def build(url, tools, needs_approval=()):
    tools = [Tool(each, requires_approval=each.__name__ in needs_approval) for each in tools]
    return Agent(model_at(url), instructions="Serve.", tools=tools, output_type=[str, DeferredToolRequests])
