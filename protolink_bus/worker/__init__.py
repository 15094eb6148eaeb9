"""The `Worker`, and how it gets from a queue message to an agent's code."""
