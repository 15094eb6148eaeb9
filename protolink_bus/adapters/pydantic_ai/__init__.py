"""Runs a pydantic-ai agent as a durable execution engine of that framework."""

from protolink_bus.adapters.pydantic_ai.adapter import PydanticAgent as adapt

__all__ = ["adapt"]
