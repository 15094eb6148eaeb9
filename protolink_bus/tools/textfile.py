"""A text file that is read strictly, and written back the way that it was saved."""

import contextlib
import difflib
import os
import re
import stat
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

import webencodings

from protolink_bus.errors import ToolError

BOM = "\ufeff"
_LINE = re.compile(r"(?!\Z)([^\r\n]*)(\r\n|\r|\n|\Z)")


class UnreadableError(ToolError):
    """A file or a page cannot be read as text. The message is only the reason, to be shown after the file's name."""

    code = "unreadable"


def read_bytes(path: Path, limit: int) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # Opening a pipe would block for ever.
        raise UnreadableError("it is a folder" if stat.S_ISDIR(status.st_mode) else "it is not a regular file")
    if status.st_size > limit:
        raise UnreadableError(f"it has {status.st_size:,} bytes, and the limit is {limit:,}")
    # Closing it would drop this process's locks on it, and later writes could be lost.
    if os.path.exists(f"{os.path.realpath(path).removesuffix('-shm')}-wal"):
        raise UnreadableError("it belongs to a SQLite database")
    return path.read_bytes()


def decode(data: bytes, charset: str | None = None, errors: str = "strict") -> tuple[str, str]:
    """The text and its encoding: that of its byte-order mark, else the declared one, else UTF-8."""
    try:
        text, encoding = webencodings.decode(data, charset or "utf-8", errors=errors)
    except LookupError:
        raise UnreadableError(f"its charset {charset!r} is unknown") from None
    except UnicodeDecodeError as error:
        raise UnreadableError(f"it is not {error.encoding.upper()} text; save it as UTF-8") from None
    if "\0" in text:
        raise UnreadableError("it is binary, or UTF-16 without a byte-order mark; save text as UTF-8")
    return text, encoding.codec_info.name


def split_lines(text: str) -> list[tuple[str, str]]:
    """Each line and its ending. Unlike `str.splitlines`, this numbers lines as an editor does."""
    return _LINE.findall(text)


def unified_diff(old: str, new: str, old_name: str, new_name: str) -> str:
    before, after = (list(map("".join, split_lines(text))) for text in (old, new))
    lines = difflib.unified_diff(before, after, old_name, new_name)
    # difflib takes about a pass over the file for each change. With too many, show the whole file as replaced.
    if len(set(pairwise(after)) - set(pairwise(before))) * len(before) > 20_000_000:
        head = [f"--- {old_name}\n", f"+++ {new_name}\n", f"@@ -1,{len(before)} +1,{len(after)} @@\n"]
        lines = chain(head, (f"-{line}" for line in before), (f"+{line}" for line in after))
    return "".join(
        line.rstrip("\r\n") + ("\n" if line[-1] in "\r\n" else "\n\\ No newline at end of file\n") for line in lines
    )


@dataclass(frozen=True)
class TextFile:
    text: str = ""
    encoding: str = "utf-8"
    bom: str = ""

    @classmethod
    def read(cls, path: Path, limit: int) -> "TextFile":
        data = read_bytes(path, limit)
        text, encoding = decode(data)
        return cls(text, encoding, BOM if data.startswith(BOM.encode(encoding)) else "")

    def rewritten(self, text: str) -> "TextFile":
        """This file with other text. A line that stays keeps its ending; a new one gets the commonest."""
        endings: defaultdict[str, deque[str]] = defaultdict(deque)
        counts: Counter[str] = Counter()
        for line, ending in (old := split_lines(self.text)):
            if ending:
                endings[line].append(ending)
                counts[ending] += 1
        new = split_lines(text.removeprefix(self.bom))
        # A reader is not shown whether the last line ends. Adding a newline is meant only if nothing else changes.
        same_last_line = old and new and old[-1][0] == new[-1][0] != ""
        if same_last_line and (old[-1][1] or [line for line, _ in old] != [line for line, _ in new]):
            new[-1] = old[-1]
        if counts:
            usual = counts.most_common(1)[0][0]
            new = [
                (line, ending if ending in ("", "\r") else endings[line].popleft() if endings[line] else usual)
                for line, ending in new
            ]
        return TextFile("".join(map("".join, new)), self.encoding, self.bom)

    def write(self, path: Path) -> None:
        """Replace the file in one step, so that a crash leaves either the old text or the new."""
        data = (self.bom + self.text).encode(self.encoding)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("xb") as file:
                if path.exists():
                    before = path.stat()
                    with contextlib.suppress(PermissionError):
                        os.chown(draft, before.st_uid, before.st_gid)
                    draft.chmod(stat.S_IMODE(before.st_mode))
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def visible_files(folder: Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    """The files under a folder, in order, but for hidden ones and installed packages.

    A link to a folder is not followed. It is given like a file, so that the caller can name it as unread.
    """
    for parent, folders, files in os.walk(folder, onerror=on_error):
        folders[:] = sorted(name for name in folders if not _is_clutter(Path(parent, name)))
        files += [name for name in folders if Path(parent, name).is_symlink()]
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))


def _is_clutter(folder: Path) -> bool:
    name = folder.name
    return name.startswith(".") or name in ("node_modules", "__pycache__") or os.path.exists(folder / "pyvenv.cfg")


def printable(path: str | Path) -> str:
    """A path that JSON can carry, even if its name on disk is not UTF-8."""
    return os.fsencode(path).decode(errors="replace")
