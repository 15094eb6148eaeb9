"""Other protocols than A2A, for the same agents and callers."""
