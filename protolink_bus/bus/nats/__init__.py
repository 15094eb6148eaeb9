"""The bus on NATS and JetStream."""

from protolink_bus.bus.nats.jetstream import NatsBus

__all__ = ["NatsBus"]
