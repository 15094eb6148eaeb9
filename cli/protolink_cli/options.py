"""The options that commands share, and the types of their values."""

import os
import re
import shlex
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import fields
from datetime import UTC, datetime, timedelta
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
import webencodings

from protolink_bus import AgentClient, Settings
from protolink_bus.data.context import check_tenant
from protolink_bus.errors import UsageError

MAX_STDIN = 64 * 2**20

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def add_bus_options(parser: ArgumentParser, *, worker: bool = False) -> None:
    """A flag for each setting of a client or, with `worker`, of a worker."""
    group = parser.add_argument_group("the bus", "Give secrets by their variables: other users can see a flag.")
    for each in fields(Settings):
        if worker or not each.metadata["worker"]:
            default = "" if each.default is None else f", default {each.default}"
            about = f"{each.metadata['help']} (${Settings.variable(each.name)}{default})".replace("%", "%%")
            group.add_argument(f"--{each.name.replace('_', '-')}", metavar=each.name.split("_")[-1].upper(), help=about)


def add_json_option(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_yes_option(parser: ArgumentParser) -> None:
    parser.add_argument("--yes", "-y", action="store_true", help="do not ask first; needed where there is no terminal")


def add_answer_options(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="the request, or a task with only one such request open in its tree")
    parser.add_argument("--by", metavar="NAME", help="who answers, for the record (default: your user name)")
    add_json_option(parser)
    add_bus_options(parser)


def bus_settings(args: Namespace) -> dict[str, Any]:
    """The settings that were given as flags, as keyword arguments for `Worker` or `AgentClient`."""
    return {each.name: value for each in fields(Settings) if (value := getattr(args, each.name, None)) is not None}


def hint(args: Namespace | None, *words: str) -> str:
    """A command to copy, which reaches the bus that the flags in `args` named. Their secrets are left out."""
    given = bus_settings(args) if args else {}
    flags = {each.name: given[each.name] for each in fields(Settings) if each.repr and each.name in given}
    if "url" in given:
        flags = {"url": Settings(url=given["url"]).shown_url, **flags}
    options = (word for name, value in flags.items() for word in (f"--{name.replace('_', '-')}", value))
    return shlex.join(["protolink-bus", *words, *options])


def connect(args: Namespace) -> AgentClient:
    client = AgentClient(**bus_settings(args))
    if "aiohttp" not in sys.modules and not re.search(r"\bwss?://", client.settings.url):
        # nats-py loads aiohttp if it can, for WebSocket URLs alone. That is a third of a short command's time.
        sys.modules["aiohttp"] = None  # type: ignore[assignment]
        try:
            import_module("nats")
        finally:
            del sys.modules["aiohttp"]
    return client


def describe_bus(settings: Settings) -> str:
    """Where the bus is, without the credentials that a URL may hold."""
    where = settings.shown_url
    return f"{where} in namespace {settings.namespace}" if settings.namespace else where


def text_or_stdin(text: str) -> str:
    if text != "-":
        return text
    if sys.stdin is None:
        raise ArgumentTypeError("stdin is closed")
    if len(data := sys.stdin.buffer.read(MAX_STDIN + 1)) > MAX_STDIN:
        raise ArgumentTypeError(f"stdin is longer than {MAX_STDIN >> 20} MiB")
    try:
        text = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        raise ArgumentTypeError(f"stdin is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise ArgumentTypeError("stdin is binary, or UTF-16 without a byte-order mark. Save text as UTF-8.")
    return text.replace("\r\n", "\n").rstrip("\n")


def json_value(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ArgumentTypeError(f'not JSON ({error}). Text needs double quotes, as in \'{{"a": "b"}}\'.') from None


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json_value(text), dict):
        raise ArgumentTypeError("not a JSON object, such as '{\"amount\": 200}'.")
    return value


def path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # Path.expanduser raises at an unknown user


def tenant(text: str) -> str:
    """An empty one, as from a variable that is not set, must not pass for none."""
    try:
        check_tenant(text)
    except UsageError as error:
        raise ArgumentTypeError(str(error)) from None
    return text


def port_number(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ArgumentTypeError(f"a port is a number up to 65535, or 0 for any free one, not {text!r}")
    return int(text)


def count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"a whole number from 0 up is needed, not {text!r}")
    return int(text)


def seconds(text: str) -> float:
    if not (found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw]?)", text.strip())):
        raise ArgumentTypeError(f"a duration is like 90, 90s, 15m, 2h or 7d, not {text!r}")
    return float(found[1]) * _SECONDS[found[2]]


def moment(text: str) -> datetime:
    """So long ago, or an ISO 8601 time, which is local unless it says otherwise."""
    try:
        if text[-1:] in "smhdw":
            return datetime.now(UTC) - timedelta(seconds=seconds(text))
        return datetime.fromisoformat(text).astimezone()
    except (ArgumentTypeError, ValueError, OverflowError):
        raise ArgumentTypeError(f"a time is like 15m, 2h, 7d, 2027-01-31 or 2027-01-31T09:00, not {text!r}") from None
