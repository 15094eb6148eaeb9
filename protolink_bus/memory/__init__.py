"""What agents remember beyond a journal: conversations, and the state of `run.state`."""
