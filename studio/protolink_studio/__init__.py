"""The dashboard and the visual Studio."""
