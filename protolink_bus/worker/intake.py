"""An agent's queues as one worker reads them, and the messages that it holds. Begun work gets a slot first."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from protolink_bus.bus import Consumer, Delivery
from protolink_bus.engine.environment import Environment
from protolink_bus.mesh.queues import Queued
from protolink_bus.mesh.subjects import SIGNALS
from protolink_bus.worker.lanes import Lanes

MAX_RETRY_DELAY = 5.0
SIGNALS_AHEAD = 64
"""Signals are taken with no slot free. Most need none, and the others are then there when one comes free."""
SLOT_PATIENCE = 1.0
"""After that, a signal that has found no slot is given back, since another replica may have one."""

Message = Delivery | Queued


class Intake:
    """`start` gets a message with a slot. `settle` gets a signal without one, and tells whether that was enough."""

    def __init__(
        self,
        environment: Environment,
        agent: str,
        start: Callable[[Delivery, bool], None],
        settle: Callable[[Delivery], Awaitable[bool]],
    ) -> None:
        self._environment, self._slots, self._mesh = environment, environment.slots, environment.mesh
        self._agent, self._start, self._settle = agent, start, settle
        self.held: dict[tuple[int, float], Delivery] = {}
        """By sequence and time, since a server that has lost writes uses their sequences again."""
        self._signals_ahead = 0
        self._consumers: list[Consumer] = []
        self.is_open = False
        self.lanes = Lanes(environment, agent, self, start)

    async def open(self) -> None:
        await self.lanes.open()
        self._signals = await self._mesh.queues.consume(
            self._agent, self._mesh.settings.lease, self._on_signal, SIGNALS
        )
        self._consumers.append(self._signals)

    def pull(self) -> None:
        self.is_open = True
        self._signals.want(SIGNALS_AHEAD)
        self.lanes.pull()

    def close(self) -> Awaitable[Any]:
        """No task starts from here on. Once awaited, the messages that were on their way have been sent back."""
        consumers, self._consumers, self.is_open = self._consumers, [], False
        return asyncio.gather(*(each.close() for each in consumers + self.lanes.close()))

    def hold(self, delivery: Delivery) -> bool:
        """False if there is nothing to do. One that comes again, as after an outage, only renews its lease."""
        is_new = (key := (delivery.seq, delivery.time)) not in self.held
        if is_new and not self.is_open:
            delivery.nak()
            return False
        self.held[key] = delivery
        return is_new

    def _on_signal(self, delivery: Delivery) -> None:
        is_new = self.hold(delivery)
        if is_new and self._slots.free:
            self._slots.take(partial(self._start, delivery, False))
        elif is_new:
            self._signals_ahead += 1
            self._environment.background.start(self._wait_with(delivery))
        self._signals.want(SIGNALS_AHEAD - self._signals_ahead)

    async def _wait_with(self, signal: Delivery) -> None:
        try:
            while not await self._settle(signal):
                if await self._slots.wait(SLOT_PATIENCE):
                    return self._start(signal, False)
                if not self.is_open or self._mesh.registry.has_others(self._agent, self._environment.replica):
                    return self.give_back(signal)
        finally:
            self._signals_ahead -= 1
            self._signals.want(SIGNALS_AHEAD - self._signals_ahead)

    def again(self, message: Message) -> None:
        """Handle it anew, as soon as there is a slot."""
        self._slots.take(partial(self._start, self.held[message.seq, message.time], False))

    def extend_leases(self) -> None:
        for delivery in self.held.values():
            delivery.extend()

    def ack(self, message: Message) -> None:
        self.held.pop((message.seq, message.time)).ack()

    def give_back(self, message: Message, delay: float = 0) -> None:
        self.held.pop((message.seq, message.time)).nak(delay)

    def forget(self, message: Message) -> None:
        """The message is another worker's. Acks are not fenced, so we send none of any kind."""
        del self.held[message.seq, message.time]

    def retry(self, message: Message) -> None:
        if delivery := self.held.pop((message.seq, message.time), None):
            delivery.nak(min(0.01 * 1.5 ** min(delivery.attempt, 30), MAX_RETRY_DELAY))
