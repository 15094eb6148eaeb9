"""What is wrong with a blueprint, and where."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from protolink_bus.errors import UsageError

from .key_shapes import mask_keys

Location = tuple[str | int, ...]
MAX_PROBLEMS = 100


@dataclass(frozen=True)
class Problem:
    """An error or a warning. `node` and `edge` are ids, and `field` is the part of `path` inside that item."""

    message: str
    path: str = ""
    node: str | None = None
    edge: str | None = None
    label: str | None = None
    field: str = ""

    def __str__(self) -> str:
        place = f"{self.path} ({self.label})" if self.label else self.path
        return f"{place}: {self.message}" if place else self.message


class BlueprintError(UsageError):
    """A blueprint is not valid. `problems` holds the reasons."""

    code = "invalid_blueprint"

    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = tuple(problems[:MAX_PROBLEMS])
        super().__init__("\n".join(["The blueprint is not valid:", *(f"  {problem}" for problem in self.problems)]))


def locate(document: Any, location: Location, message: str) -> Problem:
    """A problem at `location`, named after the node or edge of the document that holds it."""
    message = mask_keys(message)
    match location:
        case ("nodes" | "edges" as group, int(index), *inside) if isinstance(item := document[group][index], dict):
            id_, label = (_short(item.get(key)) for key in ("id", "label"))
            node, edge = (id_, None) if group == "nodes" else (None, id_ or f"edge-{index + 1}")
            return Problem(message, _path(location), node, edge, label or node or edge, _path(tuple(inside)))
    return Problem(message, _path(location))


def _path(location: Location) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{_short(step)}" for step in location).lstrip(".")


def _short(text: object) -> str | None:
    return (
        "".join(char if char.isprintable() else "?" for char in mask_keys(text)[:100])
        if isinstance(text, str)
        else None
    )
