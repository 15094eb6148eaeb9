"""A compiled LangGraph graph, whose nodes, routers, model calls and tool calls become steps."""

from protolink_bus.adapters.langgraph.adapter import GraphAdapter as adapt

__all__ = ["adapt"]
