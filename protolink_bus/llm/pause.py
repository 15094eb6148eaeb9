"""After a 429, the other calls to that model wait too."""

from collections.abc import Hashable
from datetime import datetime, timedelta
from weakref import WeakValueDictionary

from protolink_bus.data.ids import now


class Pause:
    """A long wait may be meant for one large request alone, so now and then another is let through to find out."""

    def __init__(self) -> None:
        self.refusals = 0
        self._end: datetime | None = None
        self._last_try = now()

    def begin(self, seconds: float) -> None:
        self.refusals += 1
        self._last_try = now()
        end = self._last_try + timedelta(seconds=seconds)
        self._end = max(end, self._end or end)

    def lift(self, refusals: int) -> None:
        """A call has been served that went out after this many refusals."""
        if refusals == self.refusals:
            self._end = None

    def held_until(self, between_tries: float) -> datetime | None:
        """When to ask again, or None if the caller is to make its call now."""
        if self._end is None:
            return None
        due = min(self._end, self._last_try + timedelta(seconds=between_tries))
        if now() < due:
            return due
        self._last_try = now()
        return None


_shared: WeakValueDictionary[Hashable, Pause] = WeakValueDictionary()


def shared_pause(key: Hashable) -> Pause:
    """The same for all objects in this process that stand for one model under one login."""
    return _shared.setdefault(key, Pause())
