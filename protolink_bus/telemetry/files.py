"""The files that telemetry writes."""

import os
from pathlib import Path

from protolink_bus.errors import UsageError


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path)).absolute()


def create(path: Path) -> None:
    """Make sure that the file can be written. A new one is its owner's alone, since it may come to hold prompts."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Closing any descriptor of a SQLite file would drop this process's locks on it.
        if not (path.is_file() and os.access(path, os.W_OK)):
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    except OSError as error:
        raise UsageError(f"Cannot write to {path}: {error.strerror}.") from None
