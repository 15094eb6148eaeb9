"""Which of several queues goes next: the most urgent, but none is passed over for good."""

import time
from collections.abc import Sequence
from typing import Protocol, TypeVar

IN_A_ROW = 10
PATIENCE = 5.0
"""A queue that has waited this long gets one turn, after so many in a row have gone by priority."""


class Waiting(Protocol):
    since: float
    """When it was last served, or began to wait, by the monotonic clock."""


W = TypeVar("W", bound=Waiting)


class Precedence:
    """Its methods take the queues that wait, the most urgent first."""

    def __init__(self) -> None:
        self._in_a_row = 0

    def choose(self, waiting: Sequence[W]) -> W:
        longest = min(waiting, key=lambda each: each.since)
        is_overdue = self._in_a_row >= IN_A_ROW and time.monotonic() - longest.since >= PATIENCE
        return longest if is_overdue else waiting[0]

    def serve(self, chosen: W, waiting: Sequence[W]) -> None:
        self._in_a_row = self._in_a_row + 1 if chosen is waiting[0] else 0
        chosen.since = time.monotonic()
