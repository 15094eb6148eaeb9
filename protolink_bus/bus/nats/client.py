"""nats-py's client with a short cut each way, which together save a quarter of a worker's time.

All use of its private names is in this file, and is why its version is pinned.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Any

import nats.aio.client
import nats.errors
import nats.protocol.parser
from msgspec import Struct
from nats.aio.transport import TcpTransport

from protolink_bus.background import log

RELAYED = b"\nNats-Stream:"
"""The header that the server adds to a message which it copies out of a stream."""
_LEAVE_IT_OPEN = ("permissions violation", "maximum subscriptions", "invalid subject", "invalid publish subject")
"""The errors after which the server does not hang up."""


class Message(Struct, gc=False):
    subject: str
    reply: str
    data: bytes
    headers: bytes
    """As they came, since few messages need them parsed."""

    @property
    def status(self) -> bytes:
        """The code in "NATS/1.0 404 Message Not Found", if there is one."""
        return self.headers[9:12] if self.headers[8:9] == b" " else b""

    @property
    def reason(self) -> str:
        return self.headers[13:].partition(b"\r")[0].decode(errors="replace")

    def parsed_headers(self) -> dict[bytes, bytes]:
        return {name: value.strip() for name, _, value in (line.partition(b":") for line in self.headers.splitlines())}


class _Parser(nats.protocol.parser.Parser):
    """Takes the whole messages at the start of a read in one pass, and leaves all else to nats-py."""

    async def parse(self, data: bytes = b"") -> None:
        at, deliver = 0, self.nc.deliver
        is_between_messages = not self.buf and self.state == nats.protocol.parser.AWAITING_CONTROL_LINE
        while is_between_messages and data.startswith((b"MSG ", b"HMSG "), at):
            if (body := data.find(b"\r\n", at) + 2) == 1:
                break
            verb, subject, sid, *rest, size = data[at:body].split()
            if (end := body + int(size)) + 2 > len(data):
                break
            payload = body + int(rest.pop()) if verb == b"HMSG" else body
            deliver(int(sid), subject, rest[0] if rest else b"", data[payload:end], data[body:payload])
            at = end + 2
        if at < len(data) or self.buf:
            await super().parse(data[at:])


class Client(nats.aio.client.Client):
    def __init__(self) -> None:
        super().__init__()
        self._ps = _Parser(self)
        self._listeners: dict[int, Callable[[Message], None]] = {}
        self.on_max_payload: Callable[[int], None] = lambda size: None

    @property
    def clustered(self) -> bool:
        return bool(self._server_info.get("cluster"))

    @property
    def domain(self) -> str | None:
        return self._server_info.get("domain")

    async def open(self, timeout: float, **options: Any) -> None:
        connecting = asyncio.create_task(self.connect(**options), context=Context())  # no task may own its loops
        try:
            async with asyncio.timeout(timeout):
                await asyncio.shield(connecting)
        finally:
            await _stop(connecting)

    async def listen(self, subject: str, listener: Callable[[Message], None], group: str = "") -> int:
        """Subscribe with a plain function, which is called as each message is read: no queue, and no task."""
        self._listeners[sid := self._sid + 1] = listener
        await self.subscribe(subject, group)
        return sid

    async def stop_listening(self, sid: int, drain: bool = False) -> None:
        """With `drain`, what the server has sent already is delivered first."""
        try:
            with suppress(nats.errors.Error, KeyError):
                await self._subs[sid].unsubscribe()
                for _ in range(2 * drain):  # the first ping may overtake what was buffered
                    await self.flush(1)
        finally:
            self._listeners.pop(sid, None)

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        """An account's own limit comes in a later INFO than the server's, and again when a reload changes it."""
        if "max_payload" in info:
            self.on_max_payload(info["max_payload"])
        await super()._process_info(info, initial_connection)

    async def _process_err(self, err_msg: str) -> None:
        """nats-py would close for good, though the cause may pass, as a password that is changed and put back."""
        error = nats.errors.Error("nats: " + err_msg.strip("'"))
        await self._error_cb(error)
        if not any(each in err_msg for each in _LEAVE_IT_OPEN):
            await self._process_op_err(error)

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        self.deliver(sid, subject, reply, data, headers)

    def deliver(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        self._pings_outstanding = 0  # the server lives, though a ping may be stuck behind large messages
        if listener := self._listeners.get(sid):
            try:
                listener(
                    Message(subject.decode(errors="replace"), reply.decode(errors="replace"), data, headers or b"")
                )
            except Exception as error:  # it would end the reading of the connection
                log().error("a message could not be handled", exc_info=error)

    def send(self, commands: bytes) -> None:
        """Send any number of commands that are in the wire's form already."""
        if not (commands and self.is_connected):  # asyncio may try for ever to send an empty chunk
            return
        assert self._transport and self._flush_queue
        if self._pending or type(self._transport) is not TcpTransport:  # it must not overtake a subscription
            self._pending.append(commands)
            self._pending_data_size += len(commands)
            if self._flush_queue.empty():
                self._flush_queue.put_nowait(asyncio.Future())
        else:
            with suppress(OSError, RuntimeError):  # the reader will find that the socket is closed
                self._transport.write(commands)  # type: ignore[no-untyped-call]

    async def shut(self) -> None:
        with suppress(Exception):
            await self.close()
        await _stop(self._reconnection_task)


async def _stop(task: asyncio.Task[Any] | None) -> None:
    """nats-py swallows a cancel that finds it closing a failed attempt to connect."""
    while task and task.cancel():
        await asyncio.wait([task], timeout=0.02)
