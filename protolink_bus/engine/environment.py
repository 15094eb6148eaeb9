"""What the executions of one agent share in a worker."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field

from protolink_bus.background import Background
from protolink_bus.engine.abandoned import Abandoned
from protolink_bus.engine.quarantine import Quarantine
from protolink_bus.engine.sinks import Sinks
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.limits import Line


class Slots:
    """Room for so many tasks. Those who find none are served in order, and new tasks last."""

    def __init__(self, capacity: int) -> None:
        self.free = capacity
        self.changed: Callable[[int], None] = lambda free: None
        self._begun: deque[Callable[[], None]] = deque()
        self._new: deque[Callable[[], None]] = deque()

    def take(self, granted: Callable[[], None], is_new: bool = False) -> None:
        if self.free:
            self.free -= 1
            self.changed(self.free)
            granted()
        else:
            (self._new if is_new else self._begun).append(granted)

    async def wait(self, timeout: float) -> bool:
        """Whether it has got one in that time."""
        is_granted = asyncio.Event()
        self.take(is_granted.set)
        with suppress(TimeoutError):
            await asyncio.wait_for(is_granted.wait(), timeout)
        if not is_granted.is_set():
            self._begun.remove(is_granted.set)
        return is_granted.is_set()

    def give_back(self) -> None:
        if waiting := self._begun or self._new:
            waiting.popleft()()
        else:
            self.free += 1
            self.changed(self.free)


@dataclass
class Environment:
    mesh: Mesh
    replica: str
    version: str
    """Of the agent's code."""
    slots: Slots
    background: Background
    sinks: Sinks | None = None
    quarantine: Quarantine = field(default_factory=Quarantine)
    line: Line | None = None
    """That of an agent with limits."""
    abandoned: Abandoned = field(default_factory=Abandoned)
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    thread: int = field(default_factory=threading.get_ident)
    waiting: int = 0
    """How many tasks wait in memory."""
    asking: int = 0
    """How many wait to hear whether they have a place."""
    context: Context = field(init=False)
    """For the engine's own callbacks, which must not count as those of the code that caused them."""

    def __post_init__(self) -> None:
        self.context = self.background.context.copy()
        self._writes: list[Callable[[], None]] = []

    def write_soon(self, write: Callable[[], None]) -> None:
        """The writes of all journals share one callback."""
        if not self._writes:
            self.loop.call_soon(self._write_all, context=self.context)
        self._writes.append(write)

    def _write_all(self) -> None:
        writes, self._writes = self._writes, []
        for write in writes:
            write()
