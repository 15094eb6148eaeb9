"""The interface that every backend keeps."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from protolink_bus.errors import ConflictError, ProtolinkError, UsageError

FORMAT = 1
MAX_KEY_BYTES = 1024
MAX_NAMESPACE_BYTES = 128
MAX_VALUE_BYTES = 64 * 1024 * 1024
MAX_TTL = 100 * 365 * 86400


class StorageError(ProtolinkError):
    """A store cannot be reached, read or written."""

    code = "storage"


class FormatError(StorageError):
    """Stored data is damaged, or was written by a later release. Retrying does not help."""


class Entry(NamedTuple):
    """A stored value, with the revision to pass as `expected` in a compare-and-set."""

    value: bytes
    revision: int


class Storage(ABC):
    """A key-value store of bytes under text keys, with compare-and-set and expiry.

    The public methods check their arguments, so a backend implements only the four abstract ones. `ttl` is the default
    lifetime of a value, in seconds.
    """

    def __init__(self, *, namespace: str = "default", ttl: float | None = None) -> None:
        _check_text("namespace", namespace, MAX_NAMESPACE_BYTES)
        self.namespace = namespace
        self.ttl = _lifetime(ttl)

    async def get(self, key: str) -> Entry | None:
        """The key's entry, or None if it is absent or has expired."""
        _check_text("key", key, MAX_KEY_BYTES)
        return await self._get(key)

    async def put(self, key: str, value: bytes, *, expected: int | None = None, ttl: float | None = None) -> int:
        """Store a value and return its revision, which this key never had before.

        With `expected`, raise `ConflictError` unless the key is at that revision; 0 means absent.
        Each put starts the lifetime again, and `ttl=math.inf` keeps the value for good.
        """
        _check_text("key", key, MAX_KEY_BYTES)
        if not isinstance(value, bytes):
            raise UsageError(f"A stored value must be bytes, not {type(value).__name__}.")
        if len(value) > MAX_VALUE_BYTES:
            raise UsageError(f"The value of {key!r} has {len(value):,} bytes; the limit is {MAX_VALUE_BYTES:,}.")
        if expected is not None and (type(expected) is not int or not 0 <= expected < 2**63):
            raise UsageError(f"expected must be a revision, 0 for an absent key, or None, not {expected!r}.")
        revision = await self._put(key, value, expected, self.ttl if ttl is None else _lifetime(ttl))
        if revision is None:
            problem = f"is not at revision {expected}" if expected else "exists already"
            raise ConflictError(f"The key {key!r} {problem}.")
        return revision

    async def delete(self, key: str) -> None:
        """Remove the key, if it is there."""
        _check_text("key", key, MAX_KEY_BYTES)
        await self._delete(key)

    async def keys(self, prefix: str = "") -> list[str]:
        """The live keys that start with `prefix`, sorted."""
        _check_text("prefix", prefix, MAX_KEY_BYTES)
        return sorted(await self._keys(prefix))

    async def aclose(self) -> None:  # noqa: B027 - not every backend holds something
        """Close the connections. The next use opens them again, on any event loop."""

    @abstractmethod
    async def _get(self, key: str) -> Entry | None: ...

    @abstractmethod
    async def _put(self, key: str, value: bytes, expected: int | None, ttl: float | None) -> int | None:
        """The new revision, or None if `expected` does not hold. Here a `ttl` of None means for good."""

    @abstractmethod
    async def _delete(self, key: str) -> None: ...

    @abstractmethod
    async def _keys(self, prefix: str) -> list[str]:
        """In any order."""


def check_format(found: int, place: str, known: int = FORMAT) -> None:
    if found > known:
        raise FormatError(
            f"The data in {place} has format {found}, and this release reads {known}. Upgrade protolink-bus."
        )


def _check_text(what: str, text: str, limit: int) -> None:
    if not isinstance(text, str):
        raise UsageError(f"A storage {what} must be text, not {type(text).__name__}.")
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise UsageError(f"The storage {what} {text[:40]!r} is not valid Unicode: it has a lone surrogate.") from None
    if size > limit:
        raise UsageError(f"The storage {what} {text[:40]!r}... has {size:,} bytes; the limit is {limit:,}.")


def _lifetime(ttl: float | None) -> float | None:
    if ttl is None or ttl == math.inf:
        return None
    if isinstance(ttl, bool) or not isinstance(ttl, int | float) or not 0 < ttl <= MAX_TTL:
        raise UsageError(f"ttl must be a number of seconds, above 0 and up to 100 years, or math.inf; not {ttl!r}.")
    return ttl
