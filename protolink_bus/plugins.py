"""How triggers, telemetry and the like join a worker."""

from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, runtime_checkable

from protolink_bus.mesh import Mesh


@runtime_checkable
class Plugin(Protocol):
    """It is given to an agent or, as a sink, to the worker. One that has `emit` gets the worker's events too."""

    def attach(self, mesh: Mesh) -> AbstractAsyncContextManager[Any]:
        """Entered before the worker takes its first task, and left after its last."""
