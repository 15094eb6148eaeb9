"""Every error that the library raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import ClassVar


class ProtolinkError(Exception):
    """The base of them all. `code` is stable, and is what crosses a process boundary."""

    code: ClassVar[str] = "error"


class UsageError(ProtolinkError, ValueError):
    """Something given to the library is wrong."""

    code = "usage"


class MissingExtraError(ProtolinkError, ImportError):
    """An optional part is not installed."""

    code = "missing_extra"

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(f'{feature} needs the "{extra}" extra: pip install "protolink-bus[{extra}]"')


class ConflictError(ProtolinkError):
    """Somebody else wrote first."""

    code = "conflict"


class InvalidArgumentsError(UsageError):
    """A tool's arguments do not fit its schema. The tool did not run."""

    code = "invalid_arguments"


class ToolError(ProtolinkError):
    """A tool failed, and says why."""

    code = "tool_error"


class OutcomeUnknownError(ProtolinkError):
    """Raised by a tool or step that cannot tell whether its effect happened. The task waits to be settled."""

    code = "outcome_unknown"


class ModelError(ProtolinkError):
    """A model call failed. `retry_after` is the wait in seconds that the provider asked for."""

    code = "model_error"

    def __init__(self, message: str, *, retryable: bool = False, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.retry_after = retry_after


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the near ones, or else a few of the known ones."""
    names = sorted(known)
    if near := get_close_matches(name, names):
        return f" Did you mean {' or '.join(map(repr, near))}?"
    if not names:
        return " There are none."
    return f" Known: {', '.join(names[:10])}{', ...' if len(names) > 10 else ''}."
