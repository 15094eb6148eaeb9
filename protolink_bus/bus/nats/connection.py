"""One connection to NATS: an outbox, and requests on one standing inbox with one timer for them all."""

import asyncio
import re
import ssl
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import Context
from functools import partial
from itertools import count
from typing import Any

import nats.errors

from protolink_bus.background import Background, log
from protolink_bus.bus.faults import Faults
from protolink_bus.bus.nats.client import Client, Message
from protolink_bus.errors import BusUnavailableError, LoginError, PermissionDeniedError, TooLargeError, UsageError
from protolink_bus.settings import Settings

LEAF_PAYLOAD = 2**16
"""A leaf node does not tell the limit of its hub, which drops the whole link for a message past it."""
CONNECT_TIMEOUT = 2.0
REPLY_TIMEOUT = 3.0
MAX_SUBJECT = 3900
"""The server hangs up on a line of over 4,096 bytes, which also holds the reply's subject."""
_VERBS = {"publish": "publishing", "subscription": "subscribing"}

ServerReply = Message | PermissionDeniedError | None
"""None if nobody listens, or no reply came in time: then the request may or may not have had its effect."""
OnReply = Callable[[ServerReply], bool | None]
"""Returns True to be given further replies to the same request."""


def api_prefix(domain: str | None) -> str:
    return f"$JS.{domain}.API" if domain else "$JS.API"


class Connection:
    max_payload: int
    release: tuple[int, int, int]

    def __init__(self, settings: Settings, faults: Faults, on_restart: set[Callable[[], None]]) -> None:
        self.client = Client()
        self.client.on_max_payload = self._on_max_payload
        self.faults, self.on_restart = faults, on_restart
        self.api = api_prefix(settings.domain)
        self.epoch = 0
        """It grows whenever the server may have restarted."""
        self._is_open = self._is_suspicious = False
        self.background = Background(Context())
        self.shown_url = settings.shown_url
        self._settings = settings
        self._outbox: list[bytes] = []
        self._soon = partial(asyncio.get_running_loop().call_soon, context=Context())
        self._waiting: dict[str, tuple[OnReply, str, float]] = {}
        self._numbers = count()
        self._cause: Exception | None = None
        """The most telling of the errors so far."""
        self._unheard: dict[str, PermissionDeniedError] = {}
        """The subscriptions that the server has denied."""
        self._denied: dict[str, PermissionDeniedError] = {}
        """Calls of the API that it has denied, and for whose reply nobody waited."""

    async def open(self) -> None:
        settings = self._settings
        options: dict[str, Any] = {
            "servers": [url.strip() for url in settings.url.split(",") if url.strip()],
            "user": settings.user,
            "password": settings.password,
            "token": settings.token,
            "user_credentials": settings.credentials,
            "inbox_prefix": settings.inbox_prefix,
            "connect_timeout": 1,
            "max_reconnect_attempts": -1,
            "reconnect_time_wait": 0.2,
            "ping_interval": 1,  # a silent server must be left for another well within a lease
            "max_outstanding_pings": 3,
            "skip_subject_validation": True,  # every token is encoded before it gets here
            "error_cb": self._on_error,
            "reconnected_cb": self._on_reconnect,
            "disconnected_cb": self._on_disconnect,
        }
        try:
            if settings.credentials:
                open(settings.credentials).close()
            if settings.tls_ca or settings.tls_cert:
                options["tls"] = context = ssl.create_default_context(cafile=settings.tls_ca)
                if settings.tls_cert:
                    context.load_cert_chain(settings.tls_cert, settings.tls_key)
        except OSError as error:
            raise UsageError(f"The credentials or TLS files cannot be read: {error}") from None
        try:
            await self.client.open(CONNECT_TIMEOUT, **options)
            await self.client.flush(2)  # the account's limits come after the first pong
        except (OSError, ValueError, nats.errors.Error) as error:
            await self.close()
            cause = str(self._cause or error).removeprefix("nats: ") or "no answer"
            hint = " Start one with `protolink-bus server`." if isinstance(self._cause, ConnectionRefusedError) else ""
            kind = LoginError if _is_login_refused(self._cause or error) else BusUnavailableError
            raise kind(f"Cannot connect to NATS at {self.shown_url}: {cause}.{hint}") from None
        self._is_open = True
        version = self.client.connected_server_version
        self.release = (version.major, version.minor, version.patch)
        if not self.client.clustered:  # there is no other to go to
            self.client.options["max_outstanding_pings"] = 12
        self._inbox = self.client.new_inbox()
        await self.client.listen(f"{self._inbox}.>", self._on_reply)
        self.background.keep(self._expire_requests())

    def _on_max_payload(self, size: int) -> None:
        settings = self._settings
        is_behind_leaf = settings.domain and self.client.domain != settings.domain
        size = min(size, settings.max_payload or (LEAF_PAYLOAD if is_behind_leaf else size))
        self.max_payload = size - 512  # the server counts headers too, and hangs up on an excess

    def send(self, subject: str, data: bytes, reply: str = "", fence: int | None = None) -> None:
        if len(data) > self.max_payload:
            raise TooLargeError(f"A message of {len(data)} bytes is past the server's limit of {self.max_payload}.")
        if len(subject) > MAX_SUBJECT:
            raise TooLargeError(f"A subject of {len(subject)} bytes is past the limit of {MAX_SUBJECT}.")
        if not self._outbox:
            self._soon(self._empty_outbox)
        if fence is None:
            self._outbox += (f"PUB {subject} {reply} {len(data)}\r\n".encode(), data, b"\r\n")
        else:
            header = b"NATS/1.0\r\nNats-Expected-Last-Subject-Sequence: %d\r\n\r\n" % fence
            size = len(header)
            line = b"HPUB %b %b %d %d\r\n" % (subject.encode(), reply.encode(), size, size + len(data))
            self._outbox += (line, header, data, b"\r\n")

    def send_all(self, stem: str, messages: Iterable[tuple[str, bytes]]) -> None:
        """These follow a stored append. They wait two turns for the next, to share its system call.

        Not when other replies are due: then waiting would make the server and us take turns.
        """
        outbox = self._outbox
        if not outbox and self._waiting:
            self._soon(self._empty_outbox)
        elif not outbox:
            self._soon(self._soon, self._soon, self._empty_outbox)
        start = f"PUB {stem}".encode()
        for end, data in messages:
            outbox += (start, end.encode(), b" %d\r\n" % len(data), data, b"\r\n")

    def ask(
        self,
        subject: str,
        data: bytes,
        on_reply: OnReply,
        fence: int | None = None,
        timeout: float = REPLY_TIMEOUT,
        peer: bool = False,
    ) -> None:
        # Permissions can let other clients reply to a `peer` without letting them reply in the server's name.
        self.send(subject, data, reply := f"{self._inbox}.{'peer.' if peer else ''}{next(self._numbers)}", fence)
        self._waiting[reply] = (on_reply, subject, time.monotonic() + timeout)

    async def request(
        self, subject: str, data: bytes, fence: int | None = None, timeout: float = REPLY_TIMEOUT, peer: bool = False
    ) -> Message | None:
        if self._unheard:
            self.check_subscription(f"{self._inbox}.>")
        answer: asyncio.Future[ServerReply] = asyncio.get_running_loop().create_future()
        self.ask(subject, data, lambda reply: None if answer.done() else answer.set_result(reply), fence, timeout, peer)
        if isinstance(reply := await answer, PermissionDeniedError):
            raise reply
        return reply

    def check_subscription(self, subject: str) -> None:
        if problem := self._unheard.get(subject.lower()):
            raise problem

    def take_denial(self, subject: str) -> PermissionDeniedError | None:
        return self._denied.pop(self._as_denied(subject), None)

    def _as_denied(self, subject: str) -> str:
        """A denial names its subject in lower case and, if it comes from the domain's own server, without that."""
        subject, api = subject.lower(), f"{self.api.lower()}."
        if not subject.startswith(api):
            return subject
        return rest if (rest := subject.removeprefix(api)).startswith("$kv.") else f"$js.api.{rest}"

    def _empty_outbox(self) -> None:
        """While we are disconnected it is dropped: a request is sent again, a lease runs out, or a reader looks."""
        mail, self._outbox = b"".join(self._outbox), []
        self.client.send(mail)

    def _on_reply(self, message: Message) -> None:
        if waiter := self._waiting.pop(message.subject, None):
            nobody = message.headers and message.status == b"503"
            if waiter[0](None if nobody else message):
                self._waiting[message.subject] = (*waiter[:2], time.monotonic() + REPLY_TIMEOUT)

    async def _expire_requests(self) -> None:
        while True:
            await asyncio.sleep(0.25)
            moment = time.monotonic()
            self._give_up(lambda _, due: due < moment, None)  # noqa: B023

    def _give_up(self, chosen: Callable[[str, float], bool], reply: ServerReply) -> None:
        for key in [key for key, (_, subject, due) in self._waiting.items() if chosen(subject, due)]:
            self._waiting.pop(key)[0](reply)

    async def _on_error(self, error: Exception) -> None:
        self._cause = max(error, self._cause or error, key=_how_telling)
        if self._is_open and (_is_login_refused(error) or "maximum subscriptions" in str(error)):
            cause = str(error).removeprefix("nats: ")
            self.faults.report(self, LoginError(f"NATS at {self.shown_url} turns this user away: {cause}."))
        # A denial comes apart from its request.
        if denied := re.search(r'permissions violation for (publish|subscription) to "(.+?)"', str(error), re.I):
            verb, target = denied[1].lower(), self._as_denied(denied[2])
            asked = next((each for _, each, _ in self._waiting.values() if self._as_denied(each) == target), None)
            deaf = target == f"{self._inbox}.>".lower()
            shown = f"its inbox under {self._settings.inbox_prefix}. Set inbox_prefix" if deaf else asked or target
            problem = PermissionDeniedError(f"The server's permissions deny this user {_VERBS[verb]} to {shown}.")
            if verb == "subscription":
                self._unheard[target] = problem
            if target.startswith("$js.api."):
                self._denied[target] = problem
            elif not (asked or deaf):  # nobody else will report it
                log().warning("permission denied", operation=verb, subject=target)
            self._give_up(lambda subject, _: deaf or self._as_denied(subject) == target, problem)

    async def _on_disconnect(self) -> None:
        self.epoch += 1
        self._unheard.clear()  # they are asked for again

    async def _on_reconnect(self) -> None:
        log().info("reconnected", url=self.shown_url)
        self.faults.clear(self)
        self._give_up(lambda *_: True, None)
        self._announce_restart()

    def suspect_restart(self) -> None:
        """JetStream was away or has lost something, though we stayed connected, as one does behind a leaf node."""
        if not self._is_suspicious:
            self._is_suspicious, self.epoch = True, self.epoch + 1
            asyncio.get_running_loop().call_later(0.1, self._announce_restart, context=Context())

    def _announce_restart(self) -> None:
        self._is_suspicious = False
        for callback in list(self.on_restart) if self._is_open else ():
            callback()

    async def close(self) -> None:
        self._is_open = False
        with suppress(Exception):
            if self.client.is_connected:
                self._empty_outbox()
                await self.client.flush(1)
        await self.background.close()
        self._give_up(lambda *_: True, None)
        await self.client.shut()


def _is_login_refused(error: Exception) -> bool:
    return re.search("authorization violation|authentication (expired|revoked)", str(error), re.I) is not None


def _how_telling(error: Exception) -> int:
    """A server that turns us away hangs up, and often the reset overtakes its reason. Others listed may be down."""
    if isinstance(error, nats.errors.Error | ssl.SSLError):
        return 2
    return 0 if isinstance(error, ConnectionRefusedError) else 1
