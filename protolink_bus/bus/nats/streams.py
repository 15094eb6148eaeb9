"""Makes a mesh's streams within the limits of its account, and makes them again if they are lost."""

import asyncio
import re
from collections.abc import Collection, Sequence
from typing import Any

from protolink_bus.background import log
from protolink_bus.bus.base import Stream
from protolink_bus.bus.nats.api import (
    DELETION_TIME,
    EXISTS,
    NO_STREAM,
    NOT_CLUSTERED,
    NOT_ENABLED,
    Api,
    Response,
    decode,
)
from protolink_bus.errors import BusError, BusUnavailableError, PermissionDeniedError
from protolink_bus.settings import Settings

FORMAT = 1
MAX_CONSUMERS = 100_000
"""Unless a stream names a number, newer servers allow a thousand."""
DEFAULT_BYTES = 2**30
"""For a mesh whose account asks for a size, and has no limit of its own."""


class Streams:
    def __init__(self, api: Api, settings: Settings) -> None:
        self._api, self._connection, self._settings = api, api.connection, settings
        self._streams: dict[str, Stream] = {}
        self._restoring = asyncio.Lock()
        self.replicas = 1

    @property
    def last(self) -> Stream:
        """The stream that is made last, and that everyone may look at."""
        return next(reversed(self._streams.values()))

    async def ensure(self, streams: Sequence[Stream]) -> None:
        self._streams |= {stream.name: stream for stream in streams}
        if not self._connection.client.clustered:  # a lone server that does not answer will not do so later
            await self._check_jetstream()
        config = (await self._api.call(f"STREAM.INFO.{self.last.name}", expect=[NO_STREAM])).config
        config = config or await self._create_all()
        stored = re.search(r"format (\d+)", config.get("description", ""))
        if stored and int(stored[1]) > FORMAT:
            raise BusError(f"The store has format {stored[1]}, and this release reads {FORMAT}. Upgrade protolink-bus.")
        self.replicas = config["num_replicas"]
        self._api.is_replicated = self.replicas > 1
        self._check_fence(self.replicas > 1)

    async def _check_jetstream(self) -> None:
        connection, domain = self._connection, self._settings.domain
        reply = await connection.request(f"{connection.api}.STREAM.INFO.{self.last.name}", b"", timeout=2)
        if reply is None or ((error := decode(reply.data).error) and error.err_code in NOT_ENABLED):
            if domain:
                raise BusUnavailableError(f"The server at {connection.shown_url} reaches no domain {domain!r}.")
            raise BusUnavailableError(
                f"The server at {connection.shown_url} has no JetStream. Start it with -js or, on a leaf node, set"
                " the hub's domain."
            )

    def _check_fence(self, replicated: bool) -> None:
        if replicated and self._connection.release < (2, 10, 27):
            version = ".".join(map(str, self._connection.release))
            raise BusError(f"A cluster needs nats-server 2.10.27 or later: the fence of {version} does not hold.")

    async def call(self, operation: str, stream: str, body: Any = None, expect: Collection[int] = ()) -> Response:
        """`Api.call` about a stream. One of ours that is gone is made again."""
        if stream not in self._streams:
            return await self._api.call(operation, body, expect=expect)
        expect = (NO_STREAM, *expect)
        response = await self._api.call(operation, body, expect=expect)
        if not _is_gone(response):
            return response
        async for _ in self._api.attempts():
            async with self._restoring:
                if not _is_gone(response := await self._api.call(operation, body, expect=expect)):
                    break
                await self._restore(stream)
        self._connection.faults.clear(self)
        return response

    async def _restore(self, lost: str) -> None:
        await asyncio.sleep(DELETION_TIME)
        try:
            await self._create_all()
        except BusError as error:
            refusal = type(error)(f"The stream {lost} is gone, and cannot be made again. {error}")
            self._connection.faults.report(self, refusal)
            if not self._api.is_patient:
                raise refusal from None
        else:
            log().error("a stream was gone with all that it held, and has been made anew", stream=lost)
            self._connection.suspect_restart()

    async def _create_all(self) -> dict[str, Any]:
        settings = self._settings
        self._check_fence(self._connection.client.clustered and settings.stream_replicas != 1)
        try:
            account = await self._api.call("INFO")
        except PermissionDeniedError:
            account = Response()
        replicas = settings.stream_replicas or (1 if account.tiers and "R3" not in account.tiers else 3)
        for stream in self._streams.values():
            if config := await self._existing(stream):  # the server would count it against the account twice
                continue
            config = self._config(stream, replicas, account)
            error = await self._create(config, () if settings.stream_replicas else (NOT_CLUSTERED,))
            if error == NOT_CLUSTERED:
                await self._create(config := self._config(stream, replicas := 1, account), ())
        return config

    async def _existing(self, stream: Stream) -> dict[str, Any]:
        try:
            return (await self._api.call(f"STREAM.INFO.{stream.name}", expect=[NO_STREAM])).config
        except PermissionDeniedError:
            return {}

    async def _create(self, config: dict[str, Any], expect: Collection[int]) -> int | None:
        try:
            response = await self._api.call(f"STREAM.CREATE.{config['name']}", config, expect=(EXISTS, *expect))
        except BusUnavailableError:
            raise
        except BusError as error:
            hint = " Set a smaller max_bytes." if config["max_bytes"] > 0 and error.code == "store_full" else ""
            raise type(error)(f"The stream {config['name']} cannot be made. {error}{hint}") from None
        return response.error.err_code if response.error else None

    def _config(self, stream: Stream, replicas: int, account: Response) -> dict[str, Any]:
        limits = account.tiers.get(f"R{replicas}", account).limits
        config: dict[str, Any] = {
            "name": stream.name,
            "description": f"protolink-bus, format {FORMAT}",
            "subjects": stream.subjects,
            "retention": "workqueue" if stream.work_queue else "limits",
            "storage": "file",
            "discard": "new",
            "max_consumers": _within(MAX_CONSUMERS, limits.get("max_consumers", 0)),
            "max_bytes": -1,
            "max_msgs_per_subject": 1 if stream.last_only else -1,
            "allow_direct": not stream.work_queue,
            "num_replicas": replicas,
        }
        if total := self._settings.max_bytes or _required_bytes(limits, 1 if account.tiers else replicas):
            config["max_bytes"] = _within(max(int(total * stream.share), 1), limits.get("storage_max_stream_bytes", 0))
        if stream.republish:
            config["republish"] = {"src": stream.republish[0], "dest": stream.republish[1], "headers_only": True}
        return config


def _required_bytes(limits: dict[str, Any], copies: int) -> int:
    """Half of the account, since what a stream may take is reserved, and no other can have it."""
    if not limits.get("max_bytes_required"):
        return 0
    return int(limits["max_storage"]) // copies // 2 if limits["max_storage"] > 0 else DEFAULT_BYTES


def _within(wanted: int, limit: int) -> int:
    return min(wanted, limit) if limit > 0 else wanted


def _is_gone(response: Response) -> bool:
    return response.error is not None and response.error.err_code == NO_STREAM
