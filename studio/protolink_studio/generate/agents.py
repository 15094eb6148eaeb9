"""Agents, with their models, tools, storage, policies and knowledge."""

import json
from collections.abc import Iterator
from typing import Any

from ..blueprint.kinds import LLMConfig
from ..blueprint.kinds.module import source_kind
from ..blueprint.model import LLMNode, ModuleNode, ToolNode
from ..blueprint.wiring import WiredAgent
from .python import Call, Code, docstring, statement
from .scope import Scope

_PARTS = ("storage", "policy", "knowledge")
_CARD = {"role", "version", "tags", "input_formats", "output_formats", "expose_chat"}


def write_agents(scope: Scope) -> Iterator[str]:
    """A block for each agent, which begins with those of its parts that no earlier one has."""
    written: set[str] = set()
    for agent in scope.wiring.agents.values():
        parts: list[LLMNode | ToolNode | ModuleNode] = [agent.llm] if agent.llm else []
        parts += [each for each in agent.tools if each.config.implementation == "custom"]
        parts += [each for each in agent.modules if each.config.module_type in _PARTS]
        lines = [statement(f"{scope.variable(p)} = ", _part(scope, p)) for p in parts if p.id not in written]
        written |= {each.id for each in parts}
        yield "\n".join([*lines, statement(f"{scope.variable(agent.name)} = ", _agent(scope, agent))])


def _agent(scope: Scope, agent: WiredAgent) -> Call:
    config = agent.node.config

    def modules(module_type: str) -> list[Code]:
        return [scope.variable(each) for each in agent.modules if each.config.module_type == module_type]

    tools = [
        scope.use(each.config.builtin) if each.config.implementation == "builtin" else scope.variable(each)
        for each in agent.tools
    ]
    # The bus is the registry, so whoever joins it later can be called, but not the rest of this blueprint.
    wiring, known = scope.wiring, {agent.name, *agent.callees}
    strangers = [wiring.public[each] for each in (*wiring.agents, *wiring.flows) if each not in known]
    return scope.call(
        "Agent",
        scope.public(agent.node),
        config.description,
        llm=agent.llm and scope.variable(agent.llm),
        system_prompt=config.system_prompt or None,
        override_system_prompt=config.override_system_prompt or None,
        tools=tools or None,
        delegates=[] if agent.llm and not agent.delegates else None,
        never_calls=strangers if agent.delegates and strangers else None,
        knowledge=modules("knowledge") or None,
        **config.model_dump(include={"retrieval", "skills"}, exclude_defaults=True),
        storage=next(iter(modules("storage")), None),
        remember=False if agent.llm and "conversation" not in config.state else None,
        policy=next(iter(modules("policy")), None),
        max_concurrency=config.capabilities.max_concurrency,
        advertised=None if config.advertise else False,
        **scope.guard(agent.name),
        **config.model_dump(include=_CARD, exclude_defaults=True),
        capabilities=config.capabilities.model_dump(exclude_none=True) or None,
        metadata={key: value for key, value in _extras(agent) if value} or None,
    )


def _extras(agent: WiredAgent) -> Iterator[tuple[str, Any]]:
    yield "security_schemes", agent.node.config.security_schemes
    yield "interfaces", [each.model_dump(exclude_none=True) for each in agent.node.config.interfaces]


def _part(scope: Scope, node: LLMNode | ToolNode | ModuleNode) -> Call:
    if node.kind == "llm":
        return _model(scope, node.config)
    return _tool(scope, node) if node.kind == "tool" else _module(scope, node)


def _model(scope: Scope, config: LLMConfig) -> Call:
    common = {
        "model": config.model or None,
        "model_params": config.params or None,
        **config.profile,
        **config.model_dump(include={"max_parse_failures", "metrics_enabled"}, exclude_defaults=True),
    }
    if config.provider == "mock":
        replies, table = config.advanced.sequential_responses, config.advanced.mock_responses
        if replies:  # the last one repeats, so nothing else is ever looked at
            return scope.call("MockLLM", [_reply(each) for each in replies], **common)
        table = table and {key: _reply(each) for key, each in table.items()}
        return scope.call("MockLLM", default_response=config.default_response, mock_responses=table or None, **common)
    headers: dict[str, Any] = {key: value for key, value in config.headers.items() if not key.endswith("_env")}
    headers |= {key: scope.secret(variable) for key, variable in config.header_variables.items()}
    return scope.call(
        "create_llm",
        config.provider,
        **common,
        base_url=config.url,
        api_key=scope.secret(config.api_key_env),
        headers=headers or None,
        supports_tool_calling=config.in_effect().get("supports_tool_calling"),
    )


def _reply(entry: Any) -> Any:
    return entry if isinstance(entry, str | dict | list) else json.dumps(entry)


def _tool(scope: Scope, node: ToolNode) -> Call:
    config, name = node.config, scope.public(node)
    function = scope.fresh(scope.wiring.names[node.id] + "_tool")
    result = {"ok": True, "tool": name, "input": Code("arguments"), "message": config.response_template}
    lines = [f"def {function}(**arguments: Any) -> dict[str, Any]:"]
    if len(lines[0]) > 88:
        lines = [f"def {function}(\n    **arguments: Any,\n) -> dict[str, Any]:"]
    lines += [docstring(config.description, 1)] if config.description.strip() else []
    lines += [
        "    # TODO: write this tool. So far it does nothing, and gives a placeholder.",
        statement("return ", result),
    ]
    scope.functions.append("\n".join(lines))
    scope.use("Any")
    return scope.call(
        "Tool",
        function,
        name=name,
        description=config.description,
        input_schema=config.input_schema or {"type": "object"},
        output_schema=config.output_schema if config.output_schema != {"type": "object"} else None,
        capabilities=config.capabilities or None,
        tags=config.tags or None,
        examples=[*config.examples, *([config.args] if config.args else [])] or None,
    )


def _module(scope: Scope, node: ModuleNode) -> Call:
    config = node.config
    if config.module_type == "policy":
        return scope.call("CapabilityPolicy", config.rules, default_effect=config.default_effect)
    if config.module_type == "storage" and config.file:
        return scope.call("SQLiteStorage", config.file, table_name=config.table_name, namespace=config.namespace)
    if config.module_type == "storage":
        return scope.call("MemoryStorage", namespace=config.namespace, ttl=config.ttl)
    sources = [
        {"url": each.strip(), "path": each}.get(source_kind(each)) or scope.call("Text", each)
        for each in config.sources
        if each.strip()
    ]
    return scope.call(
        "Knowledge",
        sources,
        name=scope.public(node),
        description=config.description or None,
        path=config.file,
        namespace=config.file and config.namespace,
        **config.model_dump(include={"default_k", "context_max_chars"}, exclude_defaults=True),
    )
