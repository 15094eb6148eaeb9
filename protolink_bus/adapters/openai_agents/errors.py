"""The errors that the SDK must not turn into text for the model, retry, or pass off as its own."""

from collections.abc import Iterator
from contextlib import contextmanager

from agents import AgentsException

from protolink_bus.errors import BudgetExceededError, CanceledError, OutcomeUnknownError, UsageError


def fatal(error: BaseException | None) -> Exception | None:
    """Such an error, also from inside the `UserError` that the SDK makes of a tool's."""
    while isinstance(error, AgentsException):
        error = error.__cause__
    return error if isinstance(error, BudgetExceededError | CanceledError | OutcomeUnknownError | UsageError) else None


@contextmanager
def unwrapping() -> Iterator[None]:
    """For a step's body, as the record of an error does not keep its cause."""
    try:
        yield
    except AgentsException as error:
        if ours := fatal(error):
            raise ours from None
        raise
