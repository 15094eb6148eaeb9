"""An A2A agent from elsewhere, as an agent of the mesh."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Unpack

import aiohttp
import msgspec
from yarl import URL

from protolink_bridges.outbound.peer import SILENCE, NoAnswerError, Peer, RemoteError
from protolink_bridges.outbound.relay import SEND, Relay, Sends, task_id_of
from protolink_bus import Agent, AgentSkill, Run, Task
from protolink_bus.agent_options import RemoteAgentOptions
from protolink_bus.errors import UsageError
from protolink_bus.telemetry import get_logger

_CANCEL_WITHIN = 20


class RemoteAgent(Agent):
    """Serve it like any agent. Its description and skills come from the card under `url`, read as the worker starts.

    `token_env` and `api_key_env` name the environment variables that hold a bearer token or an API key.
    The other options are `Agent`'s. A bridge does not open it to outside callers unless `expose_a2a=True`.
    """

    def __init__(
        self,
        name: str,
        url: str,
        *,
        token_env: str | None = None,
        api_key_env: str | None = None,
        **options: Unpack[RemoteAgentOptions],
    ) -> None:
        try:
            self._url = URL(url)
        except ValueError:
            self._url = URL()
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise UsageError(f"The URL of the remote agent {name!r} must begin with http:// or https://.")
        if self._url.user or self._url.password:
            raise UsageError(f"The URL of {name!r} holds a user or password. Give credentials by the environment.")
        with_default: RemoteAgentOptions = {"expose_a2a": False, **options}
        super().__init__(name, lifespan=self._connected, delegates=(), **with_default)
        self._variables, self._given = (token_env, api_key_env), options.keys()
        self._sends = Sends()
        self.handler(self._relay)
        self.on_abort(self._cancel)

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[None]:
        token, api_key = (name and self._credential(name) for name in self._variables)
        timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=SILENCE)
        # A reused connection may have been closed meanwhile, which would leave a send's outcome unknown for nothing.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
        jar = aiohttp.DummyCookieJar()
        async with aiohttp.ClientSession(connector=connector, timeout=timeout, cookie_jar=jar) as session:
            self._peer = Peer(session, self._url, token, api_key)
            await self._peer.connect()
            card = self._peer.card
            learned = {
                "description": card.description,
                "version": card.version,
                "input_formats": card.default_input_modes,
                "output_formats": card.default_output_modes,
                "skills": [
                    AgentSkill(each.id, each.description, None, None, each.tags, each.examples) for each in card.skills
                ],
            }
            self.card = msgspec.structs.replace(self.card, **{k: v for k, v in learned.items() if k not in self._given})
            yield

    def _credential(self, variable: str) -> str:
        value = os.environ.get(variable, "").strip()
        if not value or not value.isprintable():
            raise UsageError(f"The remote agent {self.name!r} needs its credential, on one line, in ${variable}.")
        return value

    async def _relay(self, task: Task, run: Run) -> Task:
        return await Relay(self._peer, run, self._sends).perform(task)

    async def _cancel(self, task_id: str, results: dict[str, Any]) -> None:
        """A remote agent that is out of reach does not keep the task here from ending."""
        try:
            async with asyncio.timeout(_CANCEL_WITHIN):
                remote_id = results.get(SEND)
                if remote_id is None and (sending := self._sends.get(task_id)) and not sending.cancelled():
                    with suppress(RemoteError):
                        remote_id = task_id_of(await sending)
                while isinstance(remote_id, str):
                    try:
                        await self._peer.call("CancelTask", id=remote_id)
                        return
                    except NoAnswerError as error:
                        await asyncio.sleep(error.retry_after or 3)
                    except RemoteError:  # it has ended
                        return
        except TimeoutError:
            get_logger().warning("a remote agent cannot be told to cancel", agent=self.name, task=task_id)
