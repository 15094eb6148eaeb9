"""Every setting, each with a default and an environment variable."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypedDict, Unpack

from protolink_bus.errors import UsageError, suggest
from protolink_bus.scrubbing import hide


def _setting(default: Any, about: str, kind: type = str, *, worker: bool = False, secret: bool = False) -> Any:
    return field(default=default, repr=not secret, metadata={"help": about, "type": kind, "worker": worker})


@dataclass(frozen=True)
class Settings:
    """The settings of a client or a worker. Each is also a keyword argument and an environment variable."""

    url: str = _setting("nats://127.0.0.1:4222", "NATS URLs, separated by commas, or memory://NAME", secret=True)
    namespace: str | None = _setting(None, "keeps several meshes apart on one server")
    domain: str | None = _setting(None, "the JetStream domain that holds the mesh, as seen from a leaf node")
    credentials: str | None = _setting(None, "a NATS .creds file")
    user: str | None = _setting(None, "the NATS user")
    password: str | None = _setting(None, "that user's password", secret=True)
    token: str | None = _setting(None, "a NATS token", secret=True)
    tls_ca: str | None = _setting(None, "a PEM file of the authorities to trust")
    tls_cert: str | None = _setting(None, "a PEM file with the client's certificate")
    tls_key: str | None = _setting(None, "a PEM file with the client's key")
    inbox_prefix: str = _setting("_INBOX", "where replies go, for users with an inbox of their own")
    stream_replicas: int | None = _setting(None, "copies of new streams: 3 on a cluster, else 1", int)
    max_bytes: int | None = _setting(None, "the size of a new mesh, shared out among its streams", int)
    max_payload: int | None = _setting(None, "bytes in a message: the server's, or 64 KiB behind a leaf node", int)
    outage_timeout: float = _setting(30.0, "seconds that a client rides out an outage, and anyone a refusal", float)
    max_concurrency: int = _setting(100, "tasks that a worker runs at once for each agent", int, worker=True)
    lease: float = _setting(10.0, "seconds of a worker's silence before a takeover", float, worker=True)
    linger: float = _setting(2.0, "seconds that a waiting task stays in memory", float, worker=True)
    drain_timeout: float = _setting(25.0, "seconds that a stopping worker gives to effects", float, worker=True)
    cleanup_timeout: float = _setting(30.0, "seconds that a canceled task has to clean up", float, worker=True)
    max_crashes: int = _setting(5, "crashes in a row, with no progress, that fail a task", int, worker=True)
    retention: float = _setting(7 * 86400.0, "seconds that ended tasks are kept; 0 for ever", float, worker=True)

    def __post_init__(self) -> None:
        hide(self, self.password, self.token, urls=[self.url if "://" in self.url else f"nats://{self.url}"])

    @property
    def shown_url(self) -> str:
        """`url` without the credentials that it may hold, even a password with a slash or a comma in it."""
        return re.sub(r"(^|,)(\s*\w+://)?((?!://).)*@", r"\1\2", self.url)

    @staticmethod
    def variable(name: str) -> str:
        """The environment variable for a setting."""
        return "NATS_URL" if name == "url" else f"PROTOLINK_{name.upper()}"

    @classmethod
    def load(cls, **options: "Unpack[SettingsOptions]") -> Self:
        """Take each setting from its keyword argument if that is not None, else the environment, else the default."""
        given: Mapping[str, Any] = options
        kinds = {each.name: each.metadata["type"] for each in fields(cls)}
        for name in given.keys() - kinds.keys():
            raise UsageError(f"There is no setting {name!r}.{suggest(name, kinds)}")
        values: dict[str, Any] = {}
        for name, kind in kinds.items():
            value = given[name] if given.get(name) is not None else os.environ.get(cls.variable(name)) or None
            if value is not None:
                values[name] = str(value).strip() if kind is str else _number(name, value, kind)
        if not re.fullmatch(r"[A-Za-z0-9-]{1,32}", values.get("namespace", "-")):
            raise UsageError(f"A namespace is 1 to 32 letters, digits and hyphens, not {values['namespace']!r}.")
        if not re.fullmatch(r"[\w-]{1,100}", values.get("domain", "-")):
            raise UsageError(f"A domain is a name of letters, digits, _ and -, not {values['domain']!r}.")
        if values.get("max_payload", 4096) < 4096:
            raise UsageError(f"max_payload is at least 4096 bytes, not {values['max_payload']}.")
        return cls(**values)


class SettingsBesideUrl(TypedDict, total=False):
    """The settings as keywords. None leaves one to its variable or its default."""

    namespace: str | None
    domain: str | None
    credentials: str | os.PathLike[str] | None
    user: str | None
    password: str | None
    token: str | None
    tls_ca: str | os.PathLike[str] | None
    tls_cert: str | os.PathLike[str] | None
    tls_key: str | os.PathLike[str] | None
    inbox_prefix: str | None
    stream_replicas: int | None
    max_bytes: int | None
    max_payload: int | None
    outage_timeout: float | None
    max_concurrency: int | None
    lease: float | None
    linger: float | None
    drain_timeout: float | None
    cleanup_timeout: float | None
    max_crashes: int | None
    retention: float | None


class SettingsOptions(SettingsBesideUrl, total=False):
    url: str | None


def _number(name: str, value: Any, kind: type) -> Any:
    zero_is_fine = name in ("linger", "drain_timeout", "cleanup_timeout", "retention")
    try:
        number = kind(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not (0 < number < math.inf or (number == 0 and zero_is_fine)):
        wanted = f"{'a whole' if kind is int else 'a'} number {'from 0 up' if zero_is_fine else 'above 0'}"
        raise UsageError(f"The setting {name} ({Settings.variable(name)}) must be {wanted}, not {value!r}.")
    return number
