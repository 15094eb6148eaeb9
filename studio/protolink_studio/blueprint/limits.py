"""The limits of the format, checked before anything else reads a document."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from .problems import Location

MAX_BYTES = 1 << 20
MAX_ITEMS = {"nodes": 200, "edges": 400}
MAX_DEPTH = 16
MAX_TEXT = 200_000
MAX_LIST = 5_000
MAX_KEYS = 2_000
MAX_SCHEMA_PARTS = 10_000
"""In all tools' schemas together. Checking one is slow, and the editor validates after every edit."""
TOO_BIG = "a blueprint may have 1 MiB of JSON at most"
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
_UNWRITABLE = re.compile("[\x00\ud800-\udfff]")


def breaches(document: dict[str, Any]) -> Iterator[tuple[Location, str]]:
    for group, limit in MAX_ITEMS.items():
        if isinstance(items := document.get(group), list) and len(items) > limit:
            yield (group,), f"has {len(items)} {group}, and the limit is {limit}"
            return
    clean = True
    for breach in _walk(document, ()):
        clean = False
        yield breach
    if clean and len(json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()) > MAX_BYTES:
        yield (), TOO_BIG
    elif clean and isinstance(nodes := document.get("nodes"), list):
        configs = (node["config"] for node in nodes if isinstance(node, dict) and isinstance(node.get("config"), dict))
        parts = sum(_parts(config.get(key)) for config in configs for key in ("input_schema", "output_schema"))
        if parts > MAX_SCHEMA_PARTS:
            yield ("nodes",), f"the tools' schemas have {parts:,} parts together, and the limit is {MAX_SCHEMA_PARTS:,}"


def _parts(schema: Any) -> int:
    """How many subschemas it has at most: its objects and booleans."""
    if isinstance(schema, list):
        return sum(map(_parts, schema))
    return 1 + sum(map(_parts, schema.values())) if isinstance(schema, dict) else isinstance(schema, bool)


def _walk(value: Any, at: Location) -> Iterator[tuple[Location, str]]:
    match value:
        case _ if len(at) > MAX_DEPTH:
            yield at, TOO_DEEP
        case str() if len(value) > MAX_TEXT:
            yield at, f"has more than {MAX_TEXT:,} characters"
        case str() if _UNWRITABLE.search(value):
            yield at, "has a NUL or half a surrogate pair"
        case float() if not math.isfinite(value):
            yield at, "must be a finite number"
        case list() if len(value) > MAX_LIST:
            yield at, f"has more than {MAX_LIST:,} items"
        case dict() if len(value) > MAX_KEYS:
            yield at, f"has more than {MAX_KEYS:,} keys"
        case dict() if not all(isinstance(key, str) for key in value):
            yield at, "has a key that is not text"
        case list():
            for index, item in enumerate(value):
                yield from _walk(item, (*at, index))
        case dict():
            for key, item in value.items():
                yield from _walk(key, at)
                yield from _walk(item, (*at, key))
        case _ if not isinstance(value, str | int | float | None):
            yield at, f"is a {type(value).__name__}, which JSON does not have"
