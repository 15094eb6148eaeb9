"""The mesh from outside. The CLI, the bridge and the dashboard use nothing else."""

from protolink_bus.client.blocking import BlockingClient
from protolink_bus.client.client import AgentClient

__all__ = ["AgentClient", "BlockingClient"]
