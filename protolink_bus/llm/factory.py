"""Models by name."""

from typing import Any

from protolink_bus.errors import UsageError, suggest
from protolink_bus.llm.base import LLM
from protolink_bus.llm.mock import MockLLM

PROVIDERS = {"mock": MockLLM}


def create_llm(provider: str, model: str | None = None, **options: Any) -> LLM:
    """`create_llm("ollama", model="gemma3")`, or `create_llm("ollama:gemma3")`."""
    name, _, named_model = provider.strip().partition(":")
    if name.lower() not in PROVIDERS:
        raise UsageError(f"There is no model provider {name!r}.{suggest(name, PROVIDERS)}")
    if model and named_model and model != named_model:
        raise UsageError(f"Two models were named: {named_model!r} and {model!r}.")
    return PROVIDERS[name.lower()](model=model or named_model or None, **options)
