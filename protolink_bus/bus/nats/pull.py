"""Takes messages from a durable consumer, never asking for more than there is room for."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from protolink_bus.bus.base import Consumer, Delivery
from protolink_bus.bus.nats.client import RELAYED, Message
from protolink_bus.bus.nats.connection import Connection

EXPIRY = 3.0
"""A pull can vanish with its server, so each lasts only this long."""


@dataclass(slots=True)
class _Pull:
    left: int
    ends: float


class Puller(Consumer):
    def __init__(self, connection: Connection, stream: str, name: str, deliver: Callable[[Delivery], None]) -> None:
        self._connection = connection
        self._subject = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{name}"
        self._deliver = deliver
        self._inbox = connection.client.new_inbox()
        self._pulls: deque[_Pull] = deque()
        self._asked = self._room = 0
        self._scheduled = self._closed = False
        self._loop = asyncio.get_running_loop()

    async def open(self) -> None:
        self._sid = await self._connection.client.listen(self._inbox, self._on_message)
        self._tick()

    def want(self, room: int) -> None:
        self._room = room
        if self._asked * 2 < room and not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._pull)

    def _pull(self) -> None:
        self._scheduled = False
        if (batch := self._room - self._asked) > 0 and not self._closed and self._connection.client.is_connected:
            self._asked += batch
            self._pulls.append(_Pull(batch, time.monotonic() + EXPIRY))
            self._connection.send(self._subject, b'{"batch":%d,"expires":%d}' % (batch, EXPIRY * 1e9), self._inbox)

    def _on_message(self, message: Message) -> None:
        if not message.reply:  # a status: the oldest pull is over. After a refusal, the next tick asks again.
            self._drop_oldest()
            if message.status == b"408":
                self.want(self._room)
            return
        if self._pulls:
            self._asked -= 1
            self._pulls[0].left -= 1
            if not self._pulls[0].left:
                self._pulls.popleft()
        self._room -= 1
        # $JS.ACK.<stream>.<consumer>.<attempt>.<seq>.<n>.<time>.<pending>, or with two more tokens in front
        tokens = message.reply.split(".")
        attempt, seq, _, stamp = tokens[4:8] if len(tokens) == 9 else tokens[6:10]
        relayed = RELAYED in message.headers
        respond = partial(self._connection.send, message.reply)
        self._deliver(
            Delivery(
                message.subject,
                int(seq),
                message.data,
                int(stamp) / 1e9,
                relayed,
                attempt=int(attempt),
                respond=respond,
            )
        )

    def _drop_oldest(self) -> None:
        if self._pulls:
            self._asked -= self._pulls.popleft().left

    def _tick(self) -> None:
        while self._pulls and self._pulls[0].ends + 0.5 < time.monotonic():
            self._drop_oldest()
        self.want(self._room)
        self._timer = self._loop.call_later(0.5, self._tick)

    def restart(self) -> None:
        self._pulls.clear()
        self._asked = 0
        self.want(self._room)

    async def close(self) -> None:
        self._closed = True
        self._timer.cancel()
        await self._connection.client.stop_listening(self._sid, drain=True)
