"""What running a blueprint will touch, to be shown before somebody runs one that they did not write."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from .model import Blueprint, LLMNode, ModuleNode, Node

Resource = Literal["file", "host", "environment"]
Uses = Iterator[tuple[Resource, str, str]]

# Each provider's own host, the variable that can move it, and those that hold its key.
_PROVIDERS = {
    "openai": ("api.openai.com", "OPENAI_BASE_URL", ["OPENAI_API_KEY"]),
    "anthropic": ("api.anthropic.com", "ANTHROPIC_BASE_URL", ["ANTHROPIC_API_KEY"]),
    "gemini": ("generativelanguage.googleapis.com", "", ["GEMINI_API_KEY"]),
    "grok": ("api.x.ai", "", ["XAI_API_KEY"]),
    "deepseek": ("api.deepseek.com", "", ["DEEPSEEK_API_KEY"]),
    "huggingface": ("router.huggingface.co", "", ["HF_TOKEN", "HF_API_TOKEN"]),
    "ollama": ("localhost:11434", "OLLAMA_HOST", []),
    "lmstudio": ("localhost:1234", "", []),
    "vllm": ("localhost:8000", "", []),
    "llama.cpp-server": ("localhost:8080", "", []),
}
_NETWORK_TOOLS = {"fetch_url": "any public web site", "web_search": "a web search engine"}


@dataclass(frozen=True)
class Use:
    """One file, host or environment variable, how it is used, and the label of the node that uses it."""

    resource: Resource
    name: str
    how: str
    label: str


def footprint(blueprint: Blueprint) -> list[Use]:
    """Every node counts, attached or not. Whether a knowledge source is a file depends on the working directory."""
    return list(dict.fromkeys(Use(*use, node.label) for node in blueprint.nodes for use in _uses(node)))


def _uses(node: Node) -> Uses:
    if node.kind == "llm":
        yield from _llm_uses(node)
    elif node.kind == "module":
        yield from _module_uses(node)
    elif node.kind == "tool":
        if node.config.implementation == "builtin" and node.config.builtin in _NETWORK_TOOLS:
            yield "host", _NETWORK_TOOLS[node.config.builtin], "contacts"
    elif node.kind != "flow" and node.config.transport != "runtime":
        yield "host", _host(node.config.url), "listens on"
    for key, value in node.config.in_effect().items():
        if key.endswith("_env") and value:
            yield "environment", value, "reads"


def _llm_uses(node: LLMNode) -> Uses:
    config = node.config
    home, moved_by, keys = _PROVIDERS.get(config.provider, ("", "", []))
    if config.provider == "llama.cpp-local":
        yield "file", config.model, "reads"
    if moved := os.environ.get(moved_by):
        home = _host(moved)
    if host := _host(config.base_url) if config.base_url else home:
        yield "host", host, "sends prompts to"
    if host == home and not config.api_key_env:  # a provider's own key goes to no other host
        yield from (("environment", key, "reads") for key in keys)


def _module_uses(node: ModuleNode) -> Uses:
    config = node.config
    if config.file:
        yield "file", config.file, "writes"
    if config.implementation == "langsmith":
        yield "host", "api.smith.langchain.com", "sends traces to"
        if not config.api_key_env:
            yield "environment", "LANGSMITH_API_KEY", "reads"
    if config.implementation == "langfuse":
        yield "host", _host(config.host) if config.host else "cloud.langfuse.com", "sends traces to"
        for given, default in ((config.public_key_env, "PUBLIC"), (config.secret_key_env, "SECRET")):
            if not given:
                yield "environment", f"LANGFUSE_{default}_KEY", "reads"
    for source in config.sources if config.module_type == "knowledge" else []:
        if source.strip().lower().startswith(("http://", "https://")):
            yield "host", _host(source.strip()), "downloads from"
        elif os.path.exists(os.path.expanduser(source)):
            yield "file", source, "reads"


def _host(url: str) -> str:
    try:
        return urlsplit(url if "//" in url else f"//{url}").netloc.rpartition("@")[2]
    except ValueError:
        return url
