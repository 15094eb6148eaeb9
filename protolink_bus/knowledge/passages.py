"""A document cut into passages that know where they came from."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from protolink_bus.knowledge.tables import MAX_ROW_CHARS, Row, csv_rows, markdown_rows
from protolink_bus.tools.readable import Readable
from protolink_bus.tools.textfile import split_lines

PASSAGE_CHARS = 1000
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_HEADING = re.compile(r"#{1,6} +(\S.*)")


@dataclass(frozen=True)
class Passage:
    """A search result. `citation` is its source with the lines, page or section. `score` ranks it within one search."""

    text: str
    source: str
    citation: str
    section: str = ""
    score: float = 0


def cut(source: str, document: Readable) -> Iterator[Passage]:
    """Whole paragraphs where they fit, and a new passage at each heading. One that begins in a table has its header."""
    for page, text in enumerate(document.pages, 1):
        lines = [line.rstrip() for line, _ in split_lines(_clean(text))]
        blocks = _blocks(csv_rows(lines), False) if document.kind == "csv" else _blocks(markdown_rows(lines), True)
        for section, first, last, body in _spans(blocks, document.title):
            if document.kind in ("text", "csv"):
                place = f"line {first}" if first == last else f"lines {first}-{last}"
            else:
                place = f"page {page}" if document.kind == "pdf" else section
            yield Passage(body, source, f"{source}, {place}" if place else source, section)


def _clean(text: str) -> str:
    """A log's colour codes would stick to the word after them."""
    return _COLOUR.sub("", unicodedata.normalize("NFC", text)).replace("\xa0", " ")


def _spans(blocks: Iterable[tuple[Row, str]], section: str) -> Iterator[tuple[str, int, int, str]]:
    """The section, first line, last line and text of each passage."""
    header, body, first, last = "", "", 0, 0
    headings_only = True
    for block, heading in blocks:
        size = len(block.text) if headings_only else len(body) + len(block.text)
        if body and ((heading and not headings_only) or size > PASSAGE_CHARS):
            yield section, first, last, header + body
            body, headings_only = "", True
        if body:
            body += " " if block.first <= last else "\n" * min(block.first - last, 2)
        else:
            first, header = block.first, block.header and f"{block.header}\n"
        body += block.text
        last, section = block.last, heading[:200] or section
        headings_only = headings_only and bool(heading) and len(body) < PASSAGE_CHARS // 2
    if body:
        yield section, first, last, header + body


def _blocks(rows: Iterable[Row], has_headings: bool) -> Iterator[tuple[Row, str]]:
    """Paragraphs, or pieces of long ones, each with its title if it is a heading."""
    held: list[Row] = []
    size = 0
    fenced = False
    for row in chain(rows, [Row(0, 0, "")]):
        line = row.text
        fenced ^= line.lstrip().startswith(("```", "~~~"))
        heading = _HEADING.match(line) if has_headings and not fenced and len(line) <= PASSAGE_CHARS else None
        if held and (not line or heading or size + len(line) > PASSAGE_CHARS):
            yield Row(held[0].first, held[-1].last, "\n".join(each.text for each in held), held[0].header), ""
            held, size = [], 0
        if heading:
            yield row._replace(header=""), heading[1]
        elif len(line) > (MAX_ROW_CHARS if row.header else PASSAGE_CHARS):  # a row that is cut loses its columns
            yield from ((row._replace(text=piece), "") for piece in _pieces(line) if piece)
        elif line:
            held.append(row)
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
