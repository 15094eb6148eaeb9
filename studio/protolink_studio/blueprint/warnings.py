"""What is allowed in a blueprint, but probably not what its author meant."""

import re
from collections import Counter
from collections.abc import Iterator
from urllib.parse import urlsplit

from .kinds.llm import MOCK_MODEL
from .kinds.module import source_kind
from .model import BaseNode, LLMNode, ModuleNode, Node, RegistryNode, ToolNode
from .problems import Problem, locate
from .routes import wanted_key
from .validate import NO_NODES
from .wiring import WiredAgent, WiredFlow, Wiring

Notes = Iterator[tuple[str, str]]  # a config field, or "" for the whole node, and a message
_TUNING = {
    "agent": {"transport_options", "transport_config", "discovery_ttl", "registry_heartbeat_interval"},
    "registry": {"transport_options", "transport_config", "entry_ttl_seconds", "verbosity"},
}


def find_warnings(wiring: Wiring) -> list[Problem]:
    """Warnings block nothing."""
    document = wiring.blueprint.to_json()
    warnings = [
        locate(document, ("nodes", index, *(("config", field) if field else ())), message)
        for index, (name, node) in enumerate(wiring.nodes.items())
        for field, message in _notes(wiring, name, node)
    ]
    warnings += wiring.blueprint.dropped
    warnings += [] if wiring.nodes else [Problem(NO_NODES)]
    graphs = [flow for flow in wiring.flows.values() if flow.entry]
    transitions = {edge.id for flow in graphs for edge in wiring.edges_among(flow.members)}
    for index, edge in enumerate(wiring.blueprint.edges):
        between_agents = all(wiring.names[end] in wiring.agents for end in (edge.source, edge.target))
        if edge.id not in transitions and (edge.condition or between_agents):
            what = "has no effect" if between_agents else "its condition has no effect"
            warnings.append(locate(document, ("edges", index), f"{what} unless both ends are members of one graph"))
    return warnings


def _notes(wiring: Wiring, name: str, node: Node) -> Notes:
    for field, value in node.config.model_dump(include=_TUNING.get(node.kind, set()), exclude_defaults=True).items():
        detail = f" ({', '.join(value)})" if isinstance(value, dict) else ""
        yield field, f"{field}{detail} is not used: the bus has no such setting"
    if node.kind in ("llm", "tool", "module") and not wiring.neighbours(node, BaseNode):
        yield "", "is not attached to anything"
    if node.kind == "llm" and node.config.provider != "mock" and node.config.model == MOCK_MODEL:
        yield "model", f"{MOCK_MODEL} is the mock's model, not one of {node.config.provider}"
    if node.kind == "llm" and node.config.provider == "mock" and (script := node.config.advanced.sequential_responses):
        for field, reply in node.config.model_dump(include={"default_response"}, exclude_defaults=True).items():
            if reply not in script and {"type": "final", "content": reply} not in script:
                yield field, "never gives its Reply, since it has scripted replies under Advanced"
    if node.kind == "llm" and (profile := node.config.advanced.metrics_profile):
        unused = (
            [key for key in profile if key not in node.config.profile] if isinstance(profile, dict) else ["its value"]
        )
        if unused:
            yield "advanced", f"metrics_profile ({', '.join(unused)[:200]}) has no effect: only a window and prices do"
    if (node.kind == "agent" or node.kind == "registry") and node.config.credentials_env:
        agent = wiring.agents.get(name)
        if not (agent and agent.delegates and agent.gated):
            yield "credentials_env", "credentials_env is not used: it calls no agent here that asks for a token"
    if node.kind != "flow" and wiring.public.get(name, node.name) != node.name:
        yield "name", f"its name is taken or cannot be used, so it goes by {wiring.public[name]}"
    if node.kind == "module" and node.config.module_type == "knowledge":
        for source in node.config.sources:
            if source_kind(source) == "text" and re.fullmatch(r"\S*([/\\]\S*|\.\w{1,5})", source[:300]):
                yield "sources", f"{source[:100]!r} is no file or folder here, so it is taken as text"
    if node.kind in ("agent", "flow"):
        yield from _ignored(wiring.neighbours(node, RegistryNode)[1:], "only the first registry counts")
    if node.kind == "registry":
        yield from _ignored(wiring.neighbours(node, ModuleNode), "the bus stores the registry")
        if node.config.transport != "runtime":
            yield "url", "transport and url are not used: the registry is on the bus"
    if node.kind == "agent":
        yield from _agent_notes(wiring, wiring.agents[name])
    if node.kind == "flow":
        yield from _flow_notes(wiring, wiring.flows[name])


def _ignored(nodes: list[LLMNode] | list[ToolNode] | list[ModuleNode] | list[RegistryNode], why: str) -> Notes:
    if nodes:
        yield "", f"ignores {', '.join(node.label for node in nodes)}: {why}"


def _agent_notes(wiring: Wiring, agent: WiredAgent) -> Notes:
    node = agent.node
    if agent.llm is None:
        yield "", "has no model, so it takes tool calls but no prompts"
    used = {part.id for part in (*agent.tools, *agent.modules)}
    tools = [tool for tool in wiring.neighbours(node, ToolNode) if tool.id not in used]
    modules = [module for module in wiring.neighbours(node, ModuleNode) if module.id not in used]
    yield from _ignored(wiring.neighbours(node, LLMNode)[1:], "only the first model counts")
    yield from _ignored(tools, "of tools with one name, only the last counts")
    yield from _ignored(modules, "only the first module of that type counts")
    yield from _bridge_notes(agent)
    yield from _keyword_notes(wiring, agent)
    if agent.delegates and agent.gated and not node.config.credentials_env:
        gated = ", ".join(wiring.nodes[name].label for name in agent.gated)
        yield "credentials_env", f"cannot call {gated} without a token: give it a network transport and credentials_env"
    if agent.name in wiring.guarded and not agent.auth and node.config.transport != "runtime":
        yield "url", "asks its callers for no token, and may delegate to an agent that does"
    if node.config.retrieval == "required" and all(each.config.module_type != "knowledge" for each in agent.modules):
        yield "retrieval", "requires retrieval but has no knowledge, so it cannot start"


def _keyword_notes(wiring: Wiring, agent: WiredAgent) -> Notes:
    """A mock that several agents share may well tell them apart by their prompts."""
    llm, config = agent.llm, agent.node.config
    if not llm or llm.config.provider != "mock" or len(wiring.neighbours(llm, BaseNode)) > 1:
        return
    table = {} if llm.config.advanced.sequential_responses else llm.config.advanced.mock_responses or {}
    about = "" if config.override_system_prompt else f"{config.name} {config.description}"
    own = f"{about} {config.system_prompt}".casefold()
    found = next((key for key in table if key != "*" and key.casefold() in own), None)
    if found and len(table) > 1 and not (isinstance(table[found], dict) and "type" not in table[found]):
        yield "", f"has {llm.label}'s keyword {found[:40]!r} in its own prompt, so it matches whatever is asked"


def _bridge_notes(agent: WiredAgent) -> Notes:
    config, address = agent.node.config, urlsplit(agent.node.config.url)
    if config.transport == "runtime":
        if agent.auth:
            yield "", f"{agent.auth.label} guards its A2A bridge, on a free port; on the bus, NATS's permissions decide"
        return
    if not config.a2a:
        yield "transport", "speaks A2A at its address, in place of Protolink's own protocol"
    if address.path.strip("/") and not config.path:
        yield "url", "is served at /, since a path may hold only letters, digits and . _ ~ -"
    if not agent.auth and not re.fullmatch(r"localhost|::1|127(\.\d+){3}", address.hostname or ""):
        yield "url", "cannot start without an auth module, since its address is not loopback"


def _flow_notes(wiring: Wiring, flow: WiredFlow) -> Notes:
    def labels(names: list[str]) -> str:
        return ", ".join(wiring.nodes[name].label for name in dict.fromkeys(names))

    if not flow.members:
        yield "", "has no members: join an agent or a flow to it"
    for (key, name), link in zip(flow.routes.items(), wiring.member_edges(flow.node), strict=False):
        if key != wanted_key(*link):
            yield "", f"has the key {key} for {labels([name])}: a later route has the key {wanted_key(*link)}"
    if flow.routes and not any(flow.name in each.members for each in wiring.flows.values()):
        yield "", "has no step before it to choose a route: put it in a pipeline, after an agent"
    if flow.entry is None:
        return
    if flow.node.config.entry_node not in (None, flow.entry, wiring.nodes[flow.entry].id):
        yield "entry_node", f"its entry is not a member, so it starts at {labels([flow.entry])}"
    if unreached := [name for name in flow.members if name not in flow.transitions]:
        yield "", f"never reaches {labels(unreached)}"
    plain = Counter(wiring.names[edge.source] for edge in wiring.edges_among(flow.members) if not edge.condition)
    if forked := [name for name, count in plain.items() if count > 1]:
        yield "", f"follows only the last edge out of {labels(forked)}: put conditions on the others"
    if flow.trapped:
        yield "", "never ends: put a condition on an edge of its loop"
