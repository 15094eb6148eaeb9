"""A2A in and out: the mesh's agents for outside clients, and outside agents for the mesh."""

from protolink_bridges.inbound.auth import JWT
from protolink_bridges.inbound.bridge import Bridge
from protolink_bridges.outbound.agent import RemoteAgent
from protolink_bridges.outbound.peer import RemoteError

__all__ = ["JWT", "Bridge", "RemoteAgent", "RemoteError"]
