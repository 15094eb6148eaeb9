"""Language models behind one interface."""

from protolink_bus.backoff import RetryPolicy
from protolink_bus.llm.base import LLM
from protolink_bus.llm.chat import AGENT_CALL, Attachment, ChatMessage, Reply, Request, ToolCall, ToolSpec
from protolink_bus.llm.errors import ContextOverflowError
from protolink_bus.llm.factory import PROVIDERS, create_llm
from protolink_bus.llm.mock import MockLLM
from protolink_bus.llm.parser import parse_reply
from protolink_bus.llm.providers.anthropic import AnthropicLLM
from protolink_bus.llm.providers.compatible import OpenAICompatibleLLM
from protolink_bus.llm.providers.llama_cpp import LlamaCppLLM
from protolink_bus.llm.providers.ollama import OllamaLLM
from protolink_bus.llm.providers.openai import OpenAILLM

__all__ = [
    "AGENT_CALL",
    "LLM",
    "PROVIDERS",
    "AnthropicLLM",
    "Attachment",
    "ChatMessage",
    "ContextOverflowError",
    "LlamaCppLLM",
    "MockLLM",
    "OllamaLLM",
    "OpenAICompatibleLLM",
    "OpenAILLM",
    "Reply",
    "Request",
    "RetryPolicy",
    "ToolCall",
    "ToolSpec",
    "create_llm",
    "parse_reply",
]
