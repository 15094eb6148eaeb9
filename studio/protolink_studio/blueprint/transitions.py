"""Whether an edge at a flow gives it a member, or is a step of the graph around it. links.js draws the same."""

from collections.abc import Mapping, Sequence

from .model import Edge, Node

MEMBER = "member"
"""The `relation` of an edge that gives a flow a member, although both its ends are members of one graph."""


def member_of(flow: str, edge: Edge, nodes: Mapping[str, Node]) -> Node | None:
    """The node that the edge puts into this flow, unless it is a transition."""
    if edge.source == flow and nodes[edge.target].kind in ("agent", "flow"):
        return nodes[edge.target]
    return nodes[edge.source] if edge.target == flow and nodes[edge.source].kind == "agent" else None


def joins_members(edge: Edge, members: set[str], nodes: Mapping[str, Node]) -> bool:
    """Whether the edge is a transition of a graph with these members."""
    ends = {edge.source, edge.target}
    return ends <= members and (edge.relation != MEMBER or all(nodes[end].kind == "agent" for end in ends))


def without_transitions(edges: Sequence[Edge], nodes: Mapping[str, Node]) -> list[Edge]:
    """Outer flows are read first, since their transitions change which members the inner ones have."""
    rest = list(edges)
    unread = {id_: node for id_, node in nodes.items() if node.kind == "flow"}
    while outermost := unread.keys() - {edge.target for edge in rest if edge.source in unread}:
        for flow in outermost:
            if unread.pop(flow).config.flow_type == "graph":
                members = {member.id for edge in rest if (member := member_of(flow, edge, nodes))}
                rest = [edge for edge in rest if not joins_members(edge, members, nodes)]
    return rest
