"""An isolated mesh for tests. The pytest plugin offers it as the fixtures `mesh` and `nats_mesh`."""

from protolink_bus.testing.mesh import MeshTester

__all__ = ["MeshTester"]
