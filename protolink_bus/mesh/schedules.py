"""One record for each schedule, beside the cards in the registry's bucket."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

import msgspec

from protolink_bus.bus import Bus, Stored
from protolink_bus.data import ids
from protolink_bus.data.card import AgentCard
from protolink_bus.data.schedules import SCHEDULES, ScheduleRecord
from protolink_bus.data.values import encode
from protolink_bus.errors import ConflictError
from protolink_bus.mesh.registry import Registry
from protolink_bus.mesh.subjects import Subjects, token


def is_served(card: AgentCard) -> bool:
    """Whether a replica of this very card is up."""
    return len(card.replicas) > len(card.outdated_replicas)


class StoredSchedule:
    """A record as we last read or wrote it. Junk counts as none."""

    def __init__(self, bus: Bus, stream: str, key: str, message: Stored | None) -> None:
        self._bus, self._stream, self._key, self._seq = bus, stream, key, message.seq if message else 0
        self.record: ScheduleRecord | None = None
        if message and not message.relayed:
            with suppress(msgspec.DecodeError, ValueError, RecursionError):
                self.record = msgspec.json.decode(message.data, type=ScheduleRecord)

    async def save(self, record: ScheduleRecord) -> None:
        """Raises `ConflictError` if somebody else has written since."""
        self._seq = await self._bus.append(self._stream, self._key, encode(record), self._seq)
        self.record = record


class Schedules:
    def __init__(self, bus: Bus, subjects: Subjects, registry: Registry) -> None:
        self._bus, self._subjects, self._registry = bus, subjects, registry

    @staticmethod
    def listed(card: AgentCard | None) -> dict[str, dict[str, str]]:
        """The `cron` and the `tz` of the schedules on a card, by name."""
        try:
            listed = msgspec.convert(card.capabilities.get(SCHEDULES, {}) if card else {}, dict[str, dict[str, str]])
        except msgspec.ValidationError:
            return {}
        return {name: each for name, each in listed.items() if each.keys() >= {"cron", "tz"}}

    async def now(self) -> datetime:
        """By the server's clock, so that replicas agree."""
        return datetime.fromtimestamp(await self._registry.now(), UTC) + (ids.skipped or timedelta())

    async def load(self, agent: str, name: str) -> StoredSchedule:
        # Readers of the registry go by a key's last two tokens, so an agent named "cards" must not be among them.
        stream, key = self._subjects.registry_stream, f"{self._subjects.registry}.agents.{token(agent)}.schedules"
        key = f"{key}.{token(name)}"
        return StoredSchedule(self._bus, stream, key, await self._bus.last(stream, key))

    async def restart_added(self, card: AgentCard) -> None:
        """Before a card is registered. A schedule that it brings back has missed nothing while it was removed."""
        if not (listed := self.listed(card)):
            return
        before, now = (await self._registry.cards()).get(card.name), await self.now()
        if before and before.replicas and not is_served(before):  # older replicas have kept theirs going
            return
        for name in listed.keys() - self.listed(before).keys():
            stored = await self.load(card.name, name)
            if (record := stored.record) and record.next and record.next < now:
                with suppress(ConflictError):  # a replica that has it is still at work
                    # With no expression, the record is one that its next reader must fit to its own.
                    await stored.save(ScheduleRecord("", "", now, last=record.last))
