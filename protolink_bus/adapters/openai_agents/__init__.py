"""The adapter for the OpenAI Agents SDK. It runs copies of the agents, whose models, tools and callbacks are steps."""

from protolink_bus.adapters.openai_agents.adapter import adapt

__all__ = ["adapt"]
