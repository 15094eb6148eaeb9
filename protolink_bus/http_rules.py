"""What all our HTTP clients obey: the proxy variables, and a server's `Retry-After`."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

from protolink_bus.errors import UsageError


def proxy_for(url: str) -> str | None:
    """The proxy that `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY` choose.

    aiohttp's `trust_env` passes over `ALL_PROXY` and https:// proxies, and would add logins from `.netrc`.
    """
    from urllib.request import getproxies, proxy_bypass  # slow to import

    target, proxies = urlsplit(url), getproxies()
    kind = target.scheme if target.scheme in proxies else "all"
    if kind not in proxies or proxy_bypass(target.netloc.rpartition("@")[2]) or proxy_bypass(target.hostname or ""):
        return None
    if any(_is_in_range(target.hostname or "", each) for each in proxies.get("no", "").split(",")):
        return None
    proxy = proxies[kind].strip()
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    with suppress(ValueError):
        parts = urlsplit(proxy)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return proxy
    # Its value is not shown, since it may hold a password.
    raise UsageError(
        f"To reach {target.hostname}, ${kind.upper()}_PROXY must be like http://HOST:PORT, or $NO_PROXY must list it."
    )


def _is_in_range(host: str, entry: str) -> bool:
    """The models' HTTP client takes ranges such as 10.0.0.0/8 in `NO_PROXY`, and urllib does not."""
    try:
        return ip_address(host) in ip_network(entry.strip(), strict=False)
    except ValueError:
        return False


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds for which a response asks us to wait, if it does so in a way that can be read."""
    value = headers.get("retry-after", "")
    try:
        seconds = float(headers["retry-after-ms"]) / 1000 if "retry-after-ms" in headers else float(value)
    except ValueError:
        seconds = math.nan
        with suppress(ValueError, OverflowError):
            if date := parsedate_tz(value):
                seconds = mktime_tz(date) - time.time()
    return max(seconds, 0.0) if math.isfinite(seconds) else None
