"""A worker's entries in the registry: its agents' cards, and its heartbeat."""

from collections.abc import Sequence
from contextlib import suppress

from protolink_bus.bus.watch import Notifier
from protolink_bus.data.wire import Heartbeat
from protolink_bus.errors import ProtolinkError
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.registry import card_digest
from protolink_bus.worker.dispatcher import Dispatcher


class Presence:
    def __init__(self, mesh: Mesh, replica: str, dispatchers: Sequence[Dispatcher]) -> None:
        self._mesh, self._replica, self._dispatchers = mesh, replica, dispatchers
        self._cards = {each.agent.name: each.served.card for each in dispatchers}
        self._digests = {name: card_digest(card) for name, card in self._cards.items()}

    async def register(self, agent: str) -> None:
        await self._mesh.registry.register(self._cards[agent])

    async def beat(self) -> None:
        held = {each.agent.name: len(each.intake.held) for each in self._dispatchers if each.intake.held}
        await self._mesh.registry.beat(self._replica, Heartbeat(self._mesh.settings.lease, self._digests, held))

    async def keep_up(self) -> None:
        bus = self._mesh.bus
        async with (reconnected := Notifier()).on(bus):
            while True:
                await reconnected.wait(self._mesh.settings.lease / 4)
                if bus.faults.current:  # a worker that is refused its queues must not pass for one that is up
                    continue
                for chore in self._register_changes, self.beat, self._restore_cards:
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

    async def _restore_cards(self) -> None:
        """The server may have lost them, or somebody has removed them while we were cut off."""
        stored = await self._mesh.registry.cards()
        for agent in self._cards:
            if agent not in stored and not await self._mesh.registry.has_card(agent):
                await self.register(agent)
