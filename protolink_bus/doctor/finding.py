"""The result of one check."""

from typing import Literal

from msgspec import Struct


class Finding(Struct):
    """The result of one check."""

    check: str
    status: Literal["ok", "unknown", "warning", "problem"]
    """`unknown`: this client cannot check it. `problem`: work is held up or data is at risk."""
    message: str
    subjects: list[str] = []
    """The tasks or replicas that it is about."""
