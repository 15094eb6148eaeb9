"""The result of one check."""

from typing import Literal

from msgspec import Struct


class Finding(Struct):
    check: str
    status: Literal["ok", "unknown", "warning", "problem"]
    """`unknown` is what this client cannot find out. With a `problem`, work is held up or data is at risk."""
    message: str
    subjects: list[str] = []
    """The tasks or replicas that it is about."""
