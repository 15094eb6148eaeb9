"""Tasks that have been through several crashes run in ever smaller company, so that only the guilty one ends failed."""

import asyncio

GROUP = 25


class Quarantine:
    """Room for a group of suspects, or for one alone. They enter in order."""

    def __init__(self) -> None:
        self._room = GROUP
        self._door = asyncio.Lock()
        self._left = asyncio.Event()

    async def enter(self, places: int) -> None:
        async with self._door:
            while self._room < places:
                self._left.clear()
                await self._left.wait()
            self._room -= places

    def leave(self, places: int) -> None:
        self._room += places
        self._left.set()


def places_for(crashes: int, max_crashes: int) -> int:
    """None until a task's last two tries. It has the last to itself."""
    if crashes < 2 or crashes >= max_crashes:
        return 0
    return {1: GROUP, 2: 1}.get(max_crashes - crashes, 0)
