"""Every error that the library raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import ClassVar


class ProtolinkError(Exception):
    """The base of them all. `code` is stable, and is what crosses a process boundary."""

    code: ClassVar[str] = "error"
    public_attributes: ClassVar[tuple[str, ...]] = ()
    """Those that a failed task's caller gets, if they are text, numbers or None."""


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


class BusyError(ConflictError):
    """A conversation has a turn that has not ended."""

    code = "busy"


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
    public_attributes = ("retryable", "retry_after")
    status: int | None = None
    """The HTTP status, if the server gave one."""

    def __init__(self, message: str, *, retryable: bool = False, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.retry_after = retry_after


class TooLargeError(UsageError):
    """A value is past the size limit."""

    code = "too_large"


class BusError(ProtolinkError):
    """The bus refused something."""

    code = "bus_error"


class BusUnavailableError(BusError):
    """The bus cannot be reached, or has no JetStream."""

    code = "bus_unavailable"


class LoginError(BusUnavailableError):
    """The server does not accept the credentials."""


class PermissionDeniedError(BusError):
    """The server's permissions do not let this user do that."""

    code = "permission_denied"


class StoreFullError(BusError):
    """JetStream has no room. Nothing was stored, and nothing was dropped."""

    code = "store_full"


class NotFoundError(ProtolinkError, LookupError):
    """There is no such agent, task, tool or open request."""

    code = "not_found"


class DeletedError(NotFoundError):
    """A task was deleted or erased. Its id stays taken until it would have expired."""

    code = "deleted"


class TaskFailedError(ProtolinkError):
    """A task did not complete. `cause` is the code of its failure."""

    code = "task_failed"
    public_attributes = ("task_id", "state", "cause")

    def __init__(self, message: str, task_id: str, state: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.task_id = task_id
        self.state = state
        self.cause = cause


class InputRequiredError(ProtolinkError):
    """A task has no result yet, because it waits for a person."""

    code = "input_required"
    public_attributes = ("task_id",)

    def __init__(self, message: str, task_id: str) -> None:
        super().__init__(message)
        self.task_id = task_id


class AnswerReplacedError(ProtolinkError):
    """Text that a stream has given is not the task's answer after all. `client.wait` gives the one that is."""

    code = "answer_replaced"
    public_attributes = ("task_id",)

    def __init__(self, message: str, task_id: str) -> None:
        super().__init__(message)
        self.task_id = task_id


class InvalidOutputError(ProtolinkError):
    """A task has completed, but its result does not fit the `output` that its caller asked for."""

    code = "invalid_output"
    public_attributes = ("task_id",)

    def __init__(self, message: str, task_id: str) -> None:
        super().__init__(message)
        self.task_id = task_id


class RejectedError(ProtolinkError):
    """An agent does not take this kind of task. Raised by a handler or a hook, it ends the task `rejected`."""

    code = "rejected"


class MiddlewareError(ProtolinkError):
    """A hook has failed, or returned what cannot be used. No model is told of it: the task fails."""

    code = "middleware_error"


class DeniedError(ProtolinkError):
    """A policy or a person did not let an action run."""

    code = "denied"


class BudgetExceededError(ProtolinkError):
    """A budget, or a cap on steps or depth, is spent."""

    code = "budget_exceeded"


class WaitTimeoutError(ProtolinkError, TimeoutError):
    """A question, a delegation or a wait for a task ran out of time."""

    code = "timeout"


class CanceledError(ProtolinkError):
    """The task is canceled. Raised by `CancellationToken.raise_if_cancelled`, and by what a clean-up may not do."""

    code = "canceled"


class StepError(ProtolinkError):
    """A step failed with an exception whose class cannot be rebuilt, or was settled as failed."""

    code = "step_failed"


class WorkerError(ProtolinkError):
    """A worker has stopped by itself, because a part of it has died."""

    code = "worker_error"


class FlowError(ProtolinkError):
    """A flow cannot go on: it was given no valid route or input, or has reached a limit on visits."""

    code = "flow_error"


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the near ones, or else a few of the known ones."""
    names = sorted(known)
    if near := get_close_matches(name, names):
        return f" Did you mean {' or '.join(map(repr, near))}?"
    if not names:
        return " There are none."
    return f" Known: {', '.join(names[:10])}{', ...' if len(names) > 10 else ''}."
