"""A flow as a Mermaid flowchart. Ids are generated and labels escaped, so no name can alter the drawing."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

AGENT, FUNCTION, CHOICE, JUNCTION, TERMINAL = "[%s]", "(%s)", "{%s}", "((%s))", "([%s])"


class Figure(NamedTuple):
    """The nodes by which a part of the drawing is entered and left."""

    entry: str
    exits: list[str]


class Drawing:
    def __init__(self) -> None:
        self._nodes: list[str] = []
        self._edges: list[str] = []
        self._ids = count(1)
        self._indent = "    "

    def node(self, label: str, shape: str) -> Figure:
        id = f"n{next(self._ids)}"
        self._nodes.append(f"{self._indent}{id}{shape % _quoted(label)}")
        return Figure(id, [id])

    def link(self, sources: Iterable[str], target: str, label: str | None = None) -> None:
        arrow = "-->" if label is None else f"-->|{_quoted(label)}|"
        self._edges += [f"    {source} {arrow} {target}" for source in sources]

    @contextmanager
    def box(self, label: str) -> Iterator[None]:
        outer = self._indent
        self._nodes.append(f"{outer}subgraph n{next(self._ids)}[{_quoted(label)}]")
        self._indent += "    "
        yield
        self._indent = outer
        self._nodes.append(f"{outer}end")

    def __str__(self) -> str:
        return "\n".join(["flowchart TD", *self._nodes, *self._edges])


def _quoted(label: str) -> str:
    escaped = re.sub(r"[^\w ,.-]", lambda found: f"#{ord(found[0])};", " ".join(label.split()))
    return f'"{escaped or " "}"'
