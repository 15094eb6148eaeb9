"""The errors that the SDK must not turn into text for the model, retry, or pass off as its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from agents import AgentsException

from protolink_bus.errors import BudgetExceededError, CanceledError, OutcomeUnknownError, ProtolinkError, UsageError


class CutShortError(ProtolinkError):
    """An OpenAI Agents SDK run inside a tool or callback failed, and the SDK cancelled another call in mid-effect.

    That call may have had its effect. The task fails, so that no model asks for it again.
    """

    code = "cut_short"


_FATAL = (BudgetExceededError, CanceledError, CutShortError, OutcomeUnknownError, UsageError)
_cut_short: ContextVar[list[str]] = ContextVar("the effects that were cancelled inside this step")


def fatal(error: BaseException | None) -> Exception | None:
    """Such an error, also from inside the `UserError` that the SDK makes of a tool's."""
    while isinstance(error, AgentsException):
        error = error.__cause__
    return error if isinstance(error, _FATAL) else None


def note_cut_short(name: str) -> None:
    _cut_short.get([]).append(name)


@contextmanager
def step_body() -> Iterator[None]:
    """Raises a fatal error as itself, since the record of an error does not keep its cause."""
    names: list[str] = []
    token = _cut_short.set(names)
    try:
        yield
    except Exception as error:
        if (ours := fatal(error)) and ours is not error:
            raise ours from None
        if names and not ours:  # a model that heard only of a failure would ask for that effect again
            raise CutShortError(f"{names[0]!r} may have run. It was cancelled because of this: {error}") from error
        raise
    finally:
        _cut_short.reset(token)
