"""LangChain's `create_agent`, on ChatOpenAI."""

import os

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_openai import ChatOpenAI

STATUS_ERROR = "OpenAIInvalidRequestError"

os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"


def chat_model(url, **options):
    return ChatOpenAI(model="scripted", base_url=url, api_key="sk-not-a-real-key", max_retries=0, **options)


def build(url, tools, needs_approval=()):
    middleware = [HumanInTheLoopMiddleware(dict.fromkeys(needs_approval, True))]
    return create_agent(chat_model(url), tools, middleware=middleware)
