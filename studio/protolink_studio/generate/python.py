"""Python source from values. Text gets in only as an escaped literal, laid out as `ruff format` would leave it."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

WIDTH = 88
INDENT = "    "


class Code(str):
    """Source as it is. Never make one from a blueprint's text."""

    __slots__ = ()


class Call:
    """A call. Keyword arguments that are None are left out."""

    def __init__(self, function: str, /, *args: Any, **kwargs: Any) -> None:
        self.function = function
        self.arguments = [("", each) for each in args]
        self.arguments += [(f"{name}=", each) for name, each in kwargs.items() if each is not None]


def statement(lead: str, value: Any, depth: int = 1) -> str:
    """`lead`, such as `x = `, and a value: on one line if they fit, else with one item a line."""
    margin = INDENT * depth
    return margin + lead + _render(value, margin, _width(margin + lead), 0)


def literal(text: str) -> str:
    quote = _quote(text)
    return quote + _escaped(text, quote) + quote


def docstring(text: str, depth: int = 0) -> str:
    """One line of text, wrapped. A backslash or a quote in it stays one."""
    margin = INDENT * depth
    lines = [_escaped(line.strip(), '"') for line in _pieces(" ".join(text.split()), WIDTH - len(margin) - 6)]
    if len(lines) == 1:
        return f'{margin}"""{lines[0]}"""'
    return f'{margin}"""' + "".join(f"{line}\n{margin}" for line in lines) + '"""'


def _render(value: Any, margin: str, before: int, after: int) -> str:
    if before + _width(flat := _flat(value)) + after <= WIDTH:
        return flat
    inner = margin + INDENT
    if (group := _group(value)) and group[1]:
        opening, items, closing = group
        lines = [f"{inner}{lead}{_render(item, inner, _width(inner + lead), 1)},\n" for lead, item in items]
        return f"{opening}\n{''.join(lines)}{margin}{closing}"
    if type(value) is str and _width(inner + flat) > WIDTH:
        pieces = [literal(piece) for piece in _pieces(value, WIDTH - len(inner) - 2)]
        if len(pieces) > 1:
            return "(\n" + "".join(f"{inner}{piece}\n" for piece in pieces) + f"{margin})"
    if type(value) is str and _width(inner + flat) <= WIDTH:
        return f"(\n{inner}{flat}\n{margin})"
    return flat


def _flat(value: Any) -> str:
    if group := _group(value):
        opening, items, closing = group
        return opening + ", ".join(lead + _flat(item) for lead, item in items) + closing
    if isinstance(value, str):
        return value if isinstance(value, Code) else literal(value)
    assert isinstance(value, int | float | None)
    return repr(value).replace("e+", "e")


def _group(value: Any) -> tuple[str, list[tuple[str, Any]], str] | None:
    if isinstance(value, Call):
        return f"{value.function}(", value.arguments, ")"
    if isinstance(value, dict):
        return "{", [(f"{_flat(key)}: ", item) for key, item in value.items()], "}"
    if isinstance(value, list | tuple):
        return "[", [("", item) for item in value], "]"
    return None


def _quote(text: str) -> str:
    return "'" if text.count('"') > text.count("'") else '"'


def _escaped(text: str, quote: str) -> str:
    """What cannot be seen, such as a change of writing direction, is spelt out."""
    shown = text.replace("\\", "\\\\").replace(quote, f"\\{quote}")
    return shown if shown.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)


def _pieces(text: str, room: int) -> Iterator[str]:
    """Cut after spaces and line ends, and inside a word only if it is longer than a line."""
    piece, used = "", 0
    for word in re.findall(r"[^ \n]*[ \n]|[^ \n]+", text):
        for part in word if _width(_escaped(word, '"')) > room else [word]:
            width = _width(_escaped(part, '"'))
            if piece and (used + width > room or piece.endswith("\n")):
                yield piece
                piece, used = "", 0
            piece, used = piece + part, used + width
    yield piece


def _width(source: str) -> int:
    if source.isascii():
        return len(source)
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in source)
