"""Runs code against a journal, so that it can be run again to the same place. It knows no agent, tool or model."""
