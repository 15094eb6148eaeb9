"""The rows of tables in a text, each with the header that a passage must repeat to be understood."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import median_high
from typing import NamedTuple

MAX_ROW_CHARS = 4000
"""A longer row is cut, and a longer header is not repeated."""
_RULE = re.compile(r"(?=.*\|)(?=.*-)[-|: \t]+")
_SAMPLE_ROWS = 50


class Row(NamedTuple):
    """A line, or a CSV record of several. Only one in a table's body has a `header`."""

    first: int
    last: int
    text: str
    header: str = ""


def markdown_rows(lines: Sequence[str]) -> Iterator[Row]:
    header = ""
    for number, line in enumerate(lines, 1):
        if "|" not in line:
            header = ""
        yield Row(number, number, line, header)
        if not header and number > 1 and "|" in lines[number - 2] and _RULE.fullmatch(line):
            header = _repeatable(lines[number - 2 : number])


def csv_rows(lines: Sequence[str]) -> Iterator[Row]:
    samples = {each: [*islice(_records(lines, each), _SAMPLE_ROWS)] for each in "\t;,|"}
    delimiter = max(samples, key=lambda each: _evenness([cells for _, _, cells in samples[each]]))
    end = _header_end(samples[delimiter])
    header = _repeatable([line for line in lines[:end] if line.strip(f' "{delimiter}')])
    for first, last, _ in _records(lines, delimiter):
        yield Row(first, last, "\n".join(lines[first - 1 : last]), header if first > end else "")


def _header_end(sample: list[tuple[int, int, list[str]]]) -> int:
    """The first row that is as full as most ends the header, which so takes in a title or group names above it."""
    # The first cell does not count, since a header's corner may be empty.
    filled = [(last, sum(map(bool, cells[1:]))) for _, last, cells in sample if any(cells)]
    usual = median_high(count for _, count in filled) if filled else 0
    return next((last for last, count in filled if count >= usual), 0)


def _evenness(records: list[list[str]]) -> tuple[int, int]:
    """How many records have the usual number of cells, and that number. A wrong delimiter gives few of either."""
    widths = [len(each) for each in records if len(each) > 1]
    return max(((widths.count(each), each) for each in widths), default=(0, 0))


def _records(lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    """The first line, the last line and the cells of each."""
    reader, done = csv.reader(lines, delimiter=delimiter), 0
    while done < len(lines):
        try:
            cells = next(reader)
        except csv.Error:  # a cell is huge, or a quote is never closed
            cells = []
        yield done + 1, (done := reader.line_num), cells


def _repeatable(lines: Sequence[str]) -> str:
    # A formatter pads cells to the widest of their column.
    header = re.sub(r"( |---)\1{3,}", r"\1", "\n".join(lines))
    return header if len(header) <= MAX_ROW_CHARS else ""
