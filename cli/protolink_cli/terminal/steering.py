"""Sends the lines that are typed while a turn runs, to steer it."""

import asyncio
import select
import sys
from collections.abc import Awaitable, Callable

from protolink_bus import AgentClient
from protolink_cli.terminal.prompts import Request, ask_person, read_line


class Steering:
    def __init__(self, send: Callable[[str], Awaitable[str]]) -> None:
        self._send = send
        self._keyboard = asyncio.Lock()
        self.sent: list[str] = []

    async def listen(self) -> None:
        while True:
            await asyncio.sleep(0.02)
            async with self._keyboard:
                if select.select([sys.stdin], [], [], 0)[0] and (line := await read_line("")):
                    self.sent.append(await self._send(line))

    async def ask_person(self, client: AgentClient, request: Request) -> bool:
        """What is typed then is the answer."""
        async with self._keyboard:
            return await ask_person(client, request)
