"""Storage on the bus itself: a subject for each key, in the mesh's KV bucket."""

import time
from contextlib import suppress
from typing import Self

import msgspec

from protolink_bus.bus import Stored
from protolink_bus.data.ids import root_of
from protolink_bus.errors import ConflictError, PermissionDeniedError
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.subjects import place, token, untoken
from protolink_bus.storage.base import Entry, FormatError, Storage

_DEPTH = 8
"""A key's first slashes become dots, so that the server can select by prefix."""
_SWEEP_EVERY, _SWEEP_BATCH = 16, 64


class _Header(msgspec.Struct, omit_defaults=True):
    """A message's first line. The value follows it, and an empty message marks a deleted key."""

    expires: float | None = None
    object: bool = False
    """What follows is a reference to the value."""


class JetStreamStorage(Storage):
    """Whom the keys belong to comes first in their subjects, where a NATS permission can see it."""

    def __init__(self, mesh: Mesh, home: str, owner: str, namespace: str = "default", ttl: float | None = None) -> None:
        super().__init__(namespace=namespace, ttl=ttl)
        self._bus, self._objects, self._stream = mesh.bus, mesh.objects, mesh.subjects.storage_stream
        self._home, self._owner = f"{mesh.subjects.storage}.{home}", owner
        self._timed_puts = self._swept = 0
        self._may_remove = True

    # An owner of objects that starts with `=` and a small letter is no tree's token.

    @classmethod
    def shared(cls, mesh: Mesh, namespace: str, ttl: float | None = None) -> Self:
        return cls(mesh, f"shared.{token(str(namespace))}", f"=shared-{token(str(namespace))}", namespace, ttl)

    @classmethod
    def of_agent(cls, mesh: Mesh, agent: str) -> Self:
        return cls(mesh, f"agents.{token(agent)}", f"=agent-{token(agent)}")

    @classmethod
    def of_task(cls, mesh: Mesh, task_id: str, agent: str) -> Self:
        """It expires with the task's tree, as `of_tree` does."""
        return cls(mesh, f"trees.{place(task_id)}.{token(agent)}", token(root_of(task_id)))

    @classmethod
    def of_tree(cls, mesh: Mesh, task_id: str) -> Self:
        root = token(root_of(task_id))
        return cls(mesh, f"trees.{root}.all.=", root)

    async def _get(self, key: str) -> Entry | None:
        damaged = None
        while (message := await self._bus.last(self._stream, self._subject(key))) and _is_live(message):
            header, body = _split(message)
            try:
                return Entry(await self._objects.resolve(body) if header.object else body, message.seq)
            except msgspec.DecodeError as error:  # a later put may have removed the object
                if damaged == message.seq:
                    raise FormatError(f"Cannot read {key!r} from JetStream: {error}.") from None
                damaged = message.seq
        return None

    async def _put(self, key: str, value: bytes, expected: int | None, ttl: float | None) -> int | None:
        big = len(value) > self._bus.max_payload - 64
        body = await self._objects.put(self._owner, value) if big else value
        header = _Header(None if ttl is None else time.time() + ttl, big)
        revision = await self._replace(key, msgspec.json.encode(header) + b"\n" + body, expected)
        if big and revision is None:
            with suppress(PermissionDeniedError):
                await self._objects.remove(body)
        if ttl is not None:
            self._timed_puts += 1
            if self._timed_puts % _SWEEP_EVERY == 1:
                await self._sweep()
        return revision

    async def _delete(self, key: str) -> None:
        if mark := await self._replace(key, b"", None):
            await self._remove(Stored(self._subject(key), mark, b"", 0))

    async def _keys(self, prefix: str) -> list[str]:
        folders = [token(each) for each in prefix.split("/", _DEPTH)[:-1]]
        keys = []
        async for message in self._bus.scan(self._stream, ".".join([self._home, *folders, ">"])):
            key = "/".join(map(untoken, message.subject[len(self._home) + 1 :].split(".")))
            if not _is_live(message):
                await self._remove(message)
            elif key.startswith(prefix):
                keys.append(key)
        return list(set(keys))  # one that is written during the scan comes twice

    def _subject(self, key: str) -> str:
        return ".".join([self._home, *map(token, key.split("/", _DEPTH))])

    async def _replace(self, key: str, data: bytes, expected: int | None) -> int | None:
        """Always under a fence, so that we know which object is no longer needed."""
        subject = self._subject(key)
        while True:
            old = await self._bus.last(self._stream, subject)
            if expected not in (None, old.seq if old and _is_live(old) else 0) or not (old or data):
                return None
            with suppress(ConflictError):
                seq = await self._bus.append(self._stream, subject, data, old.seq if old else 0)
                break
        if old and _split(old)[0].object:
            await self._remove(old)
        return seq

    async def _sweep(self) -> None:
        """Go round the keys faster than keys with a lifetime are added."""
        page = await self._bus.read(self._stream, f"{self._home}.>", self._swept, _SWEEP_BATCH)
        self._swept = page[-1].seq if len(page) == _SWEEP_BATCH else 0
        for message in page:
            with suppress(FormatError):  # a damaged entry is for its reader to report
                if not _is_live(message):
                    await self._remove(message)

    async def _remove(self, message: Stored) -> None:
        """Only frees room, so a user whose rights end at writing its own keys can do without."""
        header, body = _split(message)
        try:
            if self._may_remove:
                if header.object:
                    await self._objects.remove(body)
                await self._bus.delete(self._stream, message.seq)
        except PermissionDeniedError:
            self._may_remove = False


def _split(message: Stored) -> tuple[_Header, bytes]:
    header, _, body = message.data.partition(b"\n")
    try:
        return msgspec.json.decode(header, type=_Header) if message.data else _Header(expires=0), body
    except msgspec.DecodeError:
        raise FormatError(f"{message.subject} holds something that protolink-bus did not write.") from None


def _is_live(message: Stored) -> bool:
    expires = _split(message)[0].expires
    return expires is None or expires > time.time()
