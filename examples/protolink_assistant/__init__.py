"""A code assistant: an orchestrator, a planner and a coder, each in a process of its own."""
