"""An agent's new tasks as one worker reads them: a lane for each priority, and the most urgent gets the next slot.

A lane other than the plain one has no consumer until a task is seen in it, so an agent that gets none pays nothing.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from protolink_bus.background import Background, log
from protolink_bus.bus import Consumer, Delivery
from protolink_bus.bus.watch import Notifier
from protolink_bus.engine.environment import Environment
from protolink_bus.errors import BusError
from protolink_bus.mesh.precedence import Precedence
from protolink_bus.mesh.subjects import HIGH, LANES, LOW, PLAIN

LOOK_EVERY = 60.0
"""The notice of a lane's first task can be lost."""
MOMENT = 0.02
KEPT_FOR = 0.1
"""After that, a task that has found no slot is given back, since another replica may have one."""
AWAITED_FOR = 1.0
"""The longest that a free slot is kept for a lane which delivers nothing."""


class Holder(Protocol):
    def hold(self, delivery: Delivery) -> bool: ...
    def give_back(self, message: Delivery) -> None: ...


class _Lane:
    consumer: Consumer | None = None

    def __init__(self, name: str, has_more: bool) -> None:
        self.name, self.rank = name, {HIGH: 0, LOW: 2}.get(name, 1)
        self.ready: deque[Delivery] = deque()
        self.has_more = has_more
        """As far as we know, the server has tasks in it."""
        self.since = self.heard_at = time.monotonic()

    @property
    def is_waiting(self) -> bool:
        return bool(self.ready) or self.has_more

    def order(self) -> tuple[int, bool, int]:
        return self.rank, not self.ready, self.ready[0].seq if self.ready else 0


class Lanes:
    """`start` gets a message with a slot, and whether this is its first delivery."""

    def __init__(
        self, environment: Environment, agent: str, holder: Holder, start: Callable[[Delivery, bool], None]
    ) -> None:
        self._environment, self._slots, self._mesh = environment, environment.slots, environment.mesh
        self._agent, self._holder, self._start = agent, holder, start
        self._lanes: dict[str, _Lane] = {}
        self._stop_listening: dict[str, Callable[[], None]] = {}
        self._precedence, self._notifier, self._background = Precedence(), Notifier(), Background()
        self._is_pulling = self._is_filling = False
        self._next_look = 0.0

    @property
    def expects_tasks(self) -> bool:
        return len(self._lanes) > 1 and any(lane.is_waiting for lane in self._lanes.values())

    async def open(self) -> None:
        self._lanes[PLAIN] = plain = _Lane(PLAIN, has_more=False)
        await self._consume(plain)
        for name in LANES[1:]:
            subject = self._mesh.subjects.lane(self._agent, name)
            self._stop_listening[name] = await self._mesh.bus.subscribe(subject, partial(self._add, name))
        await self._look_for_lanes()

    def pull(self) -> None:
        self._is_pulling = True
        self._mesh.bus.on_reconnect.add(self._look_soon)
        self._background.keep(self._keep_up())
        self._fill()

    def close(self) -> list[Consumer]:
        """Gives the consumers, for the caller to close."""
        lanes, self._is_pulling = self._lanes.values(), False
        self._mesh.bus.on_reconnect.discard(self._look_soon)
        self._background.cancel()
        while self._stop_listening:
            self._stop_listening.popitem()[1]()
        consumers = [lane.consumer for lane in lanes if lane.consumer]
        for lane in lanes:
            lane.consumer = None
            self._give_back(lane)
        return consumers

    # Sharing out the slots

    def _on_task(self, lane: _Lane, delivery: Delivery) -> None:
        if not self._holder.hold(delivery):
            self._fill()
        elif len(self._lanes) == 1:
            is_first = delivery.attempt == 1
            self._slots.take(partial(self._start, delivery, is_first), is_first)
        else:
            if not lane.ready:
                lane.heard_at = time.monotonic()
            if not lane.is_waiting:
                lane.since = lane.heard_at
            lane.ready.append(delivery)
            lane.has_more = delivery.pending > 0
            self._fill()

    def _fill(self, *_: object) -> None:
        """Start what can be started, and tell each consumer how much to take."""
        slots, lanes = self._slots, self._lanes.values()
        if self._is_filling or not self._is_pulling:
            return
        if len(lanes) == 1 and (plain := self._lanes[PLAIN].consumer):
            slots.changed = plain.want
            plain.want(slots.free)
            return
        slots.changed, self._is_filling = self._fill, True
        try:
            chosen = self._start_ready()
        finally:
            self._is_filling = False
        for lane in lanes:
            room = slots.free if chosen is None or lane.rank <= chosen.rank else 0
            if lane.consumer:  # an empty lane always asks for one, or we would not hear of an urgent task
                lane.consumer.want((room if lane.is_waiting else max(room, 1)) - len(lane.ready))
        if chosen:
            self._notifier.notify()

    def _start_ready(self) -> _Lane | None:
        """Gives the lane that the next slot is for."""
        while waiting := self._waiting():
            chosen = self._precedence.choose(waiting)
            if not (chosen.ready and self._slots.free):
                return chosen
            self._precedence.serve(chosen, waiting)
            delivery = chosen.ready.popleft()
            self._slots.take(partial(self._start, delivery, delivery.attempt == 1))
        return None

    def _waiting(self) -> list[_Lane]:
        return sorted((lane for lane in self._lanes.values() if lane.is_waiting), key=_Lane.order)

    def _give_back(self, lane: _Lane) -> None:
        while lane.ready:
            lane.has_more = True
            self._holder.give_back(lane.ready.popleft())

    # Upkeep

    async def _keep_up(self) -> None:
        while True:
            await self._notifier.wait(1 if self.expects_tasks else LOOK_EVERY)
            with suppress(BusError):
                if time.monotonic() >= self._next_look:
                    await self._look_for_lanes()
                await self._open_lanes()
                if self.expects_tasks:
                    await self._review()

    async def _review(self) -> None:
        """Neither a task nor a slot may be kept waiting for long by what we only believe."""
        began, waiting = time.monotonic(), self._waiting()
        chosen, had_slot = self._precedence.choose(waiting), self._slots.free
        await asyncio.sleep(MOMENT)
        if had_slot and chosen.heard_at < began and not chosen.ready:  # another replica may have emptied it
            while time.monotonic() < began + AWAITED_FOR and chosen.heard_at < began:
                if not (await self._mesh.queues.backlog(self._agent, chosen.name)).waiting:
                    break
                await asyncio.sleep(MOMENT)
            chosen.has_more &= chosen.heard_at >= began
            self._fill()
        if not self._slots.free and self._mesh.registry.has_others(self._agent, self._environment.replica):
            for lane in self._lanes.values():
                if lane.heard_at < time.monotonic() - KEPT_FOR:
                    self._give_back(lane)
                elif lane.ready:
                    self._notifier.notify()

    def _look_soon(self) -> None:
        self._next_look = 0
        self._notifier.notify()

    async def _look_for_lanes(self) -> None:
        self._next_look = time.monotonic() + LOOK_EVERY
        unopened = [name for name in LANES if name not in self._lanes]
        for name in await self._mesh.queues.lanes_in_use(self._agent, unopened):
            self._add(name)
        self._notifier.notify()

    def _add(self, name: str, *_: object) -> None:
        if name not in self._lanes:
            self._lanes[PLAIN].has_more = True  # we have not kept track
            self._lanes[name] = _Lane(name, has_more=True)
            self._notifier.notify()
            self._fill()

    async def _open_lanes(self) -> None:
        for lane in [each for each in self._lanes.values() if each.consumer is None]:
            if stop := self._stop_listening.pop(lane.name, None):
                stop()
            try:
                await self._consume(lane)
            except BusError as error:
                log().error("a lane of tasks cannot be read", agent=self._agent, lane=lane.name, cause=str(error))
                lane.has_more = False
            self._fill()

    async def _consume(self, lane: _Lane) -> None:
        deliver = partial(self._on_task, lane)
        lane.consumer = await self._mesh.queues.consume(self._agent, self._mesh.settings.lease, deliver, lane.name)
