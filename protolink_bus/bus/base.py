"""What the runtime needs from a bus. `subject` may hold wildcards wherever it selects messages."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from protolink_bus.bus.faults import Faults

Listener = Callable[[str, bytes, str], None]
"""Called with a live message's subject, body and reply subject."""

EVERYTHING = ">"
"""Selects a whole stream. Under any other filter, each page costs the server a count of all that follows it."""


class Stream(NamedTuple):
    name: str
    subjects: tuple[str, ...]
    work_queue: bool = False
    """An acknowledged message is removed."""
    last_only: bool = False
    """A subject keeps only its newest message."""
    republish: tuple[str, str] | None = None
    """Messages stored under the first pattern are also sent live under the second. Both end in `>`."""
    share: float = 0.01
    """Of the mesh's bytes, where each stream must have a limit."""


class Size(NamedTuple):
    messages: int
    bytes: int
    limit: float


class Stored(Struct):
    subject: str
    seq: int
    data: bytes
    time: float
    relayed: bool = False
    """The server copied it here from a stream, in reply to someone who may have no right to this subject."""

    def is_same(self, other: "Stored | None") -> bool:
        """A server that has lost writes gives their numbers to other messages."""
        return other is not None and other.subject == self.subject and abs(other.time - self.time) < 1e-4


class Delivery(Stored, kw_only=True):
    """A message from a queue. It comes again unless it is acknowledged within the lease."""

    attempt: int
    pending: int
    """How many messages behind it were never delivered."""
    respond: Callable[[bytes], None]

    def ack(self) -> None:
        self.respond(b"")

    def nak(self, delay: float = 0) -> None:
        self.respond(b'-NAK {"delay":%d}' % (delay * 1e9) if delay > 0 else b"-NAK")

    def extend(self) -> None:
        self.respond(b"+WPI")


class Backlog(NamedTuple):
    waiting: int
    """Messages that were never delivered."""
    delivered: int
    """The sequence of the newest message that was."""
    taken: int = 0
    """Messages that were delivered, and are not acknowledged."""
    pulls: int = 0
    """Open requests for messages."""


class Consumer(ABC):
    @abstractmethod
    def want(self, room: int) -> None:
        """Take up to this many more messages, in place of any number given before."""

    @abstractmethod
    async def close(self) -> None:
        """Stop. Messages already on their way are delivered first."""


class Bus(ABC):
    version: str

    def __init__(self, patience: float = math.inf) -> None:
        self.on_reconnect: set[Callable[[], None]] = set()
        """Called when live messages may have been missed, and the server may have lost what it had stored."""
        self.faults = Faults(patience)

    @property
    @abstractmethod
    def max_payload(self) -> int:
        """The largest body that fits in one message."""

    @property
    @abstractmethod
    def connected(self) -> bool: ...

    @property
    def is_working(self) -> bool:
        """Whether it is connected, is refused nothing that it needs, and hears its queues."""
        return self.connected and self.faults.current is None

    async def now(self, stream: str) -> float:
        """The time by the clock that stamps the stream's messages."""
        return time.time()

    async def spare(self, enough: int, margin: float) -> float:
        """The bytes that the store can take until that share of it is left. From `enough` up, it need not be exact."""
        return math.inf

    @abstractmethod
    async def ensure(self, streams: Sequence[Stream]) -> None:
        """Create the streams, unless the last one is there."""

    @abstractmethod
    def publish(self, subject: str, data: bytes) -> None:
        """Send a live message, which may be lost."""

    def publish_all(self, stem: str, messages: Iterable[tuple[str, bytes]]) -> None:
        """`publish` for bodies that fit, each with the end of its subject."""
        for end, data in messages:
            self.publish(stem + end, data)

    @abstractmethod
    async def subscribe(self, subject: str, listener: Listener, group: str = "") -> Callable[[], None]:
        """Listen until the returned function is called. Listeners in one `group` share the messages."""

    async def confirm(self, subject: str) -> None:  # noqa: B027
        """Raise `PermissionDeniedError` if the server has denied our subscription to this subject."""

    @abstractmethod
    async def request(self, subject: str, data: bytes, timeout: float) -> bytes | None:
        """A listener's reply to a live message, or None if there is none in time."""

    @abstractmethod
    def append(
        self,
        stream: str,
        subject: str,
        data: bytes,
        expected: int | None = None,
        then: Callable[[asyncio.Future[int]], None] | None = None,
    ) -> asyncio.Future[int]:
        """Store a message, and give its sequence.

        `expected` is the fence: the sequence of the subject's last message, or 0 if it must have none. A wrong one
        gives `ConflictError`. With a fence the message is stored once; without, an outage may store it twice.
        `then` is the future's done callback. A bus may call it as the reply is read, which saves a turn of the loop.
        """

    @abstractmethod
    async def get(self, stream: str, seq: int) -> Stored | None: ...

    @abstractmethod
    async def last(self, stream: str, subject: str) -> Stored | None:
        """The server loses sight of a subject whose newest message is deleted, so delete the oldest first."""

    @abstractmethod
    async def read(self, stream: str, subject: str, after: int = 0, limit: int = 256) -> list[Stored]:
        """The next messages, in order. Fewer than `limit` means that there are no more."""

    @abstractmethod
    async def subjects(self, stream: str, subject: str) -> dict[str, int]:
        """The matching subjects that hold a message, with how many."""

    @abstractmethod
    async def bounds(self, stream: str) -> tuple[int, int]:
        """The first and the last sequence."""

    async def count(self, stream: str, subject: str) -> int:
        """How many subjects match."""
        return len(await self.subjects(stream, subject))

    @abstractmethod
    async def size(self, stream: str) -> Size: ...

    @abstractmethod
    async def delete(self, stream: str, seq: int) -> None:
        """Remove one message, if it is there."""

    @abstractmethod
    async def consume(
        self, stream: str, name: str, subject: str, lease: float, deliver: Callable[[Delivery], None]
    ) -> Consumer:
        """Share the durable consumer of this name. Nothing is delivered before the first `want`."""

    @abstractmethod
    async def backlog(self, stream: str, name: str) -> Backlog | None: ...

    @abstractmethod
    async def remove_consumer(self, stream: str, name: str) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def scan(self, stream: str, subject: str, after: int = 0) -> AsyncIterator[Stored]:
        """Every message from `after` to the end."""
        while True:
            page = await self.read(stream, subject, after, 256)
            for message in page:
                yield message
            if len(page) < 256:
                return
            after = page[-1].seq

    async def scan_sparse(self, stream: str, subject: str) -> AsyncIterator[Stored]:
        """Every message now on a wildcard that matches a small part of a large stream.

        Asked for one message more than there is, the server would read all the rest of the stream from its disk.
        """
        after, left = 0, sum((await self.subjects(stream, subject)).values())
        while left and (page := await self.read(stream, subject, after, min(left, 256))):
            for message in page:
                yield message
            after, left = page[-1].seq, left - len(page)

    async def clear(self, stream: str, subject: str) -> None:
        """Remove the matching messages. One by one, since the server's purge takes milliseconds each time.

        Each read starts from the top, where the server knows without a search that nothing is left.
        """
        deleted = 0
        while (first := await self.read(stream, subject, limit=1)) and first[0].seq != deleted:  # deletes may be denied
            await self.delete(stream, deleted := first[0].seq)
