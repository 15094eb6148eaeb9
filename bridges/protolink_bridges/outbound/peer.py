"""A client of one remote A2A agent: JSON-RPC or HTTP+JSON in 1.0, or JSON-RPC in 0.3."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from protolink_bridges.a2a import legacy, protojson
from protolink_bridges.a2a import types as a2a
from protolink_bridges.a2a.errors import A2AError
from protolink_bus.addresses import is_loopback
from protolink_bus.errors import ProtolinkError
from protolink_bus.http_rules import proxy_for, retry_after
from protolink_bus.outbound import check_host
from protolink_bus.scrubbing import hide

CARD_PATH = ".well-known/agent-card.json"
MAX_BYTES = 256 * 2**20
SILENCE = 120
"""Seconds without a byte after which a stream counts as cut."""
CARD_PATIENCE = 60
"""Seconds for which a starting worker waits for the card of an agent that asks it to."""

_DIALECTS = (("JSONRPC", "1.0"), ("HTTP+JSON", "1.0"), ("JSONRPC", "0.3"))
_BEFORE_SENDING = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)
_LEGACY_METHODS = {new: old for old, new in legacy.METHODS.items()}
_REST = {
    "SendMessage": ("POST", "/message:send"),
    "SendStreamingMessage": ("POST", "/message:stream"),
    "GetTask": ("GET", "/tasks/{}"),
    "CancelTask": ("POST", "/tasks/{}:cancel"),
    "SubscribeToTask": ("POST", "/tasks/{}:subscribe"),
}


class RemoteError(ProtolinkError):
    """A remote agent refused a request, failed its task, or answered with something that is not A2A."""

    code = "remote_error"


class NoAnswerError(RemoteError):
    """There was no answer to go by. Unless `sent` is false, the request may have had its effect."""

    def __init__(self, message: str, sent: bool = True, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.sent, self.retry_after = sent, retry_after


class RateLimitError(NoAnswerError):
    """The request was turned away for now, so it may be sent again."""


class _Skill(msgspec.Struct):
    id: str
    description: str = ""
    tags: list[str] = []
    examples: list[str] = []


class _Interface(msgspec.Struct, rename="camel"):
    url: str
    protocol_binding: str = ""
    protocol_version: str = "0.3"
    transport: str = ""
    tenant: str = ""

    @property
    def dialect(self) -> tuple[str, str]:
        return self.protocol_binding or self.transport, ".".join(self.protocol_version.split(".")[:2])


class Card(msgspec.Struct, rename="camel"):
    description: str = ""
    version: str = "1.0.0"
    capabilities: dict[str, Any] = {}
    skills: list[_Skill] = []
    default_input_modes: tuple[str, ...] = ("text/plain",)
    default_output_modes: tuple[str, ...] = ("text/plain",)
    security_schemes: dict[str, dict[str, Any]] = {}
    supported_interfaces: list[_Interface] = []
    url: str = ""
    preferred_transport: str = "JSONRPC"
    additional_interfaces: list[_Interface] = []


class Peer:
    card: Card

    def __init__(self, session: aiohttp.ClientSession, url: URL, token: str | None, api_key: str | None) -> None:
        self._session, self._url, self._token, self._api_key = session, url, token, api_key
        hide(self, token, api_key, urls=[str(url)])
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._who = f"The A2A agent at {url.with_query(None)}"

    async def connect(self) -> None:
        """Read the card, and choose from it how to talk."""
        self.card = card = await self._read_card()
        old = [_Interface(card.url, card.preferred_transport), *card.additional_interfaces] if card.url else []
        offered = card.supported_interfaces + old
        usable = [each for dialect in _DIALECTS for each in offered if each.dialect == dialect]
        if not usable:
            raise RemoteError(f"{self._who} offers none of {', '.join(map(' '.join, _DIALECTS))}.")
        try:
            self._interface, endpoint = usable[0], self._url.join(URL(usable[0].url))
        except ValueError:
            raise RemoteError(f"{self._who} names the endpoint {usable[0].url[:200]!r}, which is no URL.") from None
        self._endpoint, self._proxy = str(endpoint), proxy_for(str(endpoint))
        # The card is a stranger's text, so it may not send us, or our credentials, wherever it likes.
        if (self._token or self._api_key) and _origin(endpoint) != _origin(self._url):
            raise RemoteError(f"{self._who} names the endpoint {endpoint}, and credentials go only to the URL given.")
        if endpoint.host != self._url.host:
            with self._failures():
                await check_host(endpoint.raw_host or "", ["127.0.0.0/8", "::1"] * is_loopback(self._url.host or ""))
        self._headers["A2A-Version"] = self._interface.dialect[1]
        if self._api_key:
            schemes = (each.get("apiKeySecurityScheme", each) for each in card.security_schemes.values())
            names = [each["name"] for each in schemes if each.get("location", each.get("in")) == "header"]
            self._headers[names[0] if names else "X-API-Key"] = self._api_key

    async def _read_card(self) -> Card:
        url, waited = self._url if self._url.path.endswith(".json") else self._url / CARD_PATH, 0.0
        while True:
            with self._failures():
                async with self._session.get(url, headers=self._headers, proxy=proxy_for(str(url))) as response:
                    if response.status == 200:
                        return protojson.read(protojson.decode(await self._whole(response)), Card)
            asked = retry_after(response.headers) if response.status in (429, 503) else None
            if asked is None:
                raise RemoteError(f"{self._who} has no card at {url.path} (HTTP {response.status}).")
            if (waited := waited + max(asked, 1)) > CARD_PATIENCE:
                raise RemoteError(f"{self._who} is busy (HTTP {response.status}), and asks to wait {asked:.0f} s more.")
            await asyncio.sleep(max(asked, 1))

    @property
    def streams(self) -> bool:
        return bool(self.card.capabilities.get("streaming"))

    async def call(self, method: str, **params: Any) -> a2a.Update:
        (update,) = [each async for each in self.stream(method, **params)]
        return update

    async def stream(self, method: str, **params: Any) -> AsyncGenerator[a2a.Update, None]:
        """The updates that a method answers with: one, unless it streams."""
        verb, url, body = self._request(method, msgspec.to_builtins(params))
        streaming = method in ("SendStreamingMessage", "SubscribeToTask")
        headers = self._headers | {"Accept": "text/event-stream" if streaming else "application/json"}
        if body is not None:
            headers["Content-Type"] = "application/json"
        with self._failures():
            async with self._session.request(
                verb, url, data=body, headers=headers, proxy=self._proxy, allow_redirects=False
            ) as response:
                if response.status >= 500 or response.status in (408, 429):
                    text, asked = f"{self._who} answered HTTP {response.status}.", retry_after(response.headers)
                    if response.status == 429:
                        raise RateLimitError(text, sent=False, retry_after=asked)
                    raise NoAnswerError(text, retry_after=asked)
                if response.status >= 300:
                    raise RemoteError(f"{self._who} refused {method}: {await self._refusal(response)}")
                if response.content_type == "text/event-stream":
                    async for data in self._events(response):
                        yield self._update(method, data)
                else:
                    yield self._update(method, await self._whole(response))

    def _request(self, method: str, params: dict[str, Any]) -> tuple[str, str, bytes | None]:
        (binding, version), tenant = self._interface.dialect, self._interface.tenant
        if binding == "HTTP+JSON":
            verb, path = _REST[method]
            base = self._endpoint.rstrip("/") + (f"/{quote(tenant, safe='')}" if tenant else "")
            url = base + path.format(quote(params.get("id", ""), safe=""))
            return verb, url, protojson.encode(params) if verb == "POST" else None
        if version == "0.3":
            method, params = _LEGACY_METHODS[method], legacy.downgrade_params(params)
        elif tenant:
            params["tenant"] = tenant
        return "POST", self._endpoint, protojson.encode({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})

    def _update(self, method: str, data: bytes) -> a2a.Update:
        (binding, version), body = self._interface.dialect, protojson.decode(data)
        if not isinstance(body, dict):
            raise NoAnswerError(f"{self._who} answered with something that is not A2A.")
        if isinstance(error := body.get("error"), dict):
            kind = NoAnswerError if error.get("code") in (-32603, -32000, 500, 503) else RemoteError
            raise kind(f"{self._who} answered {method} with an error: {self._scrubbed(error.get('message'))}")
        result = body.get("result") if binding == "JSONRPC" else body
        if version == "0.3":
            result = legacy.upgrade_update(result)
        elif method in ("GetTask", "CancelTask"):
            result = {"task": result}
        return protojson.read(result, a2a.Update)

    async def _refusal(self, response: aiohttp.ClientResponse) -> str:
        try:
            message = protojson.decode(await self._whole(response))["error"]["message"]
        except (A2AError, KeyError, TypeError):
            return f"HTTP {response.status}."
        return f"HTTP {response.status}, {self._scrubbed(message)}"

    def _scrubbed(self, message: object) -> str:
        """A server may quote the credential that it refuses."""
        text = str(message)
        for secret in filter(None, [self._token, self._api_key]):
            text = text.replace(secret, "[credential]")
        return text[:1000]

    async def _whole(self, response: aiohttp.ClientResponse) -> bytes:
        body = bytearray()
        async for chunk in response.content.iter_any():
            body += chunk
            self._check_size(len(body))
        return bytes(body)

    async def _events(self, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        """The data of each server-sent event. aiohttp's own line reader fails on a long line."""
        line, data, size = bytearray(), bytearray(), 0
        async for chunk in response.content.iter_any():
            self._check_size(size := size + len(chunk))
            *ends, rest = chunk.split(b"\n")
            for end in ends:
                line += end
                if line.startswith(b"data:"):
                    data += line[5:] + b"\n"
                elif data and not line.strip():
                    if data.strip():
                        yield bytes(data)
                    data.clear()
                line.clear()
            line += rest

    def _check_size(self, size: int) -> None:
        if size > MAX_BYTES:
            raise RemoteError(f"{self._who} sent more than {MAX_BYTES >> 20} MiB in one answer or stream.")

    @contextmanager
    def _failures(self) -> Iterator[None]:
        """aiohttp's errors may quote the request with its headers, so only their names are kept."""
        try:
            yield
        except (aiohttp.ClientError, OSError) as error:
            sent = not isinstance(error, _BEFORE_SENDING)
            raise NoAnswerError(f"{self._who} cannot be reached ({type(error).__name__}).", sent) from None
        except A2AError as error:
            raise NoAnswerError(f"{self._who} answered with something that is not A2A. {error}") from None


def _origin(url: URL) -> tuple[str, str | None, int | None]:
    return url.scheme, url.host, url.port
