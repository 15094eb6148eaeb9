"""Starting the three agents on a bus of their own."""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import IO

from protolink_bus import AgentClient, ProtolinkError, Settings, Worker
from protolink_cli.local_server import LocalServer, find_server, local_server
from protolink_cli.processes import child
from protolink_cli.running import first

AGENTS = ("orchestrator", "planner", "coder")


class Team:
    client: AgentClient
    server: LocalServer | None = None
    """With no nats-server in reach there is none, and the agents share this process and a bus in memory."""

    def __init__(self, stack: AsyncExitStack) -> None:
        self._stack = stack
        self._logs: dict[str, IO[bytes]] = {}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    async def start(self, agent: str) -> None:
        """What `protolink-bus serve protolink_assistant.AGENT` does."""
        log = self._logs[agent] = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        command = sys.executable, "-m", "protolink_cli", "serve", f"{__package__}.{agent}"
        # Not in the workspace, whose modules would be imported in place of ours.
        started = child(*command, cwd=Path(__file__).parents[1], stdout=subprocess.DEVNULL, stderr=log)
        self.processes[agent] = await self._stack.enter_async_context(started)

    def kill(self, agent: str) -> None:
        self.processes.pop(agent).kill()

    async def watch(self) -> None:
        """Raise as soon as a process ends by itself."""
        while True:
            for agent, process in self.processes.items():
                if process.poll() is not None:
                    self._logs[agent].seek(0)
                    said = self._logs[agent].read().decode(errors="replace").strip().rpartition("\n")[2]
                    why = said.removeprefix("protolink-bus: ") or f"Its exit status is {process.returncode}."
                    raise ProtolinkError(f"The {agent} has stopped. {why}")
            await asyncio.sleep(0.1)

    async def _ready(self) -> None:
        while len(await self.client.discover()) < len(AGENTS):
            await asyncio.sleep(0.05)


@asynccontextmanager
async def assemble(workspace: Path, **variables: str | None) -> AsyncIterator[Team]:
    """The agents take their settings from the environment, to which `variables` are added."""
    # On a shared bus, another folder's coder would take this one's tasks.
    for setting in fields(Settings):
        os.environ.pop(Settings.variable(setting.name), None)
    os.environ.update({name: value for name, value in variables.items() if value}, CODE_WORKSPACE=str(workspace))
    async with AsyncExitStack() as stack:
        team = Team(stack)
        if find_server():
            team.server = await stack.enter_async_context(local_server())
            os.environ["NATS_URL"] = team.server.url
            for agent in AGENTS:
                await team.start(agent)
        else:
            os.environ["NATS_URL"] = "memory://code-assistant"
            agents = [getattr(import_module(f"{__package__}.{name}"), name) for name in AGENTS]
            await stack.enter_async_context(Worker(*agents))
        team.client = await stack.enter_async_context(AgentClient())
        await first(team._ready(), team.watch())
        yield team
