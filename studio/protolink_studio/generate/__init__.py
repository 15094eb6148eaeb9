"""From a blueprint to an ordinary Python module."""

from .module import Generated, generate

__all__ = ["Generated", "generate"]
