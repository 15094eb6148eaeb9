"""The text that a person would read in a web page, a PDF or a text file."""

import io
import re
from dataclasses import dataclass
from html.parser import HTMLParser

from protolink_bus.errors import MissingExtraError
from protolink_bus.tools.textfile import UnreadableError, decode

HTML_TYPES = ("text/html", "application/xhtml+xml")
_DECLARED_CHARSET = re.compile(rb"""<(?:meta[^>]+charset|\?xml[^>]+encoding)\s*=\s*["']?(?!utf-16)([\w-]+)""", re.I)
_UNSEEN = {"script", "style", "template", "noscript", "svg"}
# Without these, 10<sup>2</sup> would read as 102, and a price that was struck out as the price.
_OPENERS = {"sup": "^", "del": "~~", "s": "~~"}
_CLOSERS = {"del": "~~", "s": "~~"}
_HEADINGS = {f"h{level}": "\n\n" + "#" * level + " " for level in range(1, 7)}
_PARAGRAPHS = {"p", "pre", "table", "ul", "ol", "dl", "blockquote", "section", "article", "hr", *_HEADINGS}
_LINES = {"div", "br", "li", "tr", "dt", "dd", "header", "footer", "main", "aside", "option", "summary", "figcaption"}


@dataclass(frozen=True)
class Readable:
    """`pages` has one entry, unless `kind` is "pdf"."""

    kind: str
    pages: list[str]
    title: str = ""


def read(data: bytes, media_type: str, charset: str | None = None, errors: str = "strict") -> Readable:
    """Raises `UnreadableError`. It may take seconds, so call it off the event loop."""
    if data.startswith(b"%PDF-") or media_type == "application/pdf":
        return _read_pdf(data)
    if data.startswith((b"PK\x03\x04", b"{\\rtf")):
        raise UnreadableError("it is an office file or an archive; only text, Markdown, HTML and PDF are read")
    if media_type not in HTML_TYPES:
        return Readable("text", [decode(data, charset, errors)[0]])
    if not charset and (declared := _DECLARED_CHARSET.search(re.sub(rb"(?s)<!--.*?(-->|\Z)", b"", data[:4096]))):
        charset = declared[1].decode()
    return read_html(decode(data, charset, errors)[0])


def read_html(markup: str) -> Readable:
    page = _Page()
    try:
        # A last tag flushes the parser. `close` would too, but takes quadratic time on some broken pages.
        page.feed(re.sub(r"\r\n?", "\n", markup) + "<p>")
    except (AssertionError, ValueError):
        raise UnreadableError("its HTML is malformed") from None
    text = "\n".join(line.rstrip() for line in "".join(page.text).split("\n"))
    return Readable("html", [re.sub(r"\n{3,}", "\n\n", text).strip()], " ".join("".join(page.title).split()))


class _Page(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.text = ["\n"]
        self.title: list[str] = []
        self._menus: list[int] = []
        self._depth = dict.fromkeys([*_UNSEEN, "title", "pre"], 0)

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag in self._depth:
            self._depth[tag] += 1
        if tag == "nav":
            self._menus.append(len(self.text))
        if tag in ("td", "th") and not self.text[-1].endswith("\n"):
            self._add("| " if self.text[-1].endswith(" ") else " | ")
        self._add(_HEADINGS.get(tag) or _OPENERS.get(tag) or self._gap(tag))

    def handle_endtag(self, tag: str) -> None:
        self._add(_CLOSERS.get(tag) or self._gap(tag))
        if tag == "nav" and self._menus:  # Dropped only now, as one that is never closed would take the page with it.
            del self.text[self._menus.pop() :]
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

    def _gap(self, tag: str) -> str:
        return "\n\n" if tag in _PARAGRAPHS else "\n" if tag in _LINES and self.text[-1][-1] != "\n" else ""

    def _add(self, text: str) -> None:
        if text and not any(self._depth[tag] for tag in _UNSEEN):
            self.text.append(text)


def _read_pdf(data: bytes) -> Readable:
    try:
        import pypdf
    except ModuleNotFoundError:
        raise UnreadableError(str(MissingExtraError("reading a PDF", "pdf"))) from None
    try:
        # A font's table may yield lone surrogates, which neither JSON nor SQLite takes.
        pages = [
            page.extract_text().encode(errors="replace").decode() for page in pypdf.PdfReader(io.BytesIO(data)).pages
        ]
    except pypdf.errors.FileNotDecryptedError:
        raise UnreadableError("the PDF needs a password") from None
    except Exception as error:  # pypdf raises all sorts on a damaged file.
        raise UnreadableError(f"the PDF is damaged ({error})") from None
    if not any(page.strip() for page in pages):
        raise UnreadableError("the PDF has no text; a scan needs OCR first")
    return Readable("pdf", pages)
