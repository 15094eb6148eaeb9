"""Checks of the numbers that users give as options, so that a mistake shows where it is made."""

import math
from datetime import timedelta

from protolink_bus.errors import UsageError


def check_count(option: str, value: object, least: int = 1) -> int:
    if type(value) is not int or value < least:
        raise UsageError(f"{option} must be a whole number from {least} up, not {value!r}.")
    return value


def check_seconds(option: str, value: float | timedelta) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if type(seconds) not in (int, float) or not 0 <= seconds < math.inf:
        raise UsageError(f"{option} must be seconds from 0 up, not {value!r}.")
    return seconds


def as_timedelta(duration: float | timedelta) -> timedelta:
    try:
        return duration if isinstance(duration, timedelta) else timedelta(seconds=duration)
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"A length of time is seconds or a timedelta, not {duration!r}.") from None
