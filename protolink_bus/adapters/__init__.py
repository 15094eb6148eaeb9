"""Agents of other frameworks, run unchanged as agents of the mesh."""

from protolink_bus.adapters.delegates import agent_tool, is_agent_tool
from protolink_bus.adapters.options import Options
from protolink_bus.adapters.wrapping import Adapter, wrap
from protolink_bus.inference.opening import opening
from protolink_bus.run.run import ForeignTool, ModelCall, OpenTurn, as_shown

__all__ = [
    "Adapter",
    "ForeignTool",
    "ModelCall",
    "OpenTurn",
    "Options",
    "agent_tool",
    "as_shown",
    "is_agent_tool",
    "opening",
    "wrap",
]
