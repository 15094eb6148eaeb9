"""A web page's text, with its headings and tables in Markdown."""

import re
from html.parser import HTMLParser

from protolink_bus.tools.html_table import Allowance, Table

_UNSEEN = {"script", "style", "template", "noscript", "svg"}
# Without these, 10<sup>2</sup> would read as 102, and a price that was struck out as the price.
_OPENERS = {"sup": "^", "del": "~~", "s": "~~"}
_CLOSERS = {"del": "~~", "s": "~~"}
_HEADINGS = {f"h{level}": "\n\n" + "#" * level + " " for level in range(1, 7)}
_PARAGRAPHS = {"p", "pre", "table", "ul", "ol", "dl", "blockquote", "section", "article", "hr", *_HEADINGS}
_LINES = {"div", "br", "li", "dt", "dd", "header", "footer", "main", "aside", "option", "summary", "figcaption"}
_ROW_GROUPS = {"thead", "tbody", "tfoot"}
_TABLE_PARTS = {"td", "th", "tr", "caption", *_ROW_GROUPS}
_MAX_TABLE_DEPTH = 30


def title_and_text(markup: str) -> tuple[str, str]:
    page = _Page(Allowance(10_000_000 + 20 * len(markup)))
    # A last tag flushes the parser. `close` would too, but takes quadratic time on some broken pages.
    page.feed(re.sub(r"\r\n?", "\n", markup) + "<p>")
    while page.tables:
        page.end_table()
    text = "\n".join(line.rstrip() for line in "".join(page.text).split("\n"))
    return " ".join("".join(page.title).split()), re.sub(r"\n{3,}", "\n\n", text).strip()


class _Page(HTMLParser):
    def __init__(self, allowance: Allowance) -> None:
        super().__init__()
        self.text = ["\n"]
        """Where text goes now: to the page, or to a cell."""
        self.title: list[str] = []
        self.tables: list[Table] = []
        self._allowance = allowance
        self._tables_too_deep = 0
        self._menus: list[tuple[list[str], int]] = []
        self._depth = dict.fromkeys([*_UNSEEN, "title", "pre"], 0)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in self._depth:
            self._depth[tag] += 1
        if tag == "nav":
            self._menus.append((self.text, len(self.text)))
        if self.tables and (tag in _HEADINGS or tag in ("pre", "table")):
            self.tables[-1].holds_sections |= self.text is not self.tables[-1].around
        self._add(_HEADINGS.get(tag) or _OPENERS.get(tag) or self._gap(tag))
        if (tag == "table" or tag in _TABLE_PARTS) and self._is_seen():
            self._begin_table_part(tag, dict(attrs))

    def handle_endtag(self, tag: str) -> None:
        if (tag == "table" or tag in _TABLE_PARTS) and self.tables and self._is_seen():
            self._end_table_part(tag)
        self._add(_CLOSERS.get(tag) or self._gap(tag))
        if tag == "nav" and self._menus:  # Dropped only now, as one that is never closed would take the page with it.
            text, start = self._menus.pop()
            del text[start:]
        if self._depth.get(tag):
            self._depth[tag] -= 1

    def handle_data(self, data: str) -> None:
        if self._depth["title"] and not self._depth["svg"]:
            self.title.append(data)
        elif self._depth["pre"]:
            self._add(data)
        else:
            data = re.sub(r"\s+", " ", data)
            self._add(data.lstrip() if self.text[-1][-1].isspace() else data)

    def _begin_table_part(self, tag: str, attributes: dict[str, str | None]) -> None:
        if tag == "table" and len(self.tables) < _MAX_TABLE_DEPTH:
            self.tables.append(Table(self.text, attributes.get("role") in ("presentation", "none")))
        elif tag == "table":
            self._tables_too_deep += 1
        elif self.tables and not self._tables_too_deep:
            table = self.tables[-1]
            # As in a browser, what is in a table and in none of its cells comes before it.
            self.text = table.begin_cell(tag, attributes).text if tag in ("td", "th") else table.around
            if tag == "tr":
                table.begin_row()
            elif tag in _ROW_GROUPS:
                table.begin_group(tag)

    def _end_table_part(self, tag: str) -> None:
        table = self.tables[-1]
        if self._tables_too_deep:
            if tag == "table":
                self._tables_too_deep -= 1
        elif tag == "table":
            self.end_table()
        else:
            self.text = table.around
            if tag == "tr":
                table.end_row()
            elif tag in _ROW_GROUPS:
                table.begin_group("tbody")

    def end_table(self) -> None:
        table = self.tables.pop()
        self.text = table.around
        self.text.append(f"\n\n{table.as_text(self._allowance)}\n\n")

    def _gap(self, tag: str) -> str:
        is_line = tag in _LINES or tag in _TABLE_PARTS
        return "\n\n" if tag in _PARAGRAPHS else "\n" if is_line and self.text[-1][-1] != "\n" else ""

    def _is_seen(self) -> bool:
        return not any(self._depth[tag] for tag in _UNSEEN)

    def _add(self, text: str) -> None:
        if text and self._is_seen():
            self.text.append(text)
