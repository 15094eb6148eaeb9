"""The bus on JetStream: appends, reads and queues."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, Self

import msgspec
import nats.errors

from protolink_bus.background import log
from protolink_bus.bus.base import Backlog, Bus, Consumer, Delivery, Listener, Size, Stored, Stream
from protolink_bus.bus.nats.api import DELETION_TIME, FULL, NO_CONSUMER, NO_MESSAGE, WRONG_FENCE, Api, Error, Response
from protolink_bus.bus.nats.client import RELAYED, Message
from protolink_bus.bus.nats.connection import Connection, ServerReply
from protolink_bus.bus.nats.pull import Puller
from protolink_bus.bus.nats.space import Space
from protolink_bus.bus.nats.streams import Streams
from protolink_bus.errors import BusError, BusUnavailableError, ConflictError, PermissionDeniedError, TooLargeError
from protolink_bus.settings import Settings

CLOCK_TRUSTED_FOR = 60.0


class _Acknowledgement(msgspec.Struct, gc=False):
    seq: int = 0
    error: Error | None = None


_decode_acknowledgement = msgspec.json.Decoder(_Acknowledgement).decode


class NatsBus(Bus):
    def __init__(self, settings: Settings, patient: bool) -> None:
        super().__init__(settings.outage_timeout)
        self._connection = Connection(settings, self.faults, self.on_reconnect)
        self._api = Api(self._connection, settings.outage_timeout)
        self._streams = Streams(self._api, settings)
        self._space = Space(self._api, self._streams)
        self._loop = asyncio.get_running_loop()
        self._is_patient, self._has_domain = patient, bool(settings.domain)
        self._pullers: list[Puller] = []
        self._without_room: set[asyncio.Future[int]] = set()
        """The appends that wait for a full store."""
        self._batched: set[str] = set()
        self._no_batches_until = 0.0
        self._clock = (0.0, -math.inf)
        """The server's time, and that of our monotonic clock then."""

    @classmethod
    async def connect(cls, settings: Settings, patient: bool) -> Self:
        bus = cls(settings, patient)
        await bus._connection.open()
        bus.version = ".".join(map(str, bus._connection.release))
        return bus

    @property
    def max_payload(self) -> int:
        return self._connection.max_payload

    @property
    def connected(self) -> bool:
        return self._connection.client.is_connected

    @property
    def is_working(self) -> bool:
        return super().is_working and not (self._without_room or any(each.is_broken for each in self._pullers))

    async def ensure(self, streams: Sequence[Stream]) -> None:
        await self._streams.ensure(streams)
        if self._connection.release >= (2, 11):
            self._batched |= {stream.name for stream in streams if not stream.work_queue}
        if self._is_patient:
            self._api.patience = math.inf

    async def now(self, stream: str) -> float:
        if self._connection.release < (2, 10):  # which does not tell
            return time.time()
        if time.monotonic() - self._clock[1] > CLOCK_TRUSTED_FOR:
            stamp = (await self._info(stream)).ts
            self._clock = stamp.timestamp() if stamp else time.time(), time.monotonic()
        return self._clock[0] + time.monotonic() - self._clock[1]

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
        self._connection.ask(self._address(subject) if self._has_domain else subject, data, on_reply, expected)
        return stored

    def _address(self, subject: str) -> str:
        """A bucket's subjects do not cross from one domain to another."""
        return f"{self._connection.api}.{subject}" if self._has_domain and subject.startswith("$KV.") else subject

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
        attempts, unsure = self._api.attempts(), False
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
                elif error and error.err_code in FULL and self._is_patient:
                    if not self._without_room:
                        log().warning("the store is full; waiting for room", cause=error.description)
                    self._without_room.add(stored)
                elif error and (error.code not in (429, 503) or error.err_code in FULL):
                    raise error.exception()
                else:
                    if unsure and response is None:
                        with suppress(PermissionDeniedError):
                            await self.get(stream, 1)  # which makes the stream again, should it be gone
                    unsure = True
                await anext(attempts)
                reply = await self._connection.request(self._address(subject), data, expected)
                response = _decode_acknowledgement(reply.data) if reply else None
            if not stored.done():  # whoever waited may have been cancelled just as the answer came
                stored.set_result(response.seq)
        except (BusError, ConflictError, TooLargeError) as problem:
            if not stored.done():
                stored.set_exception(problem)
        finally:
            self._without_room.discard(stored)

    async def _get(self, stream: str, selector: dict[str, Any]) -> Stored | None:
        """Ask the leader, whose answer is never stale."""
        found = (await self._streams.call(f"STREAM.MSG.GET.{stream}", stream, selector, NO_MESSAGE)).message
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
                if len(found) == limit or (complete and not self._api.is_replicated):  # a replica may lag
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
            elif reply is None and self._api.is_replicated:  # a silent replica gets its share until the others drop it
                self._no_batches_until = time.monotonic() + 120
            if not complete.done():
                nothing = isinstance(reply, Message) and reply.status == b"404"
                complete.set_result(nothing or headers.get(b"Nats-Num-Pending") == b"0")
            return False

        body = {"seq": after + 1, "next_by_subj": subject, "batch": limit - len(found), "max_bytes": 4 << 20}
        self._connection.ask(f"{self._connection.api}.DIRECT.GET.{stream}", msgspec.json.encode(body), on_reply)
        at_end = await complete
        found += batch
        return at_end

    async def subjects(self, stream: str, subject: str) -> dict[str, int]:
        found: dict[str, int] = {}
        while True:
            response = await self._info(stream, {"subjects_filter": subject, "offset": len(found)})
            found |= (page := response.state.get("subjects") or {})
            if not page or len(found) >= response.total:
                return found

    async def count(self, stream: str, subject: str) -> int:
        return (await self._info(stream, {"subjects_filter": subject, "offset": 2**31 - 1})).total

    async def _info(self, stream: str, body: Any = None) -> Response:
        return await self._streams.call(f"STREAM.INFO.{stream}", stream, body)

    async def bounds(self, stream: str) -> tuple[int, int]:
        state = (await self._info(stream)).state
        return state["first_seq"], state["last_seq"]

    async def size(self, stream: str) -> Size:
        info = await self._info(stream)
        limit = info.config["max_bytes"]
        return Size(info.state["messages"], info.state["bytes"], limit if limit > 0 else math.inf)

    async def spare(self, enough: int, margin: float) -> float:
        return await self._space.spare(enough, margin)

    async def delete(self, stream: str, seq: int) -> None:
        await self._streams.call(f"STREAM.MSG.DELETE.{stream}", stream, {"seq": seq, "no_erase": True}, NO_MESSAGE)

    async def consume(
        self, stream: str, name: str, subject: str, lease: float, deliver: Callable[[Delivery], None]
    ) -> Consumer:
        pulls = f"{self._connection.api}.CONSUMER.MSG.NEXT.{stream}.{name}"
        create = partial(self._create_consumer, stream, name, subject, lease)
        await (puller := Puller(self._connection, pulls, deliver, create, partial(self.get, stream))).open()
        self._pullers.append(puller)
        return puller

    async def _create_consumer(self, stream: str, name: str, subject: str, lease: float) -> int:
        """Gives the most messages that one pull may ask for."""
        config = {
            "durable_name": name,
            "filter_subject": subject,
            "ack_policy": "explicit",
            "ack_wait": int(lease * 1e9),
            "max_ack_pending": -1,
            "max_waiting": 16_384,
        }
        # With the filter in the API's subject, permissions can hold a worker to its own queue.
        operation, body = f"CONSUMER.CREATE.{stream}.{name}.{subject}", {"stream_name": stream, "config": config}
        try:
            made = await self._streams.call(operation, stream, body)
            is_broken = await self._skips_messages(stream, name, subject, made)
        except BusError as error:
            # It has lost its folder, and would refuse every new worker.
            if not (is_broken := "no such file or directory" in str(error)):
                raise
        if is_broken:
            await self.remove_consumer(stream, name)
            await asyncio.sleep(DELETION_TIME)
            made = await self._streams.call(operation, stream, body)
        return int(made.config.get("max_batch") or 2**31)

    async def _skips_messages(self, stream: str, name: str, subject: str, consumer: Response) -> bool:
        """An older server keeps a consumer's place when its stream loses writes, and never delivers those before it."""
        if self._connection.release >= (2, 12) or self._api.is_replicated or not consumer.delivered["stream_seq"]:
            return False
        if consumer.delivered["stream_seq"] > (await self.bounds(stream))[1]:
            return True
        # Counted on both sides of the consumer's figures, since messages come and go.
        before = await self.subjects(stream, subject)
        backlog = await self.backlog(stream, name)
        after = await self.subjects(stream, subject)
        stayed = sum(min(count, after.get(each, 0)) for each, count in before.items())
        return backlog is not None and stayed > backlog.waiting + backlog.taken

    async def backlog(self, stream: str, name: str) -> Backlog | None:
        info = await self._streams.call(f"CONSUMER.INFO.{stream}.{name}", stream, expect=[NO_CONSUMER])
        if info.error:
            return None
        return Backlog(info.num_pending, info.delivered["stream_seq"], info.num_ack_pending, info.num_waiting)

    async def remove_consumer(self, stream: str, name: str) -> None:
        await self._streams.call(f"CONSUMER.DELETE.{stream}.{name}", stream, expect=[NO_CONSUMER])

    async def close(self) -> None:
        await self._connection.close()
