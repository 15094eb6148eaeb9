"""A document cut into passages that know where they came from."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from protolink_bus.tools.readable import Readable
from protolink_bus.tools.textfile import split_lines

PASSAGE_CHARS = 1000
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_HEADING = re.compile(r"#{1,6} +(\S.*)")


@dataclass(frozen=True)
class Passage:
    """`citation` is the source with its lines, page or section. `score` orders the results of one search."""

    text: str
    source: str
    citation: str
    section: str = ""
    score: float = 0


def cut(source: str, document: Readable) -> Iterator[Passage]:
    """Whole paragraphs where they fit, and a new passage at each heading."""
    for page, text in enumerate(document.pages, 1):
        for section, first, last, body in _spans(_clean(text), document.title):
            if document.kind == "text":
                place = f"line {first}" if first == last else f"lines {first}-{last}"
            else:
                place = f"page {page}" if document.kind == "pdf" else section
            yield Passage(body, source, f"{source}, {place}" if place else source, section)


def _clean(text: str) -> str:
    """A log's colour codes would stick to the word after them."""
    return _COLOUR.sub("", unicodedata.normalize("NFC", text)).replace("\xa0", " ")


def _spans(text: str, section: str) -> Iterator[tuple[str, int, int, str]]:
    """The section, first line, last line and text of each passage."""
    body, first, last = "", 0, 0
    headings_only = True
    for number, end, block, heading in _blocks(text):
        if body and ((heading and not headings_only) or len(body) * (not headings_only) + len(block) > PASSAGE_CHARS):
            yield section, first, last, body
            body, headings_only = "", True
        if not body:
            first = number
        body += ("" if not body else " " if number == last else "\n" * min(number - last, 2)) + block
        last, section = end, heading[:200] or section
        headings_only = headings_only and bool(heading) and len(body) < PASSAGE_CHARS // 2
    if body:
        yield section, first, last, body


def _blocks(text: str) -> Iterator[tuple[int, int, str, str]]:
    """Paragraphs, or pieces of long ones: first line, last line, text, and the title if it is a heading."""
    held: list[str] = []
    size = 0
    fenced = False
    for number, (line, _) in enumerate([*split_lines(text), ("", "")], 1):
        line = line.rstrip()
        fenced ^= line.lstrip().startswith(("```", "~~~"))
        heading = None if fenced or len(line) > PASSAGE_CHARS else _HEADING.match(line)
        if held and (not line or heading or size + len(line) > PASSAGE_CHARS):
            yield number - len(held), number - 1, "\n".join(held), ""
            held, size = [], 0
        if heading:
            yield number, number, line, heading[1]
        elif len(line) > PASSAGE_CHARS:
            yield from ((number, number, piece, "") for piece in _pieces(line) if piece)
        elif line:
            held.append(line)
            size += len(line) + 1


def _pieces(line: str) -> Iterator[str]:
    """A long line, broken after a sentence if it can be, or else after a word."""
    start = 0
    while start < len(line):
        piece = line[start : start + PASSAGE_CHARS]
        if start + len(piece) < len(line):
            ends = (piece.rfind(mark, PASSAGE_CHARS // 2) + 1 for mark in (". ", "。", " ", ","))
            piece = piece[: next(filter(None, ends), PASSAGE_CHARS)]
        start += len(piece)
        yield piece.strip()
