"""When a deploy takes an agent's limits away, the tasks that they held back must still be woken."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from protolink_bus.errors import BusError
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.limits import LIMITS, let_all_go
from protolink_bus.mesh.limits.log import stem
from protolink_bus.mesh.subjects import untoken

LOOK_EVERY = 60.0


async def keep_clearing(mesh: Mesh, agents: Sequence[str]) -> None:
    """`agents` have no limits in this worker."""
    while True:
        is_changing = False
        with suppress(BusError):
            lines = await mesh.bus.subjects(mesh.subjects.records_stream, f"{stem(mesh, '*')}.*")
            cards = await mesh.registry.cards()
            for agent in {untoken(subject.split(".")[-3]) for subject in lines}.intersection(agents):
                is_changing = True
                if (card := cards.get(agent)) and LIMITS not in card.capabilities:
                    await let_all_go(mesh, agent)
            is_changing |= any(cards[agent].outdated_replicas for agent in agents if agent in cards)
        await asyncio.sleep(mesh.settings.lease / 2 if is_changing else LOOK_EVERY)
