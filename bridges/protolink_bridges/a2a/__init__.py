"""The A2A protocol as data. Nothing here does I/O."""
