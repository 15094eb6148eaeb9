"""Storage in a folder of JSON files.

    protolink-storage.json                   the format and the last revision
    entries/NAMESPACE/SEGMENT/.../LAST.json  one file a key, one folder for each of its leading segments
    expiry/DEADLINE-REVISION                 names an entry that expires, so that a sweep reads no others

Writers take one lock. Readers need none, because a file is only ever replaced whole.
"""

import asyncio
import base64
import hashlib
import math
import os
import re
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from protolink_bus.storage.base import FORMAT, Entry, FormatError, check_format
from protolink_bus.storage.connected import COMMAND_SECONDS, SWEEP_BATCH, ConnectedStorage

T = TypeVar("T")

_MAX_DEPTH = 8  # keeps a path short enough for any file system


class _Header(msgspec.Struct):
    format: int
    revision: int = 0


class _Record(msgspec.Struct, omit_defaults=True):
    namespace: str
    key: str
    revision: int
    expires_at: float | None = None
    text: str | None = None
    base64: str | None = None  # for a value that is not UTF-8

    def __post_init__(self) -> None:
        if (self.text is None) == (self.base64 is None):
            raise ValueError('it needs either "text" or "base64"')

    @property
    def value(self) -> bytes:
        return base64.b64decode(self.base64 or "", validate=True) if self.text is None else self.text.encode()

    @property
    def live(self) -> bool:
        return self.expires_at is None or self.expires_at > time.time()


class JSONStorage(ConnectedStorage[ThreadPoolExecutor]):
    """Keeps each key in a readable file under `folder`, which processes on one machine can share."""

    def __init__(self, folder: str | os.PathLike[str], *, namespace: str = "default", ttl: float | None = None) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._header = self.folder / "protolink-storage.json"
        super().__init__(f"the folder {self.folder}", namespace=namespace, ttl=ttl)

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[ThreadPoolExecutor]:
        # Writes take turns anyway; on a thread of their own, their wait for the lock holds up nothing else.
        writer = ThreadPoolExecutor(1, thread_name_prefix="json-storage")
        try:
            await asyncio.to_thread(self._last_revision)
            yield writer
        finally:
            writer.shutdown(wait=False)

    async def _get(self, key: str) -> Entry | None:
        async with self._use():
            record = await asyncio.to_thread(_read, self._path(self.namespace, key), _Record)
            return Entry(record.value, record.revision) if record and record.live else None

    async def _put(self, key: str, value: bytes, expected: int | None, ttl: float | None) -> int | None:
        async with self._use() as writer:
            return await _on(writer, lambda: self._store(key, value, expected, ttl))

    async def _delete(self, key: str) -> None:
        async with self._use() as writer:
            await _on(writer, lambda: self._erase(key))

    async def _keys(self, prefix: str) -> list[str]:
        async with self._use():
            return await asyncio.to_thread(self._list, prefix)

    async def _sweep(self, handle: ThreadPoolExecutor) -> int:
        return await _on(handle, self._erase_expired)

    def _store(self, key: str, value: bytes, expected: int | None, ttl: float | None) -> int | None:
        path = self._path(self.namespace, key)
        with self._lock():
            old = _read(path, _Record)
            if expected not in (None, old.revision if old and old.live else 0):
                return None
            revision = max(self._last_revision(), old.revision if old else 0) + 1
            deadline = None if ttl is None else time.time() + ttl
            try:
                record = _Record(self.namespace, key, revision, deadline, text=value.decode())
            except UnicodeDecodeError:
                record = _Record(self.namespace, key, revision, deadline, base64=base64.b64encode(value).decode())
            # In this order, a crash neither repeats a revision nor hides an entry from the sweep.
            self._write(self._header, _Header(FORMAT, revision))
            if reminder := self._reminder(record):
                self._write(reminder, (self.namespace, key))
            self._write(path, record)
            if old and (reminder := self._reminder(old)):
                reminder.unlink(missing_ok=True)
            return revision

    def _erase(self, key: str) -> None:
        with self._lock():
            self._remove(self._path(self.namespace, key))

    def _erase_expired(self) -> int:
        now = time.time() * 1000
        due = [path for path in self.folder.glob("expiry/[0-9]*-*") if int(path.name.partition("-")[0]) <= now]
        if due:
            with self._lock():
                for reminder in due[:SWEEP_BATCH]:
                    if owner := _read(reminder, tuple[str, str]):
                        path = self._path(*owner)
                        with suppress(FormatError):  # a damaged entry is for its reader to report
                            if (record := _read(path, _Record)) and not record.live:
                                self._remove(path)
                        reminder.unlink(missing_ok=True)
        return min(len(due), SWEEP_BATCH)

    def _list(self, prefix: str) -> list[str]:
        keys = []
        for folder, _, names in os.walk(self._path(self.namespace, prefix).parent, onerror=_raise_unless_gone):
            for name in names:
                if re.fullmatch(r"[\w-]*\.[0-9a-f]{24}\.json", name):  # not an editor's or a file manager's litter
                    record = _read(Path(folder, name), _Record)
                    if record and record.live and record.key.startswith(prefix):
                        keys.append(record.key)
        return keys

    def _path(self, namespace: str, key: str) -> Path:
        *folders, last = map(_file_name, [namespace, *key.split("/", _MAX_DEPTH)])
        return self.folder.joinpath("entries", *folders, f"{last}.json")

    def _reminder(self, record: _Record) -> Path | None:
        if record.expires_at is None:
            return None
        return self.folder / "expiry" / f"{math.ceil(record.expires_at * 1000)}-{record.revision}"

    def _last_revision(self) -> int:
        header = _read(self._header, _Header) or _Header(FORMAT)
        check_format(header.format, self._place)
        return header.revision

    def _lock(self) -> AbstractContextManager[object]:
        from filelock import FileLock

        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # the names inside hint at the keys
        return FileLock(self.folder / ".protolink-lock").acquire(timeout=COMMAND_SECONDS, poll_interval=0.002)

    def _write(self, path: Path, content: object) -> None:
        draft = self.folder / ".protolink-draft"  # one name, so that crashes leave no pile of them
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(msgspec.json.format(msgspec.json.encode(content)) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(path)
        _sync(path.parent)

    def _remove(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            path.unlink()
            _sync(path.parent)
        with suppress(OSError):  # up to the first folder that is not empty
            for folder in path.relative_to(self.folder).parents[:-1]:
                (self.folder / folder).rmdir()


async def _on(thread: ThreadPoolExecutor, function: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(thread, function)


def _file_name(text: str) -> str:
    """A hint for people, then a digest that keeps names apart even where the file system ignores case."""
    return f"{re.sub(r'[^A-Za-z0-9-]', '_', text[:32])}.{hashlib.sha256(text.encode()).hexdigest()[:24]}"


def _read(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=kind)
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FormatError(f"The file {path} is damaged: {error}") from None


def _sync(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _raise_unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
