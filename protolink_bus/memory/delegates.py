"""What an agent remembers as a delegate, in a conversation that belongs to another.

It lies in the delegate's own storage, since a worker may write no other, in a folder for that conversation. A mark
among the delegate's keys on the bus tells a client which agents have such a folder, even while they are down.
"""

from datetime import datetime
from typing import NamedTuple

from msgspec import field

from protolink_bus.concurrency import for_each
from protolink_bus.data.ids import now
from protolink_bus.data.values import encode
from protolink_bus.memory.home import Folder, Stamped, load, tenant_prefix
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.subjects import topic, untoken
from protolink_bus.storage import Storage
from protolink_bus.storage.jetstream import JetStreamStorage


class Mark(Stamped):
    agent: str
    """The delegate."""
    session_id: str
    own_storage: bool
    updated_at: datetime = field(default_factory=now)


class Owner(NamedTuple):
    """The agent that a client addressed, and its conversation."""

    agent: str
    session_id: str
    tenant: str | None = None

    @property
    def folder(self) -> str:
        return f"{tenant_prefix(self.tenant)}delegated/{topic(self.agent)}/{topic(self.session_id)}/"

    @property
    def mark_key(self) -> str:
        return f"{tenant_prefix(self.tenant)}marks/{topic(self.agent)}/{topic(self.session_id)}"


class MarkedFolder(Folder):
    """A delegate's folder, which holds nothing unless its mark is there."""

    def __init__(self, mesh: Mesh, storage: Storage, owner: Owner, mark: Mark) -> None:
        super().__init__(storage, owner.folder)
        self._on_bus, self._key, self._mark = JetStreamStorage.of_agent(mesh, mark.agent), owner.mark_key, mark
        self._is_marked = False

    async def _put(self, key: str, value: bytes, expected: int | None, ttl: float | None) -> int | None:
        if not self._is_marked:
            await self._on_bus.put(self._key, encode(self._mark))
            self._is_marked = True
        revision = await super()._put(key, value, expected, ttl)
        if await self._on_bus.get(self._key) is None:  # the conversation was deleted meanwhile
            await self._on_bus.put(self._key, encode(self._mark))
        return revision


async def marks(mesh: Mesh, agent: str, session_id: str | None, tenant: str | None) -> list[Mark]:
    """Those of the delegates in one of an agent's conversations, or in all."""
    session = "*" if session_id is None else topic(session_id)
    agents, folder = f"{mesh.subjects.storage}.agents.", tenant_prefix(tenant).replace("/", ".")
    wanted = f"{agents}*.{folder}marks.{topic(agent)}.{session}"

    async def read(subject: str) -> Mark | None:
        delegate, *key = subject.removeprefix(agents).split(".")
        return (await load(JetStreamStorage.of_agent(mesh, untoken(delegate)), "/".join(key), Mark))[0]

    subjects = {each.subject async for each in mesh.bus.scan(mesh.subjects.storage_stream, wanted)}
    return [mark for mark in await for_each(read, sorted(subjects)) if mark]


async def unmark(mesh: Mesh, delegate: str, owner: Owner) -> None:
    await JetStreamStorage.of_agent(mesh, delegate).delete(owner.mark_key)
