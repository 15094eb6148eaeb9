"""Subjects, streams and queues, on NATS or in memory. Nothing here knows about agents."""

from protolink_bus.bus.base import Backlog, Bus, Consumer, Delivery, Stored, Stream
from protolink_bus.settings import Settings

__all__ = ["Backlog", "Bus", "Consumer", "Delivery", "Stored", "Stream", "connect"]


async def connect(settings: Settings, *, patient: bool = False) -> Bus:
    """Open the bus that the settings name. A `patient` one, once open, waits out any outage or full store."""
    if settings.url.startswith("memory://"):
        from protolink_bus.bus.memory import MemoryBus

        return MemoryBus(settings.url)
    from protolink_bus.bus.nats import NatsBus

    return await NatsBus.connect(settings, patient)
