"""An agent's limits, held over all its replicas. A task works only while it has a place, and waits in line for one."""

from protolink_bus.mesh.limits.line import LIMITS, PLACE, Line, let_all_go

__all__ = ["LIMITS", "PLACE", "Line", "let_all_go"]
