"""One task, or many."""
