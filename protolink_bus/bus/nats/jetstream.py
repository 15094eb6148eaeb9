"""Streams and queues through the JetStream API, riding out restarts and elections."""

import asyncio
import math
import re
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, Self

import msgspec
import nats.errors

from protolink_bus.background import log
from protolink_bus.bus.base import Backlog, Bus, Consumer, Delivery, Listener, Stored, Stream
from protolink_bus.bus.nats.client import RELAYED, Message
from protolink_bus.bus.nats.connection import Connection, ServerReply
from protolink_bus.bus.nats.pull import Puller
from protolink_bus.errors import BusError, BusUnavailableError, ConflictError, PermissionDeniedError, StoreFullError
from protolink_bus.settings import Settings

FORMAT = 1

# JetStream's error codes
WRONG_FENCE = {10071, 10164}
FULL = {10002, 10023, 10028, 10047, 10077}
NO_MESSAGE = {10037, 10043, 10057}
NO_STREAM, NO_CONSUMER, NOT_CLUSTERED, EXISTS, NOT_ENABLED = 10059, 10014, 10074, 10058, {10039, 10076}


class _Error(msgspec.Struct):
    code: int
    err_code: int = 0
    description: str = ""


class _Message(msgspec.Struct):
    subject: str
    seq: int
    time: datetime
    data: bytes = b""
    hdrs: bytes = b""


class _Response(msgspec.Struct):
    """The fields that we read, of every response."""

    error: _Error | None = None
    seq: int = 0
    message: _Message | None = None
    config: dict[str, Any] = {}
    state: dict[str, Any] = {}
    cluster: dict[str, Any] = {}
    total: int = 0
    num_pending: int = 0
    delivered: dict[str, Any] = {}


class _Acknowledgement(msgspec.Struct, gc=False):
    seq: int = 0
    error: _Error | None = None


_decode = msgspec.json.Decoder(_Response).decode
_decode_acknowledgement = msgspec.json.Decoder(_Acknowledgement).decode


class NatsBus(Bus):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._connection = Connection(settings, self._reconnected)
        self._loop = asyncio.get_running_loop()
        self._patience = settings.outage_timeout
        self._patient = self._replicated = False
        self._batched: set[str] = set()
        self._no_batches_until = 0.0

    @classmethod
    async def connect(cls, settings: Settings, patient: bool) -> Self:
        bus = cls(settings)
        await bus._connection.open()
        found = bus._connection.client.connected_server_version
        bus._release = (found.major, found.minor, found.patch)
        bus.version = ".".join(map(str, bus._release))
        bus.max_payload = bus._connection.max_payload
        bus._patient = patient
        return bus

    _release: tuple[int, int, int]

    @property
    def connected(self) -> bool:
        return self._connection.client.is_connected

    def _reconnected(self) -> None:
        for callback in list(self.on_reconnect):
            callback()

    async def _attempts(self) -> AsyncIterator[None]:
        """Once for each try, with a growing pause between, for as long as our patience lasts."""
        deadline, pause = time.monotonic() + self._patience, 0.02
        while not self._connection.client.is_closed and time.monotonic() < deadline:
            if self.connected:
                yield
            await asyncio.sleep(pause)
            pause = min(pause * 2, 0.5)
        state = "is closed" if self._connection.client.is_closed else f"gave no answer for {self._patience:g} s"
        raise BusUnavailableError(f"The connection to JetStream at {self._connection.shown_url} {state}.")

    async def _api(self, operation: str, body: Any = None, *, expect: set[int] | tuple[int, ...] = ()) -> _Response:
        """Call the API until it answers. An error that is not in `expect` is raised."""
        data = b"" if body is None else msgspec.json.encode(body)
        async for _ in self._attempts():
            if reply := await self._connection.request(f"$JS.API.{operation}", data):
                response = _decode(reply.data)
                if self._replicated and response.state and not response.cluster.get("leader"):
                    continue  # during an election any replica describes a stream, and it may lag
                if not (error := response.error) or error.err_code in expect:
                    return response
                if error.code != 503 or error.err_code in FULL | NOT_ENABLED:
                    raise _refusal(error)
        raise AssertionError

    async def ensure(self, streams: Sequence[Stream]) -> None:
        probe = f"STREAM.INFO.{streams[-1].name}"
        if not self._connection.client.clustered:  # a lone server that does not answer will not do so later
            reply = await self._connection.request(f"$JS.API.{probe}", b"", timeout=2)
            if reply is None or ((error := _decode(reply.data).error) and error.err_code in NOT_ENABLED):
                raise BusUnavailableError(
                    f"The server at {self._connection.shown_url} has no JetStream. Start it with -js."
                )
        config = (await self._api(probe, expect=(NO_STREAM,))).config
        if not config:
            self._check_fence(self._connection.client.clustered and self._settings.stream_replicas != 1)
            for stream in streams:
                config = await self._create(stream)
        stored = re.search(r"format (\d+)", config.get("description", ""))
        if stored and int(stored[1]) > FORMAT:
            raise BusError(f"The store has format {stored[1]}, and this release reads {FORMAT}. Upgrade protolink-bus.")
        self._replicated = config["num_replicas"] > 1
        self._check_fence(self._replicated)
        if self._release >= (2, 11):
            self._batched |= {stream.name for stream in streams if not stream.work_queue}
        if self._patient:
            self._patience = math.inf

    def _check_fence(self, replicated: bool) -> None:
        if replicated and self._release < (2, 10, 27):
            raise BusError(f"A cluster needs nats-server 2.10.27 or later: the fence of {self.version} does not hold.")

    async def _create(self, stream: Stream) -> dict[str, Any]:
        config: dict[str, Any] = {
            "name": stream.name,
            "description": f"protolink-bus, format {FORMAT}",
            "subjects": stream.subjects,
            "retention": "workqueue" if stream.work_queue else "limits",
            "storage": "file",
            "discard": "new",
            "max_consumers": 100_000,
            "max_msgs_per_subject": 1 if stream.last_only else -1,
            "allow_direct": not stream.work_queue,
            "num_replicas": self._settings.stream_replicas or 3,
        }
        if stream.republish:
            config["republish"] = {"src": stream.republish[0], "dest": stream.republish[1], "headers_only": True}
        operation = f"STREAM.CREATE.{stream.name}"
        alone = () if self._settings.stream_replicas else (NOT_CLUSTERED,)
        error = (await self._api(operation, config, expect=(EXISTS, *alone))).error
        if error and error.err_code == NOT_CLUSTERED:
            config["num_replicas"] = 1
            await self._api(operation, config, expect=(EXISTS,))
        return config

    def publish(self, subject: str, data: bytes) -> None:
        self._connection.send(subject, data)

    def publish_all(self, stem: str, messages: Iterable[tuple[str, bytes]]) -> None:
        self._connection.send_all(stem, messages)

    async def subscribe(self, subject: str, listener: Listener, group: str = "") -> Callable[[], None]:
        client = self._connection.client

        def unsubscribe() -> None:
            if not client.is_closed:
                self._connection.background.start(client.stop_listening(sid))

        try:
            sid = await client.listen(subject, lambda each: listener(each.subject, each.data, each.reply), group)
        except nats.errors.ConnectionClosedError:
            raise BusUnavailableError(f"The connection to {self._connection.shown_url} is closed.") from None
        return unsubscribe

    async def confirm(self, subject: str) -> None:
        with suppress(nats.errors.Error):
            for _ in range(2):  # the first ping may overtake the subscription
                await self._connection.client.flush()
        self._connection.check_subscription(subject)

    async def request(self, subject: str, data: bytes, timeout: float) -> bytes | None:
        reply = await self._connection.request(subject, data, timeout=timeout, peer=True)
        return None if reply is None else reply.data

    def append(
        self,
        stream: str,
        subject: str,
        data: bytes,
        expected: int | None = None,
        then: Callable[[asyncio.Future[int]], None] | None = None,
    ) -> asyncio.Future[int]:
        stored: asyncio.Future[int] = self._loop.create_future()
        on_reply = partial(self._on_acknowledged, stored, then, stream, subject, data, expected)
        self._connection.ask(subject, data, on_reply, expected)
        return stored

    def _on_acknowledged(
        self,
        stored: asyncio.Future[int],
        then: Callable[[asyncio.Future[int]], None] | None,
        stream: str,
        subject: str,
        data: bytes,
        expected: int | None,
        reply: ServerReply,
    ) -> None:
        response = _decode_acknowledgement(reply.data) if type(reply) is Message else None
        if response and not response.error and not stored.done():
            stored.set_result(response.seq)
            if then:
                then(stored)
            return
        if then:
            stored.add_done_callback(then)
        if stored.done():
            return
        if isinstance(reply, PermissionDeniedError):
            stored.set_exception(reply)
        else:
            retry = self._connection.background.start(self._settle(stored, stream, subject, data, expected, response))
            stored.add_done_callback(lambda _: retry.cancel())
            retry.add_done_callback(lambda _: stored.cancel())

    async def _settle(
        self,
        stored: asyncio.Future[int],
        stream: str,
        subject: str,
        data: bytes,
        expected: int | None,
        response: _Acknowledgement | None,
    ) -> None:
        """See an append through that was refused or got no answer."""
        attempts, unsure, warned = self._attempts(), False, False
        try:
            while response is None or response.error:
                error = response and response.error
                if error and error.err_code in WRONG_FENCE and expected is not None:
                    following = await self._get(stream, {"seq": expected + 1, "next_by_subj": subject})
                    if following and unsure and following.data == data:
                        return None if stored.done() else stored.set_result(following.seq)
                    # A cluster may refuse a right fence while another write is under way.
                    if following or (expected and not await self.get(stream, expected)):
                        raise ConflictError(f"Somebody else wrote to {subject} first.")
                elif error and error.err_code in FULL and self._patient:
                    if not warned:
                        log().warning("the store is full; waiting for room", cause=error.description)
                    warned = True
                elif error and (error.code not in (429, 503) or error.err_code in FULL):
                    raise _refusal(error)
                else:
                    unsure = True
                await anext(attempts)
                reply = await self._connection.request(subject, data, expected)
                response = _decode_acknowledgement(reply.data) if reply else None
            if not stored.done():  # whoever waited may have been cancelled just as the answer came
                stored.set_result(response.seq)
        except (BusError, ConflictError) as problem:
            if not stored.done():
                stored.set_exception(problem)

    async def _get(self, stream: str, selector: dict[str, Any]) -> Stored | None:
        """Ask the leader, whose answer is never stale."""
        found = (await self._api(f"STREAM.MSG.GET.{stream}", selector, expect=NO_MESSAGE)).message
        if found is None:
            return None
        return Stored(found.subject, found.seq, found.data, found.time.timestamp(), RELAYED in found.hdrs)

    async def get(self, stream: str, seq: int) -> Stored | None:
        return await self._get(stream, {"seq": seq})

    async def last(self, stream: str, subject: str) -> Stored | None:
        return await self._get(stream, {"last_by_subj": subject})

    async def read(self, stream: str, subject: str, after: int = 0, limit: int = 256) -> list[Stored]:
        found: list[Stored] = []
        while len(found) < limit:
            if limit > 1 and stream in self._batched and time.monotonic() > self._no_batches_until:
                complete = await self._batch(stream, subject, found[-1].seq if found else after, limit, found)
                if len(found) == limit or (complete and not self._replicated):  # a replica may lag
                    break
            selector = {"seq": (found[-1].seq if found else after) + 1, "next_by_subj": subject}
            if not (message := await self._get(stream, selector)):
                break
            found.append(message)
        return found

    async def _batch(self, stream: str, subject: str, after: int, limit: int, found: list[Stored]) -> bool:
        """Add to `found` in one round trip, and tell whether that reached the end."""
        complete: asyncio.Future[bool] = self._loop.create_future()
        batch: list[Stored] = []

        def on_reply(reply: ServerReply) -> bool:
            headers = reply.parsed_headers() if isinstance(reply, Message) else {}
            if isinstance(reply, Message) and not reply.status and b"Nats-Sequence" in headers:
                subject, seq = headers[b"Nats-Subject"].decode(errors="replace"), int(headers[b"Nats-Sequence"])
                stamp = datetime.fromisoformat(headers[b"Nats-Time-Stamp"].decode()).timestamp()
                batch.append(Stored(subject, seq, reply.data, stamp, reply.headers.count(RELAYED) > 1))
                return True
            if isinstance(reply, PermissionDeniedError):  # a careful operator grants no direct gets
                self._batched.discard(stream)
            elif reply is None and self._replicated:  # a silent replica gets its share until the others drop it
                self._no_batches_until = time.monotonic() + 120
            if not complete.done():
                nothing = isinstance(reply, Message) and reply.status == b"404"
                complete.set_result(nothing or headers.get(b"Nats-Num-Pending") == b"0")
            return False

        body = {"seq": after + 1, "next_by_subj": subject, "batch": limit - len(found), "max_bytes": 4 << 20}
        self._connection.ask(f"$JS.API.DIRECT.GET.{stream}", msgspec.json.encode(body), on_reply)
        at_end = await complete
        found += batch
        return at_end

    async def subjects(self, stream: str, subject: str) -> dict[str, int]:
        found: dict[str, int] = {}
        while True:
            response = await self._api(f"STREAM.INFO.{stream}", {"subjects_filter": subject, "offset": len(found)})
            found |= (page := response.state.get("subjects") or {})
            if not page or len(found) >= response.total:
                return found

    async def bounds(self, stream: str) -> tuple[int, int]:
        state = (await self._api(f"STREAM.INFO.{stream}")).state
        return state["first_seq"], state["last_seq"]

    async def delete(self, stream: str, seq: int) -> None:
        await self._api(f"STREAM.MSG.DELETE.{stream}", {"seq": seq, "no_erase": True}, expect=NO_MESSAGE)

    async def consume(
        self, stream: str, name: str, subject: str, lease: float, deliver: Callable[[Delivery], None]
    ) -> Consumer:
        config = {
            "durable_name": name,
            "filter_subject": subject,
            "ack_policy": "explicit",
            "ack_wait": int(lease * 1e9),
            "max_ack_pending": -1,
            "max_waiting": 16_384,
        }
        # With the filter in the API's subject, permissions can hold a worker to its own queue.
        await self._api(f"CONSUMER.CREATE.{stream}.{name}.{subject}", {"stream_name": stream, "config": config})
        puller = Puller(self._connection, stream, name, deliver)
        await puller.open()
        self.on_reconnect.add(puller.restart)
        return puller

    async def backlog(self, stream: str, name: str) -> Backlog | None:
        response = await self._api(f"CONSUMER.INFO.{stream}.{name}", expect=(NO_CONSUMER,))
        return None if response.error else Backlog(response.num_pending, response.delivered["stream_seq"])

    async def remove_consumer(self, stream: str, name: str) -> None:
        await self._api(f"CONSUMER.DELETE.{stream}.{name}", expect=(NO_CONSUMER,))

    async def close(self) -> None:
        await self._connection.close()


def _refusal(error: _Error) -> BusError:
    if error.err_code in FULL:
        return StoreFullError(f"JetStream has no room ({error.description}). Nothing was stored or dropped.")
    return BusError(f"JetStream refused: {error.description} ({error.err_code}).")
