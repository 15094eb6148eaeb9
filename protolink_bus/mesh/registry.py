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

READS_SIGNALS = "signal_queue"
"""A card's capability."""
_TRUSTED_FOR = 2.0
OUT_OF_SIGHT = 15.0
"""No heartbeat is stored while a cluster elects a leader, so for this long a silent worker may well be alive."""


def card_digest(card: AgentCard) -> str:
    return short_hash(canonical(card))


class Registry:
    def __init__(self, bus: Bus, subjects: Subjects) -> None:
        self._bus, self._subjects = bus, subjects
        self._stream = subjects.registry_stream
        self._mirror = Mirror(bus, self._stream, f"{subjects.registry}.>", self._apply, self._reset)
        self._following = self._is_live = False
        self._ahead = 0.0
        """How far the server's clock is ahead of our monotonic one."""
        self._cards: dict[str, tuple[AgentCard, str]] = {}
        self._beats: dict[str, tuple[Heartbeat, float]] = {}
        self._overdue: dict[str, tuple[Heartbeat, float]] = {}
        self._confirmed: dict[str, float] = {}
        self._view: dict[str, AgentCard] = {}
        self._view_expires = 0.0

    async def follow(self, owner: Background) -> None:
        """Keep a copy up to date, so that reads cost no round trip."""
        await self._set_clock()
        await self._mirror.follow(self._subjects.registry_notices, owner)
        self._following = self._is_live = True

    async def now(self) -> float:
        """By the server's clock, which stamps the heartbeats. Ours may be wrong."""
        return await self._bus.now(self._stream)

    async def _set_clock(self) -> None:
        self._ahead = await self.now() - time.monotonic()

    def _reset(self) -> None:
        self._cards, self._beats, self._confirmed, self._view_expires, self._is_live = {}, {}, {}, 0, False

    async def cards(self) -> dict[str, AgentCard]:
        """Every card by name, with its live replicas. The same object for as long as nothing has changed."""
        if not self._following:
            await self._set_clock()
            await self._mirror.catch_up()
        elif self._mirror.behind:
            await self._mirror.settled()
        elif not self._is_live:  # it has been read anew
            self._is_live = True
        if time.monotonic() >= self._view_expires:
            self._rebuild()
        return self._view

    def doubt(self) -> None:
        self._mirror.doubt()

    async def require(self, agent: str) -> None:
        """Raise unless an agent of this name is registered, whether or not it is up."""
        if agent in self._cards if self._following else self._confirmed.get(agent, 0) > time.monotonic():
            return
        if not await self.has_card(agent):
            known = [name for name, card in (await self.cards()).items() if card.advertised]
            raise NotFoundError(f"No agent named {agent[:200]!r} is registered.{suggest(agent[:200], known)}")
        self._confirmed[agent] = time.monotonic() + _TRUSTED_FOR

    async def reads_signals(self, agent: str) -> bool:
        """Whether it has a queue of signals, and no replica that would leave that unread."""
        card = (await self.cards()).get(agent)
        if not (card and card.capabilities.get(READS_SIGNALS)):
            return False
        return all(self._beats[each][0].held is not None for each in card.outdated_replicas if each in self._beats)

    def has_others(self, agent: str, replica: str) -> bool:
        """Whether another replica serves it, as far as is known now."""
        live = (beat for name, (beat, expires) in self._beats.items() if name != replica and expires > time.monotonic())
        return any(agent in beat.agents for beat in live)

    def may_be_out_of_sight(self, agent: str) -> bool:
        """Whether a replica has fallen silent only lately, and has not said that it leaves."""
        since = time.monotonic() - OUT_OF_SIGHT
        return any(agent in beat.agents and expired > since for beat, expired in self._overdue.values())

    async def others_may_have(self, agent: str, replica: str, tools: set[str]) -> bool:
        """For a replica that lacks them. Those with the newest card are waited for, even while they are down."""
        if (card := (await self.cards()).get(agent)) is None:
            return False
        is_outdated = replica in card.outdated_replicas
        if is_outdated and tools <= {each.id for each in card.skills}:
            return True
        if is_outdated and len(card.replicas) > len(card.outdated_replicas):  # a card need not list its tools
            return True
        beats = (self._beats[each][0] for each in card.outdated_replicas if each != replica and each in self._beats)
        # One that has only just become outdated has not listed its tools yet. Release 0.1.0 never does.
        return any(tools <= set(each.tools.get(agent, tools)) for each in beats if each.held is not None)

    def held(self, agent: str) -> int:
        """How many messages its replicas last said that they hold."""
        return sum((beat.held or {}).get(agent, 0) for beat, _ in self._beats.values())

    def lacks_room(self, agent: str) -> bool:
        return any(beat.lacks_room and agent in beat.agents for beat, _ in self._beats.values())

    async def has_card(self, agent: str) -> bool:
        stored = await self._bus.last(self._stream, self._key("cards", agent[:200]))
        return bool(stored and stored.data)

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

    async def forget_replicas(self, age: float) -> None:
        before = await self.now() - age
        async for message in self._bus.scan(self._stream, f"{self._subjects.registry}.replicas.*"):
            if message.time < before:
                await self._bus.delete(self._stream, message.seq)

    def _key(self, kind: str, name: str) -> str:
        return f"{self._subjects.registry}.{kind}.{token(name)}"

    def _apply(self, message: Stored) -> None:
        kind, name = message.subject.split(".")[-2:]
        if kind not in ("cards", "replicas"):
            return
        name = untoken(name)
        try:
            if kind == "replicas":
                self._overdue.pop(name, None)
            if not message.data:
                (self._cards if kind == "cards" else self._beats).pop(name, None)
            elif kind == "cards" and (card := msgspec.json.decode(message.data, type=AgentCard)).name == name:
                self._cards[name] = (card, card_digest(card))
            elif kind == "replicas":
                beat, before = msgspec.json.decode(message.data, type=Heartbeat), self._beats.get(name)
                # One that we saw arrive is fresh, whatever any clock says.
                age = 0 if self._is_live else max(0, time.monotonic() + self._ahead - message.time)
                self._beats[name] = (beat, time.monotonic() + beat.lease - age)
                if before and before[0].agents == beat.agents and before[1] > time.monotonic():
                    return
        except (msgspec.DecodeError, ValueError, RecursionError):
            return
        self._view_expires = 0

    def _rebuild(self) -> None:
        known, now = self._overdue | self._beats, time.monotonic()
        self._beats = {name: beat for name, beat in self._beats.items() if beat[1] > now}
        self._overdue = {name: beat for name, beat in known.items() if now - OUT_OF_SIGHT < beat[1] <= now}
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
