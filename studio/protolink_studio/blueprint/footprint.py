"""What running a blueprint will touch, to be shown before somebody runs one that they did not write."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from .kinds.module import source_kind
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
        yield from _tool_uses(node.config.builtin if node.config.implementation == "builtin" else "")
    elif node.kind == "agent" and node.config.transport != "runtime":
        yield "host", _host(node.config.url), "listens on"
    for key, value in node.config.in_effect().items():
        if key.endswith("_env") and value:
            yield "environment", value, "reads"


def _tool_uses(builtin: str) -> Uses:
    if builtin == "fetch_url":
        yield "host", "any public web site", "contacts"
    if builtin == "web_search":
        yield "host", "en.wikipedia.org", "searches"
        yield "environment", "BRAVE_SEARCH_API_KEY", "reads"
        if os.environ.get("BRAVE_SEARCH_API_KEY"):
            yield "host", "api.search.brave.com", "searches"
        if instance := os.environ.get("SEARXNG_URL"):
            yield "host", _host(instance), "searches"


def _llm_uses(node: LLMNode) -> Uses:
    config = node.config
    home, moved_by, keys = _PROVIDERS.get(config.provider, ("", "", []))
    yield from (("environment", name, "reads") for name in config.header_variables.values())
    if config.provider == "llama.cpp-local":
        yield "file", config.model, "reads"
    if moved := os.environ.get(moved_by):
        home = _host(moved)
    if host := _host(config.url) if config.url else home:
        yield "host", host, "sends prompts to"
    if (config.provider, host) == ("ollama", "ollama.com"):
        home, keys = host, ["OLLAMA_API_KEY"]
    if host == home and not config.api_key_env:  # a provider's own key goes to no other host
        yield from (("environment", key, "reads") for key in keys)


def _module_uses(node: ModuleNode) -> Uses:
    config = node.config
    if config.file:
        yield "file", config.file, "writes"
    if config.implementation == "langsmith":
        yield "host", _host(os.environ.get("LANGSMITH_ENDPOINT") or "api.smith.langchain.com"), "sends traces to"
        if not config.api_key_env:
            yield "environment", "LANGSMITH_API_KEY", "reads"
    if config.implementation == "langfuse":
        host = config.host or os.environ.get("LANGFUSE_BASE_URL") or os.environ.get("LANGFUSE_HOST")
        yield "host", _host(host or "cloud.langfuse.com"), "sends traces to"
        for given, default in ((config.public_key_env, "PUBLIC"), (config.secret_key_env, "SECRET")):
            if not given:
                yield "environment", f"LANGFUSE_{default}_KEY", "reads"
    for source in config.sources if config.module_type == "knowledge" else []:
        if (kind := source_kind(source)) == "url":
            yield "host", _host(source.strip()), "downloads from"
        elif kind == "path":
            yield "file", source, "reads"


def _host(url: str) -> str:
    try:
        return urlsplit(url if "//" in url else f"//{url}").netloc.rpartition("@")[2]
    except ValueError:
        return url
