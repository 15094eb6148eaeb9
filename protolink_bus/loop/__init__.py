"""The model loop: ordinary code on the journaled step."""

from protolink_bus.loop.inference import infer

__all__ = ["infer"]
