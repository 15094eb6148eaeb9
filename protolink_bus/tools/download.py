"""One guarded GET, capped in size and time."""

import asyncio
import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from protolink_bus.tools.textfile import UnreadableError


@dataclass(frozen=True)
class Download:
    url: str
    status: int
    media_type: str
    charset: str | None
    body: bytes


async def download(
    url: str,
    *,
    allow_private: Sequence[str],
    max_bytes: int,
    timeout: float,
    headers: Mapping[str, str] | None = None,
) -> Download:
    """Raises `UnreadableError` with the cause. With `headers`, which may hold a key, no redirect is followed."""
    await asyncio.to_thread(importlib.import_module, "protolink_bus.outbound")
    import aiohttp

    from protolink_bus.outbound import PrivateAddressError, guarded_session

    if not url.lower().startswith(("http://", "https://")):
        raise UnreadableError("a URL must start with http:// or https://")
    session = guarded_session(allow_private, timeout=timeout)
    try:
        async with session, session.get(url, headers=headers, allow_redirects=not headers) as response:
            if response.status >= 300:
                raise UnreadableError(f"the server answered {response.status} {response.reason}")
            body = bytearray()
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > max_bytes:
                    raise UnreadableError(f"it is larger than the limit of {max_bytes:,} bytes")
            return Download(str(response.url), response.status, response.content_type, response.charset, bytes(body))
    except PrivateAddressError as error:
        raise UnreadableError(str(error).rstrip(".")) from None
    except TimeoutError:
        raise UnreadableError(f"it did not arrive within {timeout:g} s") from None
    except aiohttp.TooManyRedirects:
        raise UnreadableError("it redirects too many times") from None
    except aiohttp.ClientConnectorError as error:
        raise UnreadableError(f"no connection to {error.host} ({error.os_error})") from None
    except (aiohttp.NonHttpUrlClientError, ValueError):
        raise UnreadableError("it is, or redirects to, no valid HTTP URL") from None
    except aiohttp.ClientError as error:
        raise UnreadableError(f"the reply was broken ({type(error).__name__})") from None
