"""Lists and objects that a model has sent as JSON text, which small models and some APIs often do."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from protolink_bus.data.values import too_deep

Path = tuple[str | int, ...]


class Problem(NamedTuple):
    """What a check has found wrong with a value."""

    path: Path
    message: str
    mistyped: tuple[Path, ...] = ()
    """The places where it wanted another type. Only there is text read as JSON: text that fits stays text."""


def summarize(problems: list[Problem]) -> str:
    return "; ".join(f"{'.'.join(map(str, each.path)) or 'value'}: {each.message}" for each in problems[:10])


def read_json_text(args: bytes, problems: Iterable[Problem]) -> bytes | None:
    """The arguments with the mistyped text read, or None if none of it is a list or an object."""
    given = msgspec.json.decode(args)
    # All are found before any is replaced, since several problems may name one place.
    places = [_find(given, path) for problem in problems for path in problem.mistyped]
    changed = False
    for parent, key in filter(None, places):
        if isinstance(text := parent[key], str) and text.lstrip().startswith(("[", "{")):
            try:
                parent[key], changed = msgspec.json.decode(text), True
            except (msgspec.DecodeError, RecursionError):
                continue
    try:
        return read if changed and not too_deep(read := msgspec.json.encode(given)) else None
    except RecursionError:
        return None


def _find(value: Any, path: Path) -> tuple[Any, str | int] | None:
    """The container and the key at the end of a path, in which pydantic also names the members of unions."""
    place = None
    for key in path:
        if key in (value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()):
            place, value = (value, key), value[key]
    return place
