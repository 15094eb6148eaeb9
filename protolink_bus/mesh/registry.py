"""Agents' cards, and the heartbeats of the workers that serve them, in a KV bucket."""

import math
import time
from collections import defaultdict

import msgspec

from protolink_bus.background import Background
from protolink_bus.bus import Bus, Stored
from protolink_bus.bus.watch import Mirror
from protolink_bus.data.card import AgentCard
from protolink_bus.data.ids import short_hash
from protolink_bus.data.values import canonical, encode
from protolink_bus.data.wire import Heartbeat
from protolink_bus.errors import NotFoundError, TooLargeError, suggest
from protolink_bus.mesh.subjects import Subjects, token, untoken

_TRUSTED_FOR = 2.0


def card_digest(card: AgentCard) -> str:
    return short_hash(canonical(card))


class Registry:
    def __init__(self, bus: Bus, subjects: Subjects) -> None:
        self._bus, self._subjects = bus, subjects
        self._stream = subjects.registry_stream
        self._mirror = Mirror(bus, self._stream, f"{subjects.registry}.>", self._apply)
        self._following = False
        self._cards: dict[str, tuple[AgentCard, str]] = {}
        self._beats: dict[str, tuple[Heartbeat, float]] = {}
        self._confirmed: dict[str, float] = {}
        self._view: dict[str, AgentCard] = {}
        self._view_expires = 0.0

    async def follow(self, owner: Background) -> None:
        """Keep a copy up to date, so that reads cost no round trip."""
        await self._mirror.follow(self._subjects.registry_notices, owner)
        self._following = True

    async def cards(self) -> dict[str, AgentCard]:
        """Every card by name, with its live replicas. The same object for as long as nothing has changed."""
        if not self._following:
            await self._mirror.catch_up()
        elif self._mirror.behind:
            await self._mirror.settled()
        if time.monotonic() >= self._view_expires:
            self._rebuild()
        return self._view

    async def require(self, agent: str) -> None:
        """Raise unless an agent of this name is registered, whether or not it is up."""
        if agent in self._cards if self._following else self._confirmed.get(agent, 0) > time.monotonic():
            return
        stored = await self._bus.last(self._stream, self._key("cards", agent[:200]))
        if not stored or not stored.data:
            known = [name for name, card in (await self.cards()).items() if card.advertised]
            raise NotFoundError(f"No agent named {agent[:200]!r} is registered.{suggest(agent[:200], known)}")
        self._confirmed[agent] = time.monotonic() + _TRUSTED_FOR

    async def register(self, card: AgentCard) -> None:
        if len(data := encode(card)) > self._bus.max_payload:
            raise TooLargeError(f"The card of {card.name!r} takes {len(data)} bytes; {self._bus.max_payload} fit.")
        await self._bus.append(self._stream, self._key("cards", card.name), data)

    async def remove(self, agent: str) -> None:
        self._confirmed.pop(agent, None)
        await self._bus.append(self._stream, self._key("cards", agent), b"")

    async def beat(self, replica: str, heartbeat: Heartbeat | None) -> None:
        """Say that a worker is up or, with None, that it has left."""
        await self._bus.append(self._stream, self._key("replicas", replica), encode(heartbeat) if heartbeat else b"")

    async def forget_replicas(self, before: float) -> None:
        async for message in self._bus.scan(self._stream, f"{self._subjects.registry}.replicas.*"):
            if message.time < before:
                await self._bus.delete(self._stream, message.seq)

    def _key(self, kind: str, name: str) -> str:
        return f"{self._subjects.registry}.{kind}.{token(name)}"

    def _apply(self, message: Stored) -> None:
        kind, name = message.subject.split(".")[-2:]
        name = untoken(name)
        try:
            if not message.data:
                (self._cards if kind == "cards" else self._beats).pop(name, None)
            elif kind == "cards" and (card := msgspec.json.decode(message.data, type=AgentCard)).name == name:
                self._cards[name] = (card, card_digest(card))
            elif kind == "replicas":
                beat, before = msgspec.json.decode(message.data, type=Heartbeat), self._beats.get(name)
                # One that we saw arrive is fresh, whatever the server's clock says.
                age = 0 if self._following else max(0, time.time() - message.time)
                self._beats[name] = (beat, time.monotonic() + beat.lease - age)
                if before and before[0] == beat and before[1] > time.monotonic():
                    return
        except (msgspec.DecodeError, ValueError, RecursionError):
            return
        self._view_expires = 0

    def _rebuild(self) -> None:
        self._beats = {name: beat for name, beat in self._beats.items() if beat[1] > time.monotonic()}
        serving: dict[str, dict[str, str]] = defaultdict(dict)
        for replica, (beat, _) in sorted(self._beats.items()):
            for agent, digest in beat.agents.items():
                serving[agent][replica] = digest
        view = {
            name: msgspec.structs.replace(
                card,
                replicas=list(serving[name]),
                outdated_replicas=[replica for replica, served in serving[name].items() if served != digest],
            )
            for name, (card, digest) in sorted(self._cards.items())
        }
        self._view = self._view if view == self._view else view
        self._view_expires = min((expires for _, expires in self._beats.values()), default=math.inf)
