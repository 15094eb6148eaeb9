"""Which tasks may have taken a steering message. It is only an index: each one's journal says whether it did."""

from contextlib import suppress

import msgspec

from protolink_bus.bus import Bus
from protolink_bus.data.ids import root_of
from protolink_bus.data.values import encode
from protolink_bus.data.wire import SteeringClaim
from protolink_bus.errors import ConflictError
from protolink_bus.mesh.history import STEERED
from protolink_bus.mesh.journals import Journals
from protolink_bus.mesh.subjects import Subjects, token, topic


class Steering:
    def __init__(self, bus: Bus, subjects: Subjects, journals: Journals) -> None:
        self._bus, self._subjects, self._journals = bus, subjects, journals
        self._stream = subjects.records_stream

    async def claim(self, message_id: str, task_id: str, agent: str) -> None:
        subject = f"{self._stem(message_id, token(agent))}.{topic(task_id)}"
        with suppress(ConflictError):
            await self._bus.append(self._stream, subject, encode(SteeringClaim(task_id)), 0)

    async def claims(self, message_id: str) -> list[str]:
        found = []
        async for each in self._bus.scan(self._stream, f"{self._stem(message_id)}.*"):
            with suppress(msgspec.DecodeError):
                found.append(msgspec.json.decode(each.data, type=SteeringClaim).task_id)
        return found

    async def taken_by(self, message_id: str) -> str | None:
        """The turn in whose tree it was taken."""
        for task_id in await self.claims(message_id):
            history = await self._journals.load(task_id)
            taken = (each.payload for each in (history.events if history else ()) if each.type == STEERED)
            if any(each["task_id"] == message_id for each in taken):
                return root_of(task_id)
        return None

    async def forget(self, message_id: str) -> None:
        await self._bus.clear(self._stream, f"{self._stem(message_id)}.*")

    def _stem(self, message_id: str, agent: str = "*") -> str:
        return f"{self._subjects.prefix}.turns.{agent}.steered.{token(message_id)}"
