"""All that the editor knows about the format. It has no list of fields of its own."""

from typing import Any

from .fields import JsonObject
from .key_shapes import KEY_SHAPE
from .limits import MAX_BYTES, MAX_DEPTH, MAX_ITEMS
from .model import ID, NODES, PAIRS, Condition, Edge, Project
from .secrets import NAME_TABLES, RULES, SECRET_KEYS, VARIABLE
from .validate import starter_document

_TITLES = {"llm": "LLM"}
_NEW_NODES = {"tool": {"implementation": "builtin"}}


def catalog() -> JsonObject:
    """The kinds of node with their JSON Schemas, what may be joined, the limits, the secrets rule and the starter."""
    return {
        "kinds": {kind: _kind(kind, node.config_model()) for kind, node in NODES.items()},
        "project": Project.model_json_schema(),
        "edge": Edge.model_json_schema(),
        "condition": Condition.model_json_schema(),
        "pairs": PAIRS,
        "limits": {**MAX_ITEMS, "bytes": MAX_BYTES, "depth": MAX_DEPTH, "id": ID},
        "secrets": {
            "keys": sorted(SECRET_KEYS),
            "names": NAME_TABLES,
            "variable": VARIABLE,
            "shape": KEY_SHAPE,
            "rules": [rule._asdict() for rule in RULES],
        },
        "starter": starter_document(),
    }


def _kind(kind: str, config: Any) -> JsonObject:
    title = _TITLES.get(kind, kind.capitalize())
    return {"title": title, "schema": config.model_json_schema(), "initial": _NEW_NODES.get(kind, {})}
