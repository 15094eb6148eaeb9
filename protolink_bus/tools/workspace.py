"""File tools that cannot leave one folder."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from protolink_bus.errors import OutcomeUnknownError, ToolError, UsageError
from protolink_bus.tools.textfile import TextFile, UnreadableError, printable, split_lines, unified_diff, visible_files
from protolink_bus.tools.tool import Tool

MAX_FILE_BYTES = 10_000_000
MAX_WRITE_CHARS = 1_000_000
MAX_READ_CHARS = 90_000  # with its notes, a page must fit what a model is shown of one result
MAX_ENTRIES = 2_000
MAX_MATCHES = 200
MAX_MATCH_CHARS = 300


class Workspace:
    """`read_file`, `write_file`, `list_directory` and `search_in_files`, confined to `root`.

    Give an agent the workspace itself, or a choice of its `tools`.
    """

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root).expanduser().resolve()
        if not self.root.is_dir():
            raise UsageError(f"The workspace {os.fspath(root)!r} is not a folder.")
        self.tools = [
            Tool(self.read_file, capabilities=["files.read"], idempotent=True),
            Tool(self.write_file, capabilities=["files.write"], preview=self.diff, reconcile=self._confirm_write),
            Tool(self.list_directory, capabilities=["files.read"], idempotent=True),
            Tool(self.search_in_files, capabilities=["files.read"], idempotent=True),
        ]

    def open(self) -> AbstractAsyncContextManager[Sequence[Tool]]:
        """Yield the four tools. This makes a workspace a `ToolSource`."""
        return nullcontext(self.tools)

    def read_file(self, path: str, start_line: Annotated[int, Field(ge=1)] = 1) -> str:
        """Read a text file. Each line comes after its number and a tab, which are not part of the file.

        Args:
            path: The file, relative to the workspace.
            start_line: The first line to show.
        """
        with _explained("read", path):
            lines = split_lines(TextFile.read(self._locate(path), MAX_FILE_BYTES).text)
        if start_line > max(len(lines), 1):
            raise ToolError(f"{path!r} has only {len(lines)} lines.")
        shown: list[str] = []
        room = MAX_READ_CHARS
        for number, (line, _) in enumerate(lines[start_line - 1 :], start_line):
            if len(line) > room and shown:
                shown.append(f"[The file has {len(lines)} lines. Read on with start_line={number}.]")
                break
            cut = f" [This line has {len(line) - room} more characters.]" if len(line) > room else ""
            shown.append(f"{number}\t{line[:room]}{cut}")
            room -= len(shown[-1]) + 1
        return "\n".join(shown)

    def write_file(self, path: str, content: str) -> dict[str, Any]:
        """Create a text file, or replace all of its text.

        Args:
            path: The file, relative to the workspace. Missing folders are made.
            content: The whole new text, without line numbers.
        """
        with _explained("write", path):
            target, _, new = self._plan(path, content)
            new.write(target)
        return self._receipt(target, new)

    def diff(self, path: str, content: str) -> str:
        """What `write_file` would change, as a unified diff."""
        with _explained("write", path):
            target, old, new = self._plan(path, content)
        name = self._name(target)
        return unified_diff(old.text if old else "", new.text, f"a/{name}" if old else "/dev/null", f"b/{name}")

    def list_directory(self, path: str = ".") -> dict[str, Any]:
        """List a folder. The names of folders end with a slash.

        Args:
            path: The folder, relative to the workspace.
        """
        with _explained("list", path):
            folder = self._locate(path)
            with os.scandir(folder) as entries:
                names = sorted(printable(each.name) + "/" * os.path.isdir(each) for each in entries)
        return {"path": self._name(folder), "entries": names[:MAX_ENTRIES], "truncated": len(names) > MAX_ENTRIES}

    def search_in_files(
        self, pattern: Annotated[str, Field(min_length=1)], path: str = ".", glob: str = "*"
    ) -> dict[str, Any]:
        """Find the lines that contain some text. Hidden files and installed packages are left out.

        Args:
            pattern: Plain text, not a regular expression. If it is all lower case, it matches in any case.
            path: The folder or file to search, relative to the workspace.
            glob: Only files with such a name, such as *.py or *.{js,ts}.
        """
        unread: list[str] = []
        with _explained("search", path):
            start = self._locate(path)
            if stat.S_ISDIR(start.stat().st_mode):
                every = visible_files(start, lambda error: unread.append(self._name(Path(error.filename))))
                files = (each for each in every if _fits(self._name(each), glob))
            else:
                files = (each for each in [start])
            matches = list(islice(self._matches(pattern, files, unread), MAX_MATCHES + 1))
        return {
            "matches": matches[:MAX_MATCHES],
            "truncated": len(matches) > MAX_MATCHES,
            "unreadable": unread[:20] + [f"and {len(unread) - 20} more"] * (len(unread) > 20),
        }

    def _matches(self, pattern: str, files: Iterator[Path], unread: list[str]) -> Iterator[dict[str, Any]]:
        fold = str.lower if pattern == pattern.lower() else str
        for file in files:
            try:
                text = TextFile.read(self._locate(file), MAX_FILE_BYTES).text
            except (OSError, ToolError):
                unread.append(self._name(file))
                continue
            if pattern not in fold(text):
                continue
            for number, (line, _) in enumerate(split_lines(text), 1):
                if (column := fold(line).find(pattern)) >= 0:
                    left = max(0, min(column - MAX_MATCH_CHARS // 3, len(line) - MAX_MATCH_CHARS))
                    yield {"path": self._name(file), "line": number, "text": line[left : left + MAX_MATCH_CHARS]}

    def _locate(self, path: str | Path) -> Path:
        target = Path(os.path.realpath(self.root / path))
        # At a loop of links, `realpath` gives up and leaves later links unresolved. A second pass then differs.
        if not target.is_relative_to(self.root) or Path(os.path.realpath(target)) != target:
            raise ToolError(f"{os.fspath(path)!r} is outside the workspace. Give a path inside it, such as 'src/a.py'.")
        return target

    def _name(self, target: Path) -> str:
        return printable(target.relative_to(self.root).as_posix())

    def _plan(self, path: str, content: str) -> tuple[Path, TextFile | None, TextFile]:
        """The file to write, what it holds now, and what it would hold."""
        target = self._locate(path)
        if len(content) > MAX_WRITE_CHARS:
            raise ValueError(f"the text has {len(content):,} characters, and the limit is {MAX_WRITE_CHARS:,}")
        if "\0" in content:
            raise ValueError("the text has a NUL character")
        if ".git" in self._name(target).lower().split("/"):
            raise ValueError("Git runs what its own files say, so they are read-only here")
        if path.endswith("/"):
            raise ValueError("that is the name of a folder")
        try:
            old = TextFile.read(target, MAX_FILE_BYTES)
        except FileNotFoundError:
            return target, None, TextFile(content)
        # Replacing a file asks only its folder for permission.
        if not target.stat().st_mode & 0o222 or not os.access(target, os.W_OK):
            raise ValueError("it is read-only")
        if _is_numbered(content) and old.text and not _is_numbered(old.text):
            raise ValueError("the text still has the line numbers of read_file; send it without them")
        return target, old, old.rewritten(content)

    def _confirm_write(self, path: str, content: str) -> dict[str, Any]:
        """After a crash: the write counts as done if the file holds its text."""
        with _explained("write", path):
            target, old, new = self._plan(path, content)
        if old != new:
            raise OutcomeUnknownError(f"{path!r} does not hold the new text: it was not written, or has changed since.")
        return self._receipt(target, new)

    def _receipt(self, target: Path, file: TextFile) -> dict[str, Any]:
        return {"path": self._name(target), "lines": len(split_lines(file.text))}


def _is_numbered(text: str) -> bool:
    return text.startswith("1\t") and text.partition("\n")[2].startswith("2\t")


def _fits(name: str, glob: str) -> bool:
    glob = glob.replace("**/", "").removeprefix("./") or "*"
    choice = re.fullmatch(r"([^{]*)\{([^}]*)\}(.*)", glob)
    globs = [choice[1] + each + choice[3] for each in choice[2].split(",")] if choice else [glob]
    return any(fnmatch(f"/{name}", f"*/{each}") for each in globs)


@contextmanager
def _explained(verb: str, path: str) -> Iterator[None]:
    """Say what went wrong by the caller's name for the file, and keep the host's paths out of it."""
    try:
        yield
    except OSError as error:
        raise ToolError(f"Cannot {verb} {path!r}: {error.strerror}.") from None
    except (UnreadableError, ValueError) as error:
        raise ToolError(f"Cannot {verb} {path!r}: {error}.") from None
