"""What a host name tells by itself, for the servers that guard against other web pages."""

from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

__all__ = ["as_address", "host_name", "is_loopback", "with_port"]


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
