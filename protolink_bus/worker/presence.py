"""A worker's entries in the registry: its agents' cards, and its heartbeat."""

import time
from collections.abc import Sequence
from contextlib import suppress

from protolink_bus.bus.watch import Notifier
from protolink_bus.data.wire import Heartbeat
from protolink_bus.errors import ProtolinkError
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.registry import card_digest
from protolink_bus.worker.dispatcher import Dispatcher

LEASES_UNSERVED = 6
"""How long a card stays once all its replicas are gone and others are up. They may only be restarting."""


class Presence:
    def __init__(self, mesh: Mesh, replica: str, dispatchers: Sequence[Dispatcher]) -> None:
        self._mesh, self._replica, self._dispatchers = mesh, replica, dispatchers
        self._cards = {each.agent.name: each.served.card for each in dispatchers}
        self._digests = {name: card_digest(card) for name, card in self._cards.items()}
        self._outdated: dict[str, float] = {}
        """The agents that have another card in the registry, and when a replica of that was last up."""

    async def register(self, agent: str) -> None:
        await self._mesh.schedules.restart_added(self._cards[agent])
        await self._mesh.registry.register(self._cards[agent])

    async def beat(self) -> None:
        held = {each.agent.name: len(each.intake.held) for each in self._dispatchers if each.intake.held}
        tools = {
            each.agent.name: [*each.served.tools] for each in self._dispatchers if each.agent.name in self._outdated
        }
        heartbeat = Heartbeat(self._mesh.settings.lease, self._digests, held, tools, self._mesh.room.holds_tasks_back)
        await self._mesh.registry.beat(self._replica, heartbeat)

    async def keep_up(self) -> None:
        bus = self._mesh.bus
        async with (reconnected := Notifier()).on(bus):
            while True:
                await reconnected.wait(self._mesh.settings.lease / 4)
                if bus.faults.current:  # a worker that is refused its queues must not pass for one that is up
                    continue
                for chore in self._register_changes, self._review_cards, self.beat:
                    with suppress(ProtolinkError):
                        await chore()

    async def _register_changes(self) -> None:
        """A card changes with the tools of an MCP server. That of a newer deploy stays."""
        registry = self._mesh.registry
        for card in (each.served.card for each in self._dispatchers):
            if card is not self._cards[card.name]:
                stored = (await registry.cards()).get(card.name)
                if stored and self._replica not in stored.outdated_replicas:
                    await registry.register(card)
                self._cards[card.name], self._digests[card.name] = card, card_digest(card)

    async def _review_cards(self) -> None:
        """Ours may have been lost, removed while we were cut off, or replaced by a replica that has since left."""
        registry, patience = self._mesh.registry, LEASES_UNSERVED * self._mesh.settings.lease
        if not await registry.has_card(next(iter(self._cards))):  # another process may have made the stream anew
            registry.doubt()
        cards, now = await registry.cards(), time.monotonic()
        for agent in self._cards:
            if (card := cards.get(agent)) is None:
                if not await registry.has_card(agent):
                    await self.register(agent)
            elif self._replica not in card.outdated_replicas:
                self._outdated.pop(agent, None)
            elif len(card.replicas) > len(card.outdated_replicas) or agent not in self._outdated:
                self._outdated[agent] = now
            elif now - self._outdated[agent] > patience:
                await self.register(agent)
