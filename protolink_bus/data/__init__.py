"""The types that are stored and sent. Nothing here does I/O."""
