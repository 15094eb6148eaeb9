"""From what the user listed to documents: files, folders, URLs and text."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from protolink_bus.errors import ProtolinkError
from protolink_bus.tools.download import download
from protolink_bus.tools.textfile import UnreadableError, printable, read_bytes, visible_files

MAX_BYTES = 100_000_000
_TYPES = {
    ".html": "text/html",
    ".htm": "text/html",
    ".xhtml": "text/html",
    ".pdf": "application/pdf",
    ".csv": "text/csv",
    ".tsv": "text/tab-separated-values",
}


class KnowledgeError(ProtolinkError):
    """A source cannot be indexed, or the index cannot be used."""

    code = "knowledge_error"


@dataclass(frozen=True)
class Text:
    """Literal text as a source. `name` is what its citations show."""

    text: str
    name: str = ""


Source = str | os.PathLike[str] | Text


@dataclass(frozen=True)
class Content:
    data: bytes
    media_type: str = "text/plain"
    charset: str | None = None


@dataclass(frozen=True)
class Document:
    """`origin` is a file, a URL, the content itself, or the reason that there is none."""

    name: str
    origin: Path | str | Content | OSError
    in_folder: bool = False

    def load(self) -> Content:
        try:
            if isinstance(self.origin, OSError):
                raise self.origin
            if isinstance(self.origin, Path):
                return Content(read_bytes(self.origin, MAX_BYTES), _TYPES.get(self.origin.suffix.lower(), "text/plain"))
        except OSError as error:
            raise UnreadableError(error.strerror) from None
        assert isinstance(self.origin, Content)
        return self.origin


async def fetch(url: str) -> Content:
    # The user listed this host, so it may be private. Where it redirects to may not.
    got = await download(url, allow_private=[urlsplit(url).hostname or ""], max_bytes=MAX_BYTES, timeout=60)
    return Content(got.body, got.media_type, got.charset)


def documents(source: Source) -> Iterator[Document]:
    if isinstance(source, Text):
        data = source.text.encode(errors="replace")
        is_table = (suffix := os.path.splitext(source.name)[1].lower()) in (".csv", ".tsv")
        yield Document(
            source.name or f"text {_mark(data)}", Content(data, _TYPES[suffix] if is_table else "text/plain")
        )
    elif isinstance(source, str) and source.lower().startswith(("http://", "https://")) and len(source.split()) == 1:
        yield Document(_url_name(source), source.strip())
    elif source and os.path.isdir(path := Path(os.path.expanduser(source))):
        errors: list[OSError] = []
        for file in visible_files(path, errors.append):
            yield Document(printable(Path(source, file.relative_to(path))), file, in_folder=True)
        yield from (Document(printable(error.filename), error, in_folder=True) for error in errors)
    elif os.path.lexists(expanded := os.path.expanduser(source)):
        yield Document(printable(Path(source)), Path(expanded))
    elif isinstance(source, str) and _is_prose(source):
        yield from documents(Text(source))
    else:
        raise KnowledgeError(
            f"The knowledge source {os.fspath(source)!r} is no file, folder or URL. For literal text, use Text(...)."
        )


def fingerprint(sources: Iterable[Source]) -> str:
    """Equal for lists that name the same places and texts, whatever is at those places now."""

    def identity(source: Source) -> str:
        if isinstance(source, Text) or not os.path.lexists(path := os.path.expanduser(source)):
            return ascii(source)
        return ascii((str(Path(source)), os.path.abspath(path)))

    return hashlib.sha256(" ".join(sorted(map(identity, sources))).encode()).hexdigest()


def _is_prose(text: str) -> bool:
    """Several lines, or a sentence with its full stop. Anything else could be a mistyped path."""
    text = text.strip()
    first_word, _, rest = text.partition(" ")
    return (
        ("\n" in text and bool(rest))
        or text.endswith("。")
        or (rest.endswith((".", "!", "?")) and "/" not in first_word)
    )


def _url_name(url: str) -> str:
    """Citations reach models and events, so a password or a query, which may hold a key, stays out."""
    try:
        parts = urlsplit(url.strip())
    except ValueError:
        raise KnowledgeError("A knowledge URL has a malformed host. Percent-encode any [ or ] in a password.") from None
    name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    return f"{name} ({_mark(parts.query.encode())})" if parts.query else name


def _mark(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
