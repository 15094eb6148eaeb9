"""The keys that the format drops above `config`. One may be a misspelling, which must not empty a file unnoticed."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

from .fields import JsonObject, Section
from .model import BaseNode, Blueprint, Edge, Project
from .problems import Location

_VITAL = ("nodes", "edges", "config", "condition")


def misspelt(document: JsonObject) -> Iterator[tuple[Location, str]]:
    """Errors: without the key that was meant, a part of the blueprint would be gone."""
    for at, meant in _strays(document):
        if meant in _VITAL:
            yield at, f"is not a field here. Did you mean {meant!r}?"


def ignored(document: JsonObject) -> Iterator[tuple[Location, str]]:
    for at, meant in _strays(document):
        yield at, f"ignores the unknown key {str(at[-1])[:40]!r}" + (f". Did you mean {meant!r}?" if meant else "")


def _strays(document: JsonObject) -> Iterator[tuple[Location, str | None]]:
    yield from _unknown(document, Blueprint, ())
    yield from _unknown(document.get("project"), Project, ("project",))
    for group, model in ("nodes", BaseNode), ("edges", Edge):
        for index, item in enumerate(items if isinstance(items := document.get(group), list) else []):
            yield from _unknown(item, model, (group, index))


def _unknown(item: Any, model: type[Section], at: Location) -> Iterator[tuple[Location, str | None]]:
    """Each unknown key, with the missing one that it resembles."""
    if not isinstance(item, dict):
        return
    known = [field.alias or name for name, field in model.model_fields.items()]
    missing = [name for name in known if not item.get(name)]
    for key, value in item.items():
        if key not in known and value not in (None, "", [], {}):
            yield (*at, key), next(iter(get_close_matches(key[:40].strip().lower(), missing, 1, 0.8)), None)
