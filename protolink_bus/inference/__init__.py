"""The model loop: ordinary code on `Run`."""

from protolink_bus.inference.loop import Inference

__all__ = ["Inference"]
