"""What runs a task in a worker: the journaled step, and all that is built on it."""
