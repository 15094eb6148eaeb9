"""What the edges mean, worked out once for everything that reads a blueprint."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from graphlib import TopologicalSorter
from itertools import pairwise
from typing import TypeVar

from .model import AgentNode, Blueprint, Condition, Edge, FlowNode, LLMNode, ModuleNode, Node, RegistryNode, ToolNode
from .names import kept_names, slug, unique_names
from .routes import Link, ascii_keys, route_keys
from .transitions import joins_members, member_of, without_transitions

N = TypeVar("N")
REPEATABLE_MODULES = ("knowledge", "telemetry")


@dataclass(frozen=True)
class WiredAgent:
    """`modules` has all the knowledge and telemetry and the first of each other type. `peers` share its registry.

    Of those, `gated` ask it for a token, so it may call them only if it has `credentials_env`.
    """

    name: str
    node: AgentNode
    llm: LLMNode | None
    tools: tuple[ToolNode, ...]
    modules: tuple[ModuleNode, ...]
    registry: RegistryNode | None
    peers: tuple[str, ...]
    gated: tuple[str, ...]

    @property
    def auth(self) -> ModuleNode | None:
        return _first(each for each in self.modules if each.config.module_type == "auth")

    @property
    def delegates(self) -> bool:
        return bool(self.llm and self.registry) and self.node.config.capabilities.delegation is not False

    @property
    def callees(self) -> list[str]:
        """The agents of the blueprint that it may delegate to."""
        barred = () if self.node.config.credentials_env else self.gated
        return [name for name in self.peers if self.delegates and name not in barred]


@dataclass(frozen=True)
class Transition:
    """The way out of a graph member: the first case that holds, else `otherwise`, else the end."""

    cases: tuple[tuple[Condition, str], ...] = ()
    otherwise: str | None = None

    @property
    def targets(self) -> list[str]:
        return [target for _, target in self.cases] + ([self.otherwise] if self.otherwise else [])


@dataclass(frozen=True)
class WiredFlow:
    """Members are runtime names, in running order. `routes` are a router's, and `aliases` the other keys that it takes.

    `entry` and `transitions` are a graph's, and `transitions` has exactly the members that the entry leads to.
    """

    name: str
    node: FlowNode
    members: tuple[str, ...]
    routes: Mapping[str, str]
    aliases: Mapping[str, str]
    entry: str | None
    transitions: Mapping[str, Transition]

    @property
    def trapped(self) -> list[str]:
        """The members of a graph from which no way leads to its end."""
        trapped = dict(self.transitions)
        while free := [name for name, way in trapped.items() if not way.otherwise or {*way.targets} - {*trapped}]:
            for name in free:
                del trapped[name]
        return list(trapped)


class Wiring:
    """A blueprint, resolved. `names` maps node ids to runtime names, which key everything else.

    `flows` lists a nested flow before the flows that contain it. `public` has the names that others use for an agent,
    a flow, a tool or knowledge: its `name` as typed if that is usable and free, else its runtime name.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        names = list(unique_names(slug(node.name) or node.kind for node in blueprint.nodes))
        self.names = {node.id: name for node, name in zip(blueprint.nodes, names, strict=True)}
        self.nodes: dict[str, Node] = dict(zip(names, blueprint.nodes, strict=True))
        self._by_id: dict[str, Node] = {node.id: node for node in blueprint.nodes}
        self._lasting = without_transitions(blueprint.edges, self._by_id)
        self._links: dict[str, list[Link]] = {node.id: [] for node in blueprint.nodes}
        for edge in blueprint.edges:
            self._links[edge.source].append((edge, self.nodes[self.names[edge.target]]))
            self._links[edge.target].append((edge, self.nodes[self.names[edge.source]]))
        nodes = self.nodes.items()
        self.agents = {name: self._agent(name, node) for name, node in nodes if node.kind == "agent"}
        flows = {name: self._flow(name, node) for name, node in nodes if node.kind == "flow"}
        order = TopologicalSorter({name: flow.members for name, flow in flows.items()}).static_order()
        self.flows = {name: flows[name] for name in order if name in flows}

    @cached_property
    def public(self) -> dict[str, str]:
        def typed(wanted: Callable[[Node], bool]) -> dict[str, str]:
            return {name: node.name for name, node in self.nodes.items() if wanted(node)}

        agents = typed(lambda node: node.kind == "agent") | {name: name for name in self.flows}
        knowledge = typed(lambda node: node.kind == "module" and node.config.module_type == "knowledge")
        public = kept_names(agents, lambda name: name.isprintable() and len(name.encode()) <= 200)
        public |= kept_names(knowledge, lambda name: bool(re.fullmatch(r"[\w-]{1,100}", name)))
        # Tools of different agents may share a name, but not with those that the runtime adds.
        taken = {"agent_call", "agent_search", "<lambda>", *(f"search_{public[name]}" for name in knowledge)}
        tools = typed(lambda node: node.kind == "tool")
        spare = unique_names([*taken, *dict.fromkeys(tools.values()), *tools])
        # Labels that differ can give one name, as any two in another script do. The last tool keeps it.
        hidden = {
            self.names[tool.id]
            for agent in self.agents.values()
            for index, tool in enumerate(agent.tools)
            if any(later.name == tool.name for later in agent.tools[index + 1 :])
        }
        for (name, wanted), fallback in zip(tools.items(), [*spare][-len(tools) :], strict=False):
            usable = wanted.isprintable() and len(wanted) <= 128 and wanted not in taken and name not in hidden
            public[name] = wanted if usable else fallback
        return public

    @cached_property
    def guarded(self) -> set[str]:
        """The agents with authentication, and the agents and flows through which a caller could reach one."""
        calls = {name: agent.callees for name, agent in self.agents.items()}
        calls |= {name: [*flow.members] for name, flow in self.flows.items()}
        found = {name for name, agent in self.agents.items() if agent.auth}
        while more := {name for name, called in calls.items() if name not in found and not found.isdisjoint(called)}:
            found |= more
        return found

    def neighbours(self, node: Node, kind: type[N]) -> list[N]:
        """The nodes of one kind that are joined to `node`, once each, in the order of the edges."""
        return list({other.id: other for _, other in self._links[node.id] if isinstance(other, kind)}.values())

    def member_edges(self, flow: FlowNode) -> list[Link]:
        links = [(edge, member) for edge in self._lasting if (member := member_of(flow.id, edge, self._by_id))]
        return sorted(links, key=lambda link: (link[0].order, link[0].id))

    def edges_among(self, members: Iterable[str]) -> list[Edge]:
        """The transitions of a graph with these members."""
        ids = {self.nodes[name].id for name in members}
        return [edge for edge in self.blueprint.edges if joins_members(edge, ids, self._by_id)]

    def _agent(self, name: str, node: AgentNode) -> WiredAgent:
        modules: dict[tuple[str, str], ModuleNode] = {}
        for module in self.neighbours(node, ModuleNode):
            module_type = module.config.module_type
            modules.setdefault((module_type, module.id if module_type in REPEATABLE_MODULES else ""), module)
        tools = {(tool.name, tool.typed_name): tool for tool in self.neighbours(node, ToolNode)}
        registry = self._registry(node)
        peers = {
            self.names[other.id]: other
            for other in (self.neighbours(registry, AgentNode) if registry else [])
            if other is not node and other.config.advertise and self._registry(other) is registry
        }
        gated = tuple(name for name, other in peers.items() if self._asks_peers_for_a_token(other))
        llm = _first(self.neighbours(node, LLMNode))
        return WiredAgent(
            name, node, llm, tuple(tools.values()), tuple(modules.values()), registry, tuple(peers), gated
        )

    def _asks_peers_for_a_token(self, node: AgentNode) -> bool:
        """In the format, the runtime transport carries no token, and so asks for none."""
        types = (module.config.module_type for module in self.neighbours(node, ModuleNode))
        return node.config.transport != "runtime" and "auth" in types

    def _registry(self, node: Node) -> RegistryNode | None:
        return _first(self.neighbours(node, RegistryNode))

    def _flow(self, name: str, node: FlowNode) -> WiredFlow:
        links = self.member_edges(node)
        members = tuple(self.names[member.id] for _, member in links)
        routes, aliases, entry, transitions = {}, {}, None, {}
        if node.config.flow_type == "router":
            routes = dict(zip(route_keys(links), members, strict=True))
            aliases = {key: self.names[member.id] for key, member in ascii_keys(links).items()}
        if node.config.flow_type == "graph" and members:
            wanted = node.config.entry_node or ""
            entry = next((match for match in (self.names.get(wanted), wanted) if match in members), members[0])
            transitions = self._transitions(list(dict.fromkeys(members)), str(entry))
        return WiredFlow(name, node, members, routes, aliases, entry, transitions)

    def _transitions(self, members: list[str], entry: str) -> dict[str, Transition]:
        edges = self.edges_among(members)
        cases: dict[str, list[tuple[Condition, str]]] = {member: [] for member in members}
        for edge in sorted(edges, key=lambda edge: (edge.order, edge.id)):
            if edge.condition:
                cases[self.names[edge.source]].append((edge.condition, self.names[edge.target]))
        otherwise = {self.names[edge.source]: self.names[edge.target] for edge in edges if not edge.condition}
        if not edges:
            otherwise = dict(pairwise(members))
        reached: dict[str, Transition] = {}
        queue = [entry]
        for member in queue:
            if member not in reached:
                reached[member] = Transition(tuple(cases[member]), otherwise.get(member))
                queue += reached[member].targets
        return reached


def _first(items: Iterable[N]) -> N | None:
    return next(iter(items), None)
