"""Nodes and edges, with loops."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self, Unpack

from protolink_bus.agent_options import GraphOptions
from protolink_bus.data.ids import check_name
from protolink_bus.data.task import Task
from protolink_bus.data.values import as_text, to_json
from protolink_bus.errors import UsageError, suggest
from protolink_bus.flows.flow import Flow
from protolink_bus.flows.guidance import Cards, for_reader, listing, look_ahead
from protolink_bus.flows.mermaid import JUNCTION, Drawing, Figure
from protolink_bus.flows.step import Member, NodeOptions, Step
from protolink_bus.flows.visit import Output, Visit
from protolink_bus.options import check_count

END = "__END__"
"""The target of an edge that ends a `Graph`."""


class _Edge(NamedTuple):
    targets: dict[str, str]
    """By key, as text: a recorded key comes back as JSON."""
    condition: Callable[[Task], Any] | None = None


_OUT = _Edge({"": END})


class Graph(Flow):
    """Goes from node to node until `END`, or a node with no edge. It starts at the first node unless told otherwise.

    It fails rather than make more than `max_iterations` visits in all, or `max_node_visits` to one node.
    """

    def __init__(
        self, *, max_iterations: int = 50, max_node_visits: int | None = None, **options: Unpack[GraphOptions]
    ) -> None:
        super().__init__(**options)
        self.max_iterations = check_count("max_iterations", max_iterations)
        self.max_node_visits = None if max_node_visits is None else check_count("max_node_visits", max_node_visits)
        self.nodes: dict[str, Step] = {}
        self._edges: dict[str, _Edge] = {}
        self._entry = ""

    def add_node(self, name: str, member: Member | None = None, **options: Unpack[NodeOptions]) -> Self:
        """With no `member`, it is the agent of that name. The options are `Step`'s."""
        check_name("A node's name", name)
        if name in self.nodes or name == END:
            raise UsageError(f"{self!r} has a node named {name!r} already.")
        self.nodes[name] = Step.of(name if member is None else member, **options)
        self._entry = self._entry or name
        return self

    def add_edge(self, source: str, target: str) -> Self:
        """Always go to `target` after `source`. The target may be `END`."""
        return self._add(source, _Edge({"": target}))

    def add_conditional_edge(
        self, source: str, condition: Callable[[Task], Any], path_map: Mapping[Any, str] | Iterable[str]
    ) -> Self:
        """`condition(task)` gives a key of `path_map`, which may also be just a list of the nodes that it can name."""
        if not callable(condition) or isinstance(path_map, str) or not isinstance(path_map, Iterable) or not path_map:
            raise UsageError(f"A conditional edge from {source!r} takes a function, and a dict of nodes by key.")
        paths = path_map.items() if isinstance(path_map, Mapping) else ((each, each) for each in path_map)
        return self._add(source, _Edge({as_text(to_json(key, "A key")): node for key, node in paths}, condition))

    def _add(self, source: str, edge: _Edge) -> Self:
        for name in source, *edge.targets.values():
            check_name("A node's name", name)
        if source in self._edges:
            raise UsageError(f"The node {source!r} has an edge already. To take several at once, use a Parallel.")
        self._edges[source] = edge
        return self

    def set_entry_point(self, name: str) -> Self:
        """Name the node that runs first."""
        check_name("A node's name", name)
        self._entry = name
        return self

    def _steps(self) -> Iterable[Step]:
        return self.nodes.values()

    def _check(self) -> None:
        super()._check()
        ahead = {name: list(self._edges.get(name, _OUT).targets.values()) for name in [*self.nodes, *self._edges]}
        behind = defaultdict(list)
        for source, targets in ahead.items():
            for target in targets:
                behind[target].append(source)
        for name in self._entry, *ahead, *(each for each in behind if each != END):
            if name not in self.nodes:
                raise UsageError(f"{self!r} has no node {name!r}.{suggest(name, [*self.nodes, END])}")
        for problem, reached in (
            (f"no way from its entry {self._entry!r} to", _reach(self._entry, ahead)),
            ("no way out from", _reach(END, behind)),
        ):
            if missed := [name for name in self.nodes if name not in reached]:
                raise UsageError(f"{self!r} has {problem} {', '.join(map(repr, missed[:10]))}.")

    async def _walk(self, visit: Visit) -> Output:
        name = self._entry
        visits: Counter[str] = Counter()
        for index in range(self.max_iterations):
            visits[name] += 1
            if self.max_node_visits and visits[name] > self.max_node_visits:
                raise visit.blocked(f"{self!r} has visited {name!r} {self.max_node_visits} times (max_node_visits).")
            step, edge = self.nodes[name], self._edges.get(name, _OUT)
            guided = step.takes_guidance and edge != _OUT
            guidance = await look_ahead(visit, partial(self._guidance, edge, visit)) if guided else None
            output = await step.visit(visit if edge == _OUT else visit.midway(guidance), index, name)
            visit = visit.replace(previous=output)
            if (name := await self._follow(name, edge, visit)) == END:
                return output
        raise visit.blocked(f"{self!r} has not ended after {self.max_iterations} visits (max_iterations).")

    async def _follow(self, source: str, edge: _Edge, visit: Visit) -> str:
        if edge.condition is None:
            return edge.targets[""]
        key = as_text(await visit.decide(f"after {source}", edge.condition))
        if key not in edge.targets:
            raise visit.blocked(
                f"The edge from {source!r} was given {key[:200]!r}. It needs one of: {', '.join(edge.targets)}."
            )
        return edge.targets[key]

    def _guidance(self, edge: _Edge, visit: Visit, cards: Cards) -> str:
        targets = dict.fromkeys(edge.targets.values())
        readers = [self.nodes[name].as_reader(cards) for name in targets if name != END]
        if not readers:
            return visit.guidance or ""
        if len(targets) == 1:
            return for_reader(readers[0])
        otherwise = f"\nOr else the work here is done, and this holds: {visit.guidance}" if END in targets else ""
        return for_reader(f"decided by a check of it. It may go to:{listing(readers)}{otherwise}")

    def _as_reader(self, cards: Cards) -> str:
        return self.nodes[self._entry].as_reader(cards)

    def _sketch(self, drawing: Drawing) -> Figure:
        figures = {name: step.draw(drawing, name) for name, step in self.nodes.items()}
        figures[END] = drawing.node("done", JUNCTION)
        for name in self.nodes:
            edge = self._edges.get(name, _OUT)
            for key, target in edge.targets.items():
                drawing.link(figures[name].exits, figures[target].entry, key if edge.condition else None)
        return Figure(figures[self._entry].entry, figures[END].exits)


def _reach(start: str, neighbours: Mapping[str, list[str]]) -> set[str]:
    reached, fresh = {start}, {start}
    while fresh := {each for name in fresh for each in neighbours.get(name, ())} - reached:
        reached |= fresh
    return reached
