"""Calls of the JetStream API, which ride out restarts and elections."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Collection
from datetime import datetime
from typing import Any

import msgspec

from protolink_bus.bus.nats.connection import Connection
from protolink_bus.errors import BusError, BusUnavailableError, StoreFullError

# JetStream's error codes
WRONG_FENCE = {10071, 10164}
FULL = {10002, 10023, 10028, 10047, 10077}
NO_MESSAGE = {10037, 10043, 10057}
NOT_ENABLED = {10039, 10076}
NO_STREAM, EXISTS, NOT_CLUSTERED, NO_PEERS, NO_SPACE = 10059, 10058, 10074, 10005, 10047
NO_CONSUMER = 10014

DELETION_TIME = 0.5
"""The server tells of a deletion before it removes the folder, and would take that of a successor with it."""


class Error(msgspec.Struct):
    code: int
    err_code: int = 0
    description: str = ""

    def exception(self) -> BusError:
        if self.err_code in FULL:
            return StoreFullError(f"JetStream has no room ({self.description}). Nothing was stored or dropped.")
        return BusError(f"JetStream refused: {self.description} ({self.err_code}).")


class StoredMessage(msgspec.Struct):
    subject: str
    seq: int
    time: datetime
    data: bytes = b""
    hdrs: bytes = b""


class Response(msgspec.Struct):
    """The fields that we read, of every response."""

    error: Error | None = None
    message: StoredMessage | None = None
    config: dict[str, Any] = {}
    state: dict[str, Any] = {}
    cluster: dict[str, Any] = {}
    total: int = 0
    ts: datetime | None = None
    # Of a consumer
    num_pending: int = 0
    num_ack_pending: int = 0
    num_waiting: int = 0
    delivered: dict[str, Any] = {}
    ack_floor: dict[str, Any] = {}
    # Of an account
    storage: int = 0
    limits: dict[str, Any] = {}
    tiers: dict[str, "Response"] = {}


decode = msgspec.json.Decoder(Response).decode


class Api:
    def __init__(self, connection: Connection, patience: float) -> None:
        self.connection, self.patience = connection, patience
        self.is_replicated = False

    @property
    def is_patient(self) -> bool:
        return self.patience == math.inf

    async def attempts(self) -> AsyncIterator[None]:
        """Once for each try, with a growing pause between, for as long as our patience lasts."""
        connection, deadline, pause = self.connection, time.monotonic() + self.patience, 0.02
        while not connection.client.is_closed and time.monotonic() < deadline:
            if connection.client.is_connected:
                yield
            await asyncio.sleep(pause)
            pause = min(pause * 2, 0.5)
        if refusal := connection.faults.current:
            raise type(refusal)(*refusal.args)
        state = "is closed" if connection.client.is_closed else f"gave no answer for {self.patience:g} s"
        raise BusUnavailableError(f"The connection to JetStream at {connection.shown_url} {state}.")

    async def call(self, operation: str, body: Any = None, *, expect: Collection[int] = ()) -> Response:
        """Call until it answers. An error that is not in `expect` is raised."""
        connection, was_silent = self.connection, False
        data = b"" if body is None else msgspec.json.encode(body)
        async for _ in self.attempts():
            if not (reply := await connection.request(f"{connection.api}.{operation}", data)):
                was_silent = True
                continue
            if was_silent:
                connection.suspect_restart()
            response = decode(reply.data)
            if self.is_replicated and response.state and not response.cluster.get("leader"):
                continue  # during an election any replica describes a stream, and it may lag
            if not (error := response.error) or error.err_code in expect:
                return response
            if error.code != 503 or error.err_code in FULL | NOT_ENABLED:
                raise error.exception()
        raise AssertionError
