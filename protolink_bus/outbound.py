"""HTTP requests to untrusted URLs, with private addresses blocked (SSRF protection).

This module imports aiohttp, so load it on first use.
"""

import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult

from protolink_bus.errors import ProtolinkError, UsageError

__all__ = ["PrivateAddressError", "check_host", "guarded_session", "is_public"]

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Private in effect, though `is_global` may pass them: protocol assignments, and Azure's host services.
_ALSO_PRIVATE = (ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32"))


class PrivateAddressError(ProtolinkError):
    """A request to a private address was refused before any connection was made."""

    code = "private_address"


def guarded_session(
    allow_private: Iterable[str] = (), *, timeout: float = 30, resolver: AbstractResolver | None = None
) -> aiohttp.ClientSession:
    """A session that connects only to public addresses, and to the names, addresses or networks in `allow_private`.

    Each request and each redirect is checked, and goes to the very address that was checked.
    It keeps no cookies and uses no proxy. `timeout` covers a request with its redirects and its body.
    """
    guard = _Guard(allow_private, resolver or aiohttp.ThreadedResolver())
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(resolver=guard),
        middlewares=[guard.check_request],
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=timeout),
        headers={"User-Agent": "protolink-bus"},
    )


async def check_host(host: str, allow_private: Iterable[str] = ()) -> None:
    """Raise the error that a guarded session would raise for this host, without connecting to it."""
    await _Guard(allow_private, aiohttp.ThreadedResolver()).resolve(host, 0, socket.AF_UNSPEC)


def is_public(address: str) -> bool:
    """Whether an IP address is on the public internet."""
    ip = _unwrapped(address)
    if ip.version == 6 and ip not in _GLOBAL_UNICAST:
        return False
    return ip.is_global and not ip.is_multicast and not any(ip in network for network in _ALSO_PRIVATE)


def _unwrapped(address: str) -> IPv4Address | IPv6Address:
    """An IPv6 address that only carries an IPv4 one counts as that one."""
    ip = ip_address(address)
    if isinstance(ip, IPv4Address):
        return ip
    return IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour or ip


class _Guard(AbstractResolver):
    def __init__(self, allowed: Iterable[str], resolver: AbstractResolver) -> None:
        if isinstance(allowed, str):
            raise UsageError("allow_private is a list of hosts or networks, not one string.")
        self._resolver = resolver
        self._names = set()
        self._networks = []
        for each in allowed:
            try:
                self._networks.append(ip_network(each, strict=False))
            except ValueError:
                if set(each) & set("/:*"):
                    raise UsageError(f"{each!r} in allow_private is not a host name, address or network.") from None
                self._names.add(each.lower().rstrip("."))

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await self._resolver.resolve(host, port, family)
        if host.lower().rstrip(".") in self._names:
            return found
        if permitted := [each for each in found if self._permits(each["host"])]:
            return permitted
        raise _refusal(host)

    async def check_request(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        # aiohttp asks no resolver about a host that looks like an address.
        host = request.url.raw_host or ""
        if (":" in host or host.replace(".", "").isdigit()) and not self._permits(host):
            raise _refusal(host)
        return await send(request)

    def _permits(self, address: str) -> bool:
        with suppress(ValueError):
            return is_public(address) or any(_unwrapped(address) in network for network in self._networks)
        return False  # A form such as 127.1, which the system would take for an address.

    async def close(self) -> None:
        await self._resolver.close()


def _refusal(host: str) -> PrivateAddressError:
    return PrivateAddressError(f"{host} is not a public address, and is not among the allowed private ones.")
