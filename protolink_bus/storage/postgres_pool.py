"""Connections to Postgres. This module imports psycopg, so load it on first use."""

import asyncio
import os
import selectors
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from psycopg import AsyncConnection, AsyncRawCursor
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq import TransactionStatus

from protolink_bus.storage.connected import COMMAND_SECONDS, CONNECT_SECONDS

MAX_CONNECTIONS = 8
IDLE_SECONDS = 120
"""A connection is not used after a longer rest, since a firewall may have dropped it without a word."""


class Pool:
    """psycopg's own pool connects in the background, so its callers get a timeout where they need the cause."""

    def __init__(self, url: str) -> None:
        has_timeout = "connect_timeout" in conninfo_to_dict(url) or os.environ.get("PGCONNECT_TIMEOUT")
        self._address = url if has_timeout else make_conninfo(url, connect_timeout=CONNECT_SECONDS)
        self._slots = asyncio.Semaphore(MAX_CONNECTIONS)
        self._idle: deque[tuple[AsyncConnection, float]] = deque()

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[AsyncConnection]:
        async with self._slots:
            connection = await self._reuse() or await self._connect()
            try:
                async with asyncio.timeout(COMMAND_SECONDS):
                    yield connection
            finally:
                if connection.info.transaction_status is TransactionStatus.IDLE:
                    self._idle.append((connection, time.monotonic()))
                else:
                    await connection.close()

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop()[0].close()

    async def _connect(self) -> AsyncConnection:
        # Nothing is prepared: behind PgBouncer, each transaction may run in another session.
        return await AsyncConnection.connect(
            self._address, autocommit=True, prepare_threshold=None, cursor_factory=AsyncRawCursor
        )

    async def _reuse(self) -> AsyncConnection | None:
        while self._idle:
            connection, since = self._idle.popleft()
            if time.monotonic() - since < IDLE_SECONDS and _is_silent(connection):
                return connection
            await connection.close()
        return None


def _is_silent(connection: AsyncConnection) -> bool:
    """A server that speaks unasked is saying goodbye. A put cannot be sent again, so we look before we send."""
    with selectors.DefaultSelector() as selector:
        selector.register(connection.fileno(), selectors.EVENT_READ)
        return not selector.select(0)
