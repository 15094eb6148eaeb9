"""A bus inside the process, for tests and notebooks. Equal URLs are one bus, from any thread."""

import asyncio
import heapq
import json
import math
import os
import threading
import time
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar

from protolink_bus.bus.base import Backlog, Bus, Consumer, Delivery, Listener, Size, Stored, Stream
from protolink_bus.data.ids import new_id
from protolink_bus.errors import BusError, ConflictError

T = TypeVar("T")
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # or a child could get it locked by a thread that it does not have
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def matches(pattern: str, subject: str) -> bool:
    wanted, tokens = pattern.split("."), subject.split(".")
    if wanted[-1] == ">" and len(tokens) >= len(wanted):
        wanted, tokens = wanted[:-1], tokens[: len(wanted) - 1]
    return len(wanted) == len(tokens) and all(a in ("*", b) for a, b in zip(wanted, tokens, strict=True))


class _Tree(Generic[T]):
    """Lists kept by subject or pattern, so that a look-up costs no more as others are added."""

    def __init__(self) -> None:
        self.branches: dict[str, _Tree[T]] = {}
        self.items: list[T] = []

    def add(self, tokens: list[str], item: T) -> None:
        node = self
        for token in tokens:
            node = node.branches.get(token) or node.branches.setdefault(token, _Tree())
        node.items.append(item)

    def remove(self, tokens: list[str], item: T) -> None:
        if not tokens:
            with suppress(ValueError):
                self.items.remove(item)
        elif branch := self.branches.get(tokens[0]):
            branch.remove(tokens[1:], item)
            if not branch.items and not branch.branches:
                del self.branches[tokens[0]]

    def find(self, tokens: list[str]) -> Iterator[list[T]]:
        """The lists whose place matches, with wildcards on either side."""
        if not tokens:
            yield from [self.items] if self.items else []
            return
        head, rest = tokens[0], tokens[1:]
        for token in self.branches if head in ("*", ">") else self.branches.keys() & {head, "*", ">"}:
            yield from self.branches[token].find([] if token == ">" else rest)
            if head == ">":
                yield from self.branches[token].find(tokens)


class _Log:
    def __init__(self, spec: Stream) -> None:
        self.spec = spec
        self.messages: dict[int, Stored] = {}
        self.index: _Tree[int] = _Tree()
        self.queues: dict[str, _Queue] = {}
        self.head = 0

    def remove(self, seq: int) -> None:
        if message := self.messages.pop(seq, None):
            self.index.remove(message.subject.split("."), seq)

    def after(self, subject: str, after: int) -> Iterator[int]:
        return heapq.merge(*(each[bisect_right(each, after) :] for each in self.index.find(subject.split("."))))

    def last(self, subject: str) -> int:
        return max((each[-1] for each in self.index.find(subject.split("."))), default=0)


class _Queue:
    """A durable consumer."""

    def __init__(self, log: _Log, subject: str) -> None:
        self.log, self.subject, self.lease = log, subject, 0.0
        self.fresh = deque(log.after(subject, 0))
        self.again: deque[int] = deque()
        self.due: dict[int, float] = {}
        self.attempts: dict[int, int] = defaultdict(int)
        self.takers: deque[_Taker] = deque()
        self.delivered = 0

    def pump(self) -> None:
        while (self.again or self.fresh) and (taker := next((each for each in self.takers if each.room > 0), None)):
            seq = (self.again or self.fresh).popleft()
            if message := self.log.messages.get(seq):
                self.takers.rotate(-1)
                taker.room -= 1
                self.attempts[seq] += 1
                self.due[seq] = time.monotonic() + self.lease
                self.delivered = max(self.delivered, seq)
                respond = partial(self.respond, seq)
                delivery = Delivery(
                    message.subject,
                    seq,
                    message.data,
                    message.time,
                    attempt=self.attempts[seq],
                    pending=len(self.fresh),
                    respond=respond,
                )
                taker.sent += 1
                _call(taker.loop, taker.take, delivery)

    def respond(self, seq: int, body: bytes) -> None:
        with _lock:
            if not body:
                self.due.pop(seq, None)
                self.attempts.pop(seq, None)
                if seq in self.again:
                    self.again.remove(seq)
                if self.log.spec.work_queue:
                    self.log.remove(seq)
            elif seq in self.due:
                delay = self.lease if body == b"+WPI" else json.loads(body[4:] or '{"delay":0}')["delay"] / 1e9
                self.due[seq] = time.monotonic() + delay
                if not delay:
                    self.expire()

    def expire(self) -> None:
        for seq in [seq for seq, due in self.due.items() if due <= time.monotonic()]:
            del self.due[seq]
            self.again.append(seq)
        self.pump()


class _Taker(Consumer):
    def __init__(self, queue: _Queue, deliver: Callable[[Delivery], None]) -> None:
        self.queue, self.deliver, self.room, self.sent = queue, deliver, 0, 0
        self.loop = asyncio.get_running_loop()
        queue.takers.append(self)
        self._tick()

    def _tick(self) -> None:
        with _lock:
            self.queue.expire()
        self.timer = self.loop.call_later(0.02, self._tick)

    def take(self, delivery: Delivery) -> None:
        with _lock:
            self.sent -= 1
        self.deliver(delivery)

    def want(self, room: int) -> None:
        with _lock:
            self.room = room - self.sent
            self.queue.pump()

    def stop(self) -> None:
        self.timer.cancel()
        with _lock, suppress(ValueError):
            self.queue.takers.remove(self)

    async def close(self) -> None:
        self.stop()
        await asyncio.sleep(0)


_Subscription = tuple[asyncio.AbstractEventLoop, Listener, str]
_servers: dict[str, tuple[dict[str, _Log], _Tree[_Subscription]]] = defaultdict(lambda: ({}, _Tree()))


def _call(loop: asyncio.AbstractEventLoop, function: Callable[..., None], *args: Any) -> None:
    with suppress(RuntimeError):  # its loop has closed
        (loop.call_soon if loop is asyncio._get_running_loop() else loop.call_soon_threadsafe)(function, *args)


def forget(url: str) -> None:
    """Drop all that the bus of this URL holds."""
    _servers.pop(url, None)


class MemoryBus(Bus):
    version = "memory"

    def __init__(self, url: str) -> None:
        super().__init__()
        with _lock:
            self._logs, self._listeners = _servers[url]
        self._cleanups: set[Callable[[], None]] = set()

    @property
    def max_payload(self) -> int:
        return 2**20

    @property
    def connected(self) -> bool:
        return True

    def _log(self, stream: str) -> _Log:
        if stream not in self._logs:
            raise BusError(f"There is no stream {stream}.")
        return self._logs[stream]

    async def ensure(self, streams: Sequence[Stream]) -> None:
        for spec in streams:
            self._logs.setdefault(spec.name, _Log(spec))

    def publish(self, subject: str, data: bytes) -> None:
        self._send(subject, data, "")

    def _send(self, subject: str, data: bytes, reply: str) -> bool:
        with _lock:
            found = [each for some in self._listeners.find(subject.split(".")) for each in some]
        for loop, listener, _ in {each[2] or index: each for index, each in enumerate(found)}.values():
            _call(loop, listener, subject, data, reply)
        return bool(found)

    async def subscribe(self, subject: str, listener: Listener, group: str = "") -> Callable[[], None]:
        subscription = (asyncio.get_running_loop(), listener, group)

        def unsubscribe() -> None:
            self._cleanups.discard(unsubscribe)
            with _lock:
                self._listeners.remove(subject.split("."), subscription)

        with _lock:
            self._listeners.add(subject.split("."), subscription)
        self._cleanups.add(unsubscribe)
        return unsubscribe

    async def request(self, subject: str, data: bytes, timeout: float) -> bytes | None:
        replies: asyncio.Queue[bytes] = asyncio.Queue()
        inbox = f"_INBOX.{new_id()}"
        unsubscribe = await self.subscribe(inbox, lambda _, body, __: replies.put_nowait(body))
        try:
            async with asyncio.timeout(timeout):
                return await replies.get() if self._send(subject, data, inbox) else None
        except TimeoutError:
            return None
        finally:
            unsubscribe()

    def append(
        self,
        stream: str,
        subject: str,
        data: bytes,
        expected: int | None = None,
        then: Callable[[asyncio.Future[int]], None] | None = None,
    ) -> asyncio.Future[int]:
        stored: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        if then:
            stored.add_done_callback(then)
        with _lock:
            log = self._log(stream)
            last = log.last(subject)
            if expected not in (None, last):
                stored.set_exception(ConflictError(f"Somebody else wrote to {subject} first."))
                return stored
            if log.spec.last_only:
                log.remove(last)
            log.head += 1
            log.messages[log.head] = Stored(subject, log.head, data, time.time())
            log.index.add(subject.split("."), log.head)
            stored.set_result(log.head)
            if log.spec.republish and matches(source := log.spec.republish[0], subject):
                self.publish(log.spec.republish[1][:-1] + subject[len(source) - 1 :], b"")
            self.publish(subject, data)
            for queue in log.queues.values():
                if matches(queue.subject, subject):
                    queue.fresh.append(log.head)
                    queue.pump()
        return stored

    async def get(self, stream: str, seq: int) -> Stored | None:
        return self._log(stream).messages.get(seq)

    async def last(self, stream: str, subject: str) -> Stored | None:
        with _lock:
            return self._log(stream).messages.get(self._log(stream).last(subject))

    async def read(self, stream: str, subject: str, after: int = 0, limit: int = 256) -> list[Stored]:
        await asyncio.sleep(0)  # a reader in a loop must not starve the writers
        with _lock:
            log = self._log(stream)
            if log.head - after <= limit:  # near the end, looking at each is quicker than the index
                tail = (log.messages.get(seq) for seq in range(after + 1, log.head + 1))
                return [each for each in tail if each and matches(subject, each.subject)]
            return [log.messages[seq] for seq in islice(log.after(subject, after), limit)]

    async def subjects(self, stream: str, subject: str) -> dict[str, int]:
        with _lock:
            log = self._log(stream)
            return {log.messages[each[0]].subject: len(each) for each in log.index.find(subject.split("."))}

    async def bounds(self, stream: str) -> tuple[int, int]:
        with _lock:
            log = self._log(stream)
            return next(iter(log.messages), log.head + 1), log.head

    async def size(self, stream: str) -> Size:
        """Without a limit, the bytes are of no use."""
        return Size(len(self._log(stream).messages), 0, math.inf)

    async def delete(self, stream: str, seq: int) -> None:
        with _lock:
            self._log(stream).remove(seq)

    async def consume(
        self, stream: str, name: str, subject: str, lease: float, deliver: Callable[[Delivery], None]
    ) -> Consumer:
        with _lock:
            log = self._log(stream)
            queue = log.queues[name] = log.queues.get(name) or _Queue(log, subject)
            queue.lease = lease
            taker = _Taker(queue, deliver)
        self._cleanups.add(taker.stop)
        return taker

    async def backlog(self, stream: str, name: str) -> Backlog | None:
        queue = self._log(stream).queues.get(name)
        if queue is None:
            return None
        with _lock:
            pulls = sum(each.room > 0 for each in queue.takers)
            return Backlog(len(queue.fresh), queue.delivered, len(queue.due) + len(queue.again), pulls)

    async def remove_consumer(self, stream: str, name: str) -> None:
        self._log(stream).queues.pop(name, None)

    async def close(self) -> None:
        for cleanup in list(self._cleanups):
            cleanup()
