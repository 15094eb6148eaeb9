"""The hosts, ports and paths of our HTTP servers."""

import os
import re
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from protolink_bus.errors import UsageError

__all__ = ["as_address", "host_name", "is_loopback", "is_plain_path", "listening_socket", "with_port"]


def host_name(header: str) -> str:
    """The name or address in a `Host` header, in lower case, or "" if it has none."""
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def as_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    return host == "localhost" or bool((address := as_address(host)) and address.is_loopback)


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_plain_path(path: str) -> bool:
    """Whether it is empty or like /v1/desk, so that a router reads no pattern into it."""
    return bool(re.fullmatch(r"(/[\w.~-]+)*", path))


def listening_socket(who: str, host: str, port: int) -> socket.socket:
    """A socket for `web.SockSite`, or a `UsageError` that says why `who` has none."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        cause = os.strerror(number) if (number := getattr(error, "errno", 0) or 0) > 0 else error
        raise UsageError(f"{who} cannot listen on {with_port(host, port)}: {cause}.") from None
