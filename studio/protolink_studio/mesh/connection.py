"""The dashboard's client, which outlives the bus: it says at once when that is away, and takes it back."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, NoReturn

from protolink_bus import AgentClient, Settings
from protolink_bus.errors import BusUnavailableError, LoginError, ProtolinkError

from .reader import Reader

RETRY_SECONDS = 0.5


def describe(settings: Settings) -> dict[str, Any]:
    """Which bus this is, without the password or token that its URL may hold."""
    return {"url": settings.shown_url, "namespace": settings.namespace}


class Connection:
    """Each return of the bus gets a new client and reader, since the server may have come back with another store."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._bus, self._patience = describe(loaded := Settings.load(**settings)), loaded.outage_timeout
        self._refusal: LoginError | None = None
        self._is_refused = asyncio.Event()
        self._reader: Reader | None = None
        self._problem = ""
        self._tried = asyncio.Event()
        self._users: set[asyncio.Timeout] = set()

    @asynccontextmanager
    async def kept(self) -> AsyncIterator[None]:
        keeper = asyncio.create_task(self._stay_connected(), name="bus connection")
        try:
            yield
        finally:
            while keeper.cancel():  # nats-py swallows a cancel that comes while it connects or closes
                await asyncio.wait([keeper], timeout=1)

    async def watch(self) -> NoReturn:
        """Raises the cause once the server has refused our credentials for `outage_timeout`."""
        await self._is_refused.wait()
        assert self._refusal
        raise self._refusal

    async def status(self) -> dict[str, Any]:
        await self._tried.wait()
        return {**self._bus, "connected": self._reader is not None, "problem": self._problem}

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Reader]:
        """Raises `BusUnavailableError` if the bus is away, or as soon as it goes."""
        await self._tried.wait()
        if self._reader is None:
            raise BusUnavailableError(self._problem)
        try:
            async with asyncio.timeout(None) as user:
                self._users.add(user)
                yield self._reader
        except TimeoutError:
            if not user.expired():
                raise
            raise BusUnavailableError(self._problem) from None
        finally:
            self._users.discard(user)

    async def _stay_connected(self) -> None:
        refused_since = math.inf
        while True:
            try:
                async with AgentClient(name="dashboard", **self._settings) as client:
                    refused_since = math.inf
                    await self._serve(client)
            except ProtolinkError as error:
                self._problem = str(error)
                self._tried.set()
                if isinstance(error, LoginError):
                    refused_since = min(refused_since, time.monotonic())
                    if time.monotonic() - refused_since >= self._patience:
                        self._refusal = error
                        self._is_refused.set()
            await asyncio.sleep(RETRY_SECONDS)

    async def _serve(self, client: AgentClient) -> None:
        reader = Reader(client)
        self._reader, self._problem = reader, ""
        self._tried.set()
        try:
            while client.connected:
                await asyncio.sleep(0.05)
        finally:
            self._reader, self._problem = None, f"The connection to {self._bus['url']} is lost."
            while self._users:
                self._users.pop().reschedule(0)
            reader.close()
