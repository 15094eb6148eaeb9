"""Bodies too big for one message. They go to the Object Store, and a reference takes their place.

This writes the Object Store's format itself, since nats-py's reader takes quadratic time and a consumer for each read.
"""

import asyncio
from base64 import urlsafe_b64encode
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256

import msgspec

from protolink_bus.bus import Bus
from protolink_bus.data.ids import new_id, root_of
from protolink_bus.errors import BusError, ConflictError
from protolink_bus.mesh.subjects import Subjects, token

_MARK = b'{"$object":'


class Reference(msgspec.Struct):
    name: str = msgspec.field(name="$object")
    digest: str


def _named(digest: bytes) -> str:
    return f"SHA-256={urlsafe_b64encode(digest).decode()}"


def _reference(body: bytes) -> Reference:
    reference = msgspec.json.decode(body, type=Reference)
    owner, _, name = reference.name.partition(".")
    if owner.replace("=", "") != token(owner.replace("=", "")) or name != token(name):
        raise msgspec.DecodeError("an object's name is malformed")
    return reference


class Objects:
    def __init__(self, bus: Bus, subjects: Subjects) -> None:
        self._bus = bus
        self._stream = subjects.objects_stream
        self._bucket = subjects.objects_bucket

    def append(
        self,
        stream: str,
        subject: str,
        data: bytes,
        expected: int | None,
        task_id: str,
        then: Callable[[asyncio.Future[int]], None] | None = None,
    ) -> asyncio.Future[int]:
        """`Bus.append` for a body of any size, which is kept as long as the task's tree."""
        if len(data) <= self._bus.max_payload:
            return self._bus.append(stream, subject, data, expected, then)
        stored = asyncio.create_task(self.append_for(token(root_of(task_id)), stream, subject, data, expected))
        if then:
            stored.add_done_callback(then)
        return stored

    async def append_for(self, owner: str, stream: str, subject: str, data: bytes, expected: int | None) -> int:
        if len(data) <= self._bus.max_payload:
            return await self._bus.append(stream, subject, data, expected)
        reference = await self.put(owner, data)
        try:
            return await self._bus.append(stream, subject, reference, expected)
        except ConflictError:  # its task may have been erased, and then nobody would come back for this
            with suppress(BusError):
                await self.remove(reference)
            raise

    async def put(self, owner: str, data: bytes) -> bytes:
        """Store an object under an owner's token, and give the body that refers to it."""
        name, size, seq = f"{owner}.{new_id()}", min(self._bus.max_payload, 2**19), 0
        starts = range(0, len(data), size)
        for start in starts:
            seq = await self._bus.append(self._stream, self._chunks(name), data[start : start + size], seq)
        digest = _named((await asyncio.to_thread(sha256, data)).digest())
        info = {"name": name, "bucket": self._bucket, "nuid": name, "size": len(data), "chunks": len(starts)}
        await self._bus.append(self._stream, self._info(name), msgspec.json.encode({**info, "digest": digest}), 0)
        return msgspec.json.encode(Reference(name, digest))

    async def resolve(self, body: bytes) -> bytes:
        """The body itself, or the object that it refers to. Raises `msgspec.DecodeError` if that is not whole."""
        if not body.startswith(_MARK):
            return body
        reference = _reference(body)
        chunks, read = [], sha256()
        async for chunk in self._bus.scan(self._stream, self._chunks(reference.name)):
            chunks.append(chunk.data)
            await asyncio.to_thread(read.update, chunk.data)
            if _named(read.digest()) == reference.digest:  # whatever follows is junk
                return b"".join(chunks)
        raise msgspec.DecodeError(f"the object {reference.name} is missing or damaged")

    async def remove(self, body: bytes) -> None:
        """Remove the object that a body from `put` refers to."""
        await self.remove_named(_reference(body).name)

    async def remove_named(self, name: str) -> None:
        await self._bus.clear(self._stream, self._info(name))
        await self._bus.clear(self._stream, self._chunks(name))

    async def remove_any(self, body: bytes) -> None:
        if body.startswith(_MARK):
            with suppress(msgspec.DecodeError):
                await self.remove(body)

    async def clear(self, owner: str) -> None:
        """Remove an owner's objects."""
        while first := await self._bus.read(self._stream, self._chunks(f"{owner}.*"), limit=1):
            await self.remove_named(first[0].subject.removeprefix(self._chunks("")))

    def _chunks(self, name: str) -> str:
        return f"$O.{self._bucket}.C.{name}"

    def _info(self, name: str) -> str:
        return f"$O.{self._bucket}.M.{urlsafe_b64encode(name.encode()).decode()}"
