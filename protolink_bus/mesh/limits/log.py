"""The line as it is stored: what tasks ask for on one subject, and who gets a place on another.

Tickets are appended with no fence, so no replica can shut another out. Places are given under a fence, for all tickets
at once, by whichever replica comes first. It has then seen every earlier choice, and a ticket that it has missed can
only have freed a place.
"""

from contextlib import suppress

import msgspec

from protolink_bus.bus import Stored
from protolink_bus.data.values import encode
from protolink_bus.data.wire import LineEntry, Ticket
from protolink_bus.errors import ConflictError, PermissionDeniedError
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.limits.tickets import Tickets
from protolink_bus.mesh.subjects import token

SNAPSHOT_FROM = 2000
"""A snapshot replaces the log after so many changes, or twice as many as it would hold."""

_decode = msgspec.json.Decoder(LineEntry).decode


def stem(mesh: Mesh, agent_token: str) -> str:
    return f"{mesh.subjects.prefix}.turns.{agent_token}.line"


class Log:
    def __init__(self, mesh: Mesh, agent: str) -> None:
        self._mesh, self._bus, self._stream = mesh, mesh.bus, mesh.subjects.records_stream
        self._stem, self._owner = stem(mesh, token(agent)), f"=agent-{token(agent)}"
        self._own: set[int] = set()
        self.forget()

    def forget(self) -> None:
        self.tickets = Tickets()
        self.read_to = self._fence = self._changes = self._snapshot_size = 0

    async def add(self, tickets: list[Ticket]) -> None:
        await self._append("tickets", LineEntry(tickets=tickets), None)

    async def give_places(self, task_ids: list[str]) -> None:
        """Unless somebody else has chosen first."""
        await self._decide(LineEntry(places=task_ids))

    async def _decide(self, entry: LineEntry) -> bool:
        try:
            await self._append("places", entry, self._fence)
        except ConflictError:
            newest = await self._bus.last(self._stream, f"{self._stem}.places")
            if self._fence and (newest is None or newest.seq < self._fence):  # what we have read is gone
                self.forget()
            return False
        return True

    async def _append(self, kind: str, entry: LineEntry, fence: int | None) -> None:
        seq = await self._mesh.objects.append_for(
            self._owner, self._stream, f"{self._stem}.{kind}", encode(entry), fence
        )
        self._own.add(seq)
        if seq <= self.read_to:  # the stream was made anew
            self.forget()

    async def read(self) -> list[str]:
        """Read to the end, and give the tasks to wake: those that wait and have a place, by an entry of ours."""
        to_wake: list[str] = []
        while page := await self._bus.read(self._stream, f"{self._stem}.*", self.read_to):
            for message in page:
                entry = await self._entry(message)
                is_new_choice = message.subject.endswith(".places") and message.seq > self._fence
                self.read_to, self._fence = message.seq, message.seq if is_new_choice else self._fence
                if is_new_choice and (snapshot := entry.snapshot) and snapshot.up_to < message.seq:
                    self.tickets, self.read_to, self._changes = self.tickets.restored(snapshot), snapshot.up_to, 0
                    self._snapshot_size = len(self.tickets.by_id) + sum(map(len, snapshot.begun.values()))
                    break  # tickets may lie between its end and itself
                told = [each.task_id for each in entry.tickets if self.tickets.update(each, message.seq)]
                told += [id for id in entry.places if is_new_choice and self.tickets.place(id)]
                to_wake += told if message.seq in self._own else ()
                self._changes += 1 + len(entry.tickets)
            else:
                if len(page) < 256:
                    break
        self._own.clear()
        return list(dict.fromkeys(to_wake))

    async def _entry(self, message: Stored) -> LineEntry:
        """An empty one for junk, and for one whose object has just been trimmed. A later snapshot covers that."""
        with suppress(msgspec.DecodeError, ValueError, RecursionError):
            if not message.relayed:
                return _decode(await self._mesh.objects.resolve(message.data))
        return LineEntry()

    @property
    def is_long(self) -> bool:
        return self._changes > max(SNAPSHOT_FROM, 2 * self._snapshot_size)

    async def store_snapshot(self, begun_since: float) -> int:
        """Gives how far the log may be trimmed, which is 0 if another replica has written first."""
        up_to = self.read_to
        return up_to if await self._decide(LineEntry(snapshot=self.tickets.snapshot(up_to, begun_since))) else 0

    async def trim(self, up_to: int) -> None:
        async for message in self._bus.scan(self._stream, f"{self._stem}.*"):
            if message.seq > up_to:
                return
            with suppress(PermissionDeniedError):
                await self._mesh.objects.remove_any(message.data)
            await self._bus.delete(self._stream, message.seq)
