"""What the dashboard knows of a mesh. It is a plain client of the bus, and stores nothing."""

from .api import MeshApi
from .snapshot import take_snapshot

__all__ = ["MeshApi", "take_snapshot"]
