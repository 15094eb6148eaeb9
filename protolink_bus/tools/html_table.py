"""An HTML table as a Markdown one, in which each value stands in its own column."""

import re
from dataclasses import dataclass, field

from protolink_bus.tools.textfile import UnreadableError

_REPEATED_CHARS = 200
_MAX_COLUMNS = 1000


@dataclass(eq=False)
class Cell:
    is_header: bool
    rows: int
    columns: int
    text: list[str] = field(default_factory=lambda: ["\n"])


class Allowance:
    """A few spans can stand for a huge grid, so a page's tables may fill only so many characters."""

    def __init__(self, chars: int) -> None:
        self._left = chars

    def spend(self, chars: int) -> None:
        self._left -= chars
        if self._left < 0:
            raise UnreadableError("its tables span far more cells than it holds")


class Table:
    def __init__(self, around: list[str], is_layout: bool) -> None:
        self.around = around
        """The text that it stands in."""
        self.is_layout = is_layout
        self.holds_sections = False
        """Whether a cell has a heading, preformatted text or another table."""
        self._groups: list[tuple[str, list[list[Cell]]]] = [("tbody", [])]
        self._row: list[Cell] | None = None

    def begin_group(self, tag: str) -> None:
        self._groups.append((tag, []))
        self._row = None

    def end_row(self) -> None:
        self._row = None

    def begin_row(self) -> list[Cell]:
        self._row = []
        self._groups[-1][1].append(self._row)
        return self._row

    def begin_cell(self, tag: str, attributes: dict[str, str | None]) -> Cell:
        is_header = tag == "th" or self._groups[-1][0] == "thead"
        # A rowspan of 0 reaches to the end of its group.
        rows, columns = _span(attributes.get("rowspan")) or 2**31, _span(attributes.get("colspan")) or 1
        cell = Cell(is_header, rows, min(columns, _MAX_COLUMNS))
        (self.begin_row() if self._row is None else self._row).append(cell)
        return cell

    def as_text(self, allowance: Allowance) -> str:
        groups = [rows for _, rows in sorted(self._groups, key=lambda each: ("thead", "tbody", "tfoot").index(each[0]))]
        rows = [row for group in groups for row in group]
        texts = {cell: "".join(cell.text) for row in rows for cell in row}
        only_lays_out = self.holds_sections and not any(each.is_header for each in texts)
        if self.is_layout or only_lays_out or all(len(row) < 2 for row in rows):
            return "\n\n".join(texts.values())
        texts = {cell: _one_line(text) for cell, text in texts.items()}
        grid = [row for group in groups for row in _placed(group, allowance)]
        return _markdown([row for row in grid if any(texts[cell] for cell in row.values())], texts, allowance)


def _one_line(text: str) -> str:
    """A cell may hold paragraphs, or a table of its own."""
    words = re.sub(r"(?m)^\|( --- \|)+$", "", text).split()
    return re.sub(r"(?<!\\)\|", r"\\|", " ".join(words))


def _span(value: str | None) -> int:
    digits = re.match(r"\s*\+?([0-9]{1,9})", value or "")
    return int(digits[1]) if digits else 1


def _placed(rows: list[list[Cell]], allowance: Allowance) -> list[dict[int, Cell]]:
    """Each row's cells by column, with those that reach into it from above or from the left."""
    grid: list[dict[int, Cell]] = [{} for _ in rows]
    for number, row in enumerate(rows):
        column = 0
        for cell in row:
            while column in grid[number]:
                column += 1
            for covered in grid[number : number + cell.rows]:
                allowance.spend(cell.columns)
                covered.update(dict.fromkeys(range(column, column + cell.columns), cell))
    return grid


def _markdown(grid: list[dict[int, Cell]], texts: dict[Cell, str], allowance: Allowance) -> str:
    # A column in which no cell begins comes of a span that is wider than the table.
    columns = sorted({at for row in grid for at, cell in row.items() if row.get(at - 1) is not cell})
    allowance.spend(len(grid) * len(columns))
    lines: list[str] = []
    shown: set[Cell] = set()

    def text_of(cell: Cell | None) -> str:
        """A cell that spans is repeated, so that each row can be read alone."""
        if cell is None:
            return ""
        text = texts[cell]
        if cell in shown and len(text) > _REPEATED_CHARS:
            return text[:_REPEATED_CHARS] + "…"
        shown.add(cell)
        return text

    def add(values: list[str]) -> None:
        lines.append(f"| {' | '.join(values)} |")
        allowance.spend(len(lines[-1]))

    def is_title(row: dict[int, Cell]) -> bool:
        return len(row) > 1 and len({row.get(at) for at in columns}) == 1

    start = next((number for number, row in enumerate(grid) if not is_title(row)), len(grid))
    lines += [f"{texts[cell]}\n" for cell in dict.fromkeys(row[columns[0]] for row in grid[:start])]
    if not (grid := grid[start:]):
        return "\n".join(lines)
    depth = _header_depth(grid, texts)
    for_column = (dict.fromkeys(row.get(at) for row in grid[:depth]) for at in columns)
    add([" ".join(filter(None, map(text_of, cells))) for cells in for_column])
    add(["---"] * len(columns))
    for row in grid[depth:]:
        cells = [row.get(at) for at in (columns[:1] if is_title(row) else columns)]
        add([*map(text_of, cells), *[""] * (len(columns) - len(cells))])
    return "\n".join(lines)


def _header_depth(grid: list[dict[int, Cell]], texts: dict[Cell, str]) -> int:
    """How many rows make the header. Markdown needs one, and many tables do not mark theirs."""
    for number, row in enumerate(grid):
        cells = set(row.values())
        if len(cells) == 1 or any(texts[cell] and not cell.is_header for cell in cells):
            return max(number, 1)
    return 1
