"""The OpenAI Agents SDK, on its Chat Completions model."""

from importlib import import_module

from agents import Agent, OpenAIChatCompletionsModel, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

STATUS_ERROR = "BadRequestError"

set_tracing_disabled(True)

# Workers are forked after this, so that none spends its short lease on the imports that a first call makes.
for module in "openai.resources.chat", "openai.resources.responses", "protolink_bus.adapters.openai_agents":
    import_module(module)


def client_of(url):
    return AsyncOpenAI(base_url=url, api_key="sk-not-for-events", max_retries=0)


def model_at(url):
    return OpenAIChatCompletionsModel("scripted", client_of(url))


def build(url, tools, needs_approval=()):
    tools = [function_tool(each, needs_approval=each.__name__ in needs_approval) for each in tools]
    return Agent("Shop", instructions="Take orders.", model=model_at(url), tools=tools)
