"""Models by name."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

from protolink_bus.errors import UsageError, suggest
from protolink_bus.llm.base import LLM
from protolink_bus.llm.mock import MockLLM, ScriptedReply
from protolink_bus.llm.providers.anthropic import AnthropicLLM
from protolink_bus.llm.providers.compatible import DIALECTS, OpenAICompatibleLLM
from protolink_bus.llm.providers.llama_cpp import LlamaCppLLM
from protolink_bus.llm.providers.ollama import OllamaLLM
from protolink_bus.llm.providers.openai import OpenAILLM
from protolink_bus.llm.providers.remote import RemoteOptions

PROVIDERS: dict[str, Callable[..., LLM]] = {
    "mock": MockLLM,
    "openai": OpenAILLM,
    "anthropic": AnthropicLLM,
    "ollama": OllamaLLM,
    "llama.cpp-local": LlamaCppLLM,
    **{name: partial(OpenAICompatibleLLM, provider=name) for name in DIALECTS},
}
"""The providers that `create_llm` knows. Add your own under a lower-case name."""


class ProviderOptions(RemoteOptions, total=False):
    """What any of the built-in providers takes."""

    load_params: dict[str, Any] | None
    replies: Sequence[ScriptedReply] | ScriptedReply
    default_response: ScriptedReply
    mock_responses: Mapping[str, ScriptedReply] | None
    sequential_responses: Sequence[ScriptedReply] | None


def create_llm(provider: str, model: str | None = None, **options: Unpack[ProviderOptions]) -> LLM:
    """Create a model: `create_llm("ollama", model="gemma3")`, or `create_llm("ollama:gemma3")`.

    An option whose value is None is left unset.
    """
    name, _, named_model = (part.strip() for part in provider.partition(":"))
    if name.lower() not in PROVIDERS:
        raise UsageError(f"There is no model provider {name!r}.{suggest(name, PROVIDERS)}")
    if model and named_model and model != named_model:
        raise UsageError(f"Two models were named: {named_model!r} and {model!r}.")
    given = {key: value for key, value in options.items() if value is not None}
    return PROVIDERS[name.lower()](model=model or named_model or None, **given)
