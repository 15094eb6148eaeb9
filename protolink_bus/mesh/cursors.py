"""How far each named consumer of events has read."""

import re

from protolink_bus.bus import Bus
from protolink_bus.data.values import encode
from protolink_bus.errors import UsageError
from protolink_bus.mesh.subjects import Subjects, token, untoken

Position = tuple[int, int]
"""A journal entry's sequence in the stream, and how many of its events are behind us."""
START: Position = (0, 0)


def parse_cursor(cursor: str | None) -> Position:
    if cursor is None:
        return START
    if not (found := re.fullmatch(r"(\d{1,18})\.(\d{1,9})", cursor)):
        raise UsageError(f"{cursor[:40]!r} is no cursor. Take one from an event's `cursor`.")
    return int(found[1]), int(found[2])


class Cursors:
    def __init__(self, bus: Bus, subjects: Subjects) -> None:
        self._bus, self._stream, self._prefix = bus, subjects.storage_stream, f"{subjects.storage}.cursors"

    async def all(self) -> dict[str, str]:
        stored = [each async for each in self._bus.scan(self._stream, f"{self._prefix}.*")]
        valid = (each for each in stored if re.fullmatch(rb'"\d{1,18}\.\d{1,9}"', each.data))
        return {untoken(each.subject.rpartition(".")[2]): each.data[1:-1].decode() for each in valid}

    async def save(self, name: str, cursor: str) -> None:
        await self._bus.append(self._stream, f"{self._prefix}.{token(name)}", encode(cursor))

    async def remove(self, name: str) -> None:
        await self._bus.clear(self._stream, f"{self._prefix}.{token(name)}")
