"""The moments that a cron expression names in a time zone.

cronsim is asked only about wall clocks. Given a zone, it would run "0 */2 * * *" or "0 30 2 * * *" twice on the night
when the clocks go back, and not at all when they go forward.
"""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from heapq import merge
from itertools import islice, takewhile
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError

from protolink_bus.data.ids import now
from protolink_bus.errors import UsageError, suggest

SECOND = timedelta(seconds=1)
_FORM = "It has five fields (minute, hour, day, month, weekday), as in '0 2 * * *', or six with the second first."


class Timetable:
    """Its moments are in UTC, since Python compares two times of one zone by their wall clocks."""

    def __init__(self, cron: str, tz: str) -> None:
        self.zone = _zone(tz)
        if not isinstance(cron, str):
            raise UsageError(f"{cron!r} is no cron expression. {_FORM}")
        self.cron, self.tz = " ".join(cron.split()), tz
        try:
            self._is_hourly = len(CronSim(self.cron, now()).hours) == 24
        except (CronSimError, ValueError) as error:
            raise UsageError(f"{cron!r} is no cron expression: {str(error).lower()}. {_FORM}") from None
        if self.next_after(now()) is None:
            raise UsageError(f"The cron expression {cron!r} names no day that exists, so it would never fire.")

    def next_after(self, moment: datetime) -> datetime | None:
        return next(self.after(moment), None)

    def latest(self, count: int, after: datetime, until: datetime) -> list[datetime]:
        """The last few moments of a period, the oldest first, however many others it has."""

        def since(seconds: int) -> list[datetime]:
            moments = takewhile(lambda each: each <= until, self.after(after + seconds * SECOND))
            return list(islice(moments, count + 1))

        if len(found := since(0)) <= count:
            return found
        seconds = range((until - after) // SECOND + 2)
        return since(bisect_left(seconds, True, key=lambda each: len(since(each)) <= count))

    def after(self, moment: datetime) -> Iterator[datetime]:
        local = moment.astimezone(self.zone)
        wall = local.replace(tzinfo=None)
        moments: Iterator[datetime]
        if self._is_hourly:
            # In an hour that comes twice, what the clock has shown already is still to come.
            repeated = local.replace(fold=1).astimezone(UTC) - moment
            moments = merge(self._shown(wall, fold=0), self._shown(wall - repeated, fold=1))
        else:
            moments = map(self._first_reached, CronSim(self.cron, wall))
        for each in moments:
            if each > moment:
                yield (moment := each)

    def _shown(self, after: datetime, fold: int) -> Iterator[datetime]:
        """The moments when the clock shows a matching time: for one that it shows twice, the first or the second."""
        walls = filter(self._exists, CronSim(self.cron, after))
        return (each.replace(tzinfo=self.zone, fold=fold).astimezone(UTC) for each in walls)

    def _first_reached(self, wall: datetime) -> datetime:
        """When the clock first shows this time, or jumps over it."""
        while not self._exists(wall):
            wall = wall.replace(second=0) + timedelta(minutes=1)
        return wall.replace(tzinfo=self.zone, fold=0).astimezone(UTC)

    def _exists(self, wall: datetime) -> bool:
        return wall.replace(tzinfo=self.zone).astimezone(UTC).astimezone(self.zone).replace(tzinfo=None) == wall


def _zone(tz: str) -> ZoneInfo:
    if not isinstance(tz, str) or tz == "localtime":  # on which replicas might not agree
        raise UsageError(f"tz is the name of a time zone, such as 'Europe/Berlin', not {tz!r}.")
    try:
        return ZoneInfo(tz)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise UsageError(f"There is no time zone {tz!r}.{suggest(tz, available_timezones())}") from None
