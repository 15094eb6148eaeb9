"""The text that a person would read in a web page, a PDF or a text file."""

import io
import re
from dataclasses import dataclass

from protolink_bus.errors import MissingExtraError
from protolink_bus.tools.html_page import title_and_text
from protolink_bus.tools.textfile import UnreadableError, decode

HTML_TYPES = ("text/html", "application/xhtml+xml")
TABLE_TYPES = ("text/csv", "text/tab-separated-values")
_DECLARED_CHARSET = re.compile(rb"""<(?:meta[^>]+charset|\?xml[^>]+encoding)\s*=\s*["']?(?!utf-16)([\w-]+)""", re.I)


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
        return Readable("csv" if media_type in TABLE_TYPES else "text", [decode(data, charset, errors)[0]])
    if not charset and (declared := _DECLARED_CHARSET.search(re.sub(rb"(?s)<!--.*?(-->|\Z)", b"", data[:4096]))):
        charset = declared[1].decode()
    return read_html(decode(data, charset, errors)[0])


def read_html(markup: str) -> Readable:
    try:
        title, text = title_and_text(markup)
    except (AssertionError, ValueError):
        raise UnreadableError("its HTML is malformed") from None
    return Readable("html", [text], title)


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
