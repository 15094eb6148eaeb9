"""What all the tasks of one agent share in a worker."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from protolink_bus.background import Background
from protolink_bus.data.card import AgentCard
from protolink_bus.mesh import Mesh
from protolink_bus.runtime.sinks import Sinks
from protolink_bus.tools.tool import Tool

if TYPE_CHECKING:
    from protolink_bus.agent import Agent


class Slots:
    """Room for so many tasks. Those who find none are served in order."""

    def __init__(self, capacity: int) -> None:
        self.free = capacity
        self.changed: Callable[[int], None] = lambda free: None
        self._queue: deque[Callable[[], None]] = deque()

    def take(self, granted: Callable[[], None]) -> None:
        if self.free:
            self.free -= 1
            self.changed(self.free)
            granted()
        else:
            self._queue.append(granted)

    def give_back(self) -> None:
        if self._queue:
            self._queue.popleft()()
        else:
            self.free += 1
            self.changed(self.free)


@dataclass
class Host:
    agent: "Agent"
    card: AgentCard
    tools: dict[str, Tool]
    resources: Any
    """What the agent's lifespan yielded."""
    mesh: Mesh
    replica: str
    slots: Slots
    background: Background
    sinks: Sinks | None
    quarantine: asyncio.Lock
    """Tasks that have been through several crashes run one at a time, so that only the guilty one ends failed."""
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    thread: int = field(default_factory=threading.get_ident)
    lingering: int = 0
    cache: dict[str, Any] = field(default_factory=dict)
