"""Takes messages from a durable consumer, never asking for more than there is room for, and mends it if it breaks."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from msgspec import Struct

from protolink_bus.bus.base import Consumer, Delivery, Stored
from protolink_bus.bus.nats.api import DELETION_TIME
from protolink_bus.bus.nats.client import RELAYED, Message
from protolink_bus.bus.nats.connection import Connection
from protolink_bus.errors import BusError

EXPIRY = 3.0
"""A pull can vanish with its server, so each lasts only this long."""
_EXPIRED = b"408"


@dataclass(slots=True)
class _Pull:
    left: int
    ends: float


class Puller(Consumer):
    """`create` makes the consumer unless it is there, and gives the most that one pull may ask for."""

    def __init__(
        self,
        connection: Connection,
        subject: str,
        deliver: Callable[[Delivery], None],
        create: Callable[[], Awaitable[int]],
        get: Callable[[int], Awaitable[Stored | None]],
    ) -> None:
        self.connection, self.get = connection, get
        self._subject, self._deliver, self._create = subject, deliver, create
        self._inbox = connection.client.new_inbox()
        self._pulls: deque[_Pull] = deque()
        self._asked = self._room = 0
        self._scheduled = self._closed = self._is_refused = False
        self._mending: asyncio.Task[None] | None = None
        self._mended_at = 0.0
        self._loop = asyncio.get_running_loop()

    async def open(self) -> None:
        self._max_batch = await self._create()
        self._sid = await self.connection.client.listen(self._inbox, self._on_message)
        self.connection.on_restart.add(self._restart)
        self._tick()

    @property
    def is_broken(self) -> bool:
        return self._is_refused or self._mending is not None

    def want(self, room: int) -> None:
        self._room = room
        if self._asked * 2 < room and not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._pull)

    def _pull(self) -> None:
        self._scheduled = False
        if self._closed or self._mending or not self.connection.client.is_connected:
            return
        while (batch := min(self._room - self._asked, self._max_batch)) > 0:
            self._asked += batch
            self._pulls.append(_Pull(batch, time.monotonic() + EXPIRY))
            self.connection.send(self._subject, b'{"batch":%d,"expires":%d}' % (batch, EXPIRY * 1e9), self._inbox)

    def _on_message(self, message: Message) -> None:
        if not message.reply:
            return self._on_status(message)
        if self._is_refused:
            self._on_recovery()
        if self._pulls:
            self._asked -= 1
            self._pulls[0].left -= 1
            if not self._pulls[0].left:
                self._pulls.popleft()
        self._room -= 1
        # $JS.ACK.<stream>.<consumer>.<attempt>.<seq>.<n>.<time>.<pending>, or with two more tokens in front
        tokens = message.reply.split(".")
        attempt, seq, _, stamp, pending = tokens[4:] if len(tokens) == 9 else tokens[6:11]
        number, stored_at = int(seq), int(stamp) / 1e9
        receipt = _Receipt(self, message.reply, message.subject, number, stored_at, self.connection.epoch)
        relayed = RELAYED in message.headers
        return self._deliver(
            Delivery(
                message.subject,
                number,
                message.data,
                stored_at,
                relayed,
                attempt=int(attempt),
                pending=int(pending),
                respond=receipt.respond,
            )
        )

    def _on_status(self, message: Message) -> None:
        """The oldest pull is over."""
        self._drop_oldest()
        if message.status == _EXPIRED:
            self._on_recovery()
            self.want(self._room)
        elif b"Exceeded" in message.headers and self._mended_at > time.monotonic() - 2:
            self._on_refusal(BusError(f"JetStream refuses to deliver: {message.reason}."))
        else:  # the consumer is deleted, has a new leader or new limits, or nobody listens
            self._mend(DELETION_TIME)

    def _drop_oldest(self) -> None:
        if self._pulls:
            self._asked -= self._pulls.popleft().left

    def _tick(self) -> None:
        if denial := self.connection.take_denial(self._subject):
            self._on_refusal(denial)
            self._forget_pulls()
        elif self._pulls and self._pulls[0].ends + 0.5 < time.monotonic():  # not even its end has come
            self._forget_pulls()
            self._mend(0, may_have_restarted=True)
        self.want(self._room)
        self._timer = self._loop.call_later(0.5, self._tick)

    def _forget_pulls(self) -> None:
        self._pulls.clear()
        self._asked = 0

    def _restart(self) -> None:
        self._forget_pulls()
        self._mend(0)

    def _mend(self, pause: float, may_have_restarted: bool = False) -> None:
        if not (self._mending or self._closed):
            self._mending = self.connection.background.start(self._create_again(pause, may_have_restarted))

    async def _create_again(self, pause: float, may_have_restarted: bool) -> None:
        await asyncio.sleep(pause)
        while True:
            try:
                self._max_batch = await self._create()
                break
            except BusError as error:
                self._on_refusal(type(error)(f"A queue's consumer cannot be made again. {error}"))
                await asyncio.sleep(0.5)
        self._mending, self._mended_at = None, time.monotonic()
        if may_have_restarted:
            self.connection.suspect_restart()
        self.want(self._room)

    def _on_refusal(self, error: BusError) -> None:
        self._is_refused = True
        self.connection.faults.report(self, error)

    def _on_recovery(self) -> None:
        self._is_refused = False
        self.connection.faults.clear(self)

    async def close(self) -> None:
        self._closed = True
        self._timer.cancel()
        self.connection.on_restart.discard(self._restart)
        if self._mending:
            self._mending.cancel()
        await self.connection.client.stop_listening(self._sid, drain=True)


class _Receipt(Struct, gc=False):
    """A server that has lost writes gives their numbers to new messages, which our response must not hit."""

    puller: Puller
    reply: str
    subject: str
    seq: int
    time: float
    epoch: int

    def respond(self, body: bytes) -> None:
        connection = self.puller.connection
        if self.epoch == connection.epoch:
            connection.send(self.reply, body)
        elif connection.client.is_connected:
            connection.background.start(self._respond_if_there(body))

    async def _respond_if_there(self, body: bytes) -> None:
        connection = self.puller.connection
        epoch = connection.epoch
        with suppress(BusError):
            if Stored(self.subject, self.seq, b"", self.time).is_same(await self.puller.get(self.seq)):
                self.epoch = epoch
                connection.send(self.reply, body)
