"""The library's errors. Some modules add subclasses of their own."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import ClassVar


class ProtolinkError(Exception):
    """The base class of the library's errors. `code` is stable, and identifies the error to other processes."""

    code: ClassVar[str] = "error"
    public_attributes: ClassVar[tuple[str, ...]] = ()
    """The attributes that a failed task's caller gets to see, if they are text, numbers or None."""


class UsageError(ProtolinkError, ValueError):
    """The library was called with a wrong argument, or in the wrong place."""

    code = "usage"


class MissingExtraError(ProtolinkError, ImportError):
    """A feature needs an optional dependency. The message says which extra to install."""

    code = "missing_extra"

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(f'{feature} needs the "{extra}" extra: pip install "protolink-bus[{extra}]"')


class ConflictError(ProtolinkError):
    """Another client or worker wrote first, as when a request is already answered or a task id is in use."""

    code = "conflict"


class BusyError(ConflictError):
    """A task was submitted with `if_busy="reject"` to a conversation that has an unfinished turn."""

    code = "busy"


class InvalidArgumentsError(UsageError):
    """A tool's arguments do not fit its schema. The tool did not run."""

    code = "invalid_arguments"


class ToolError(ProtolinkError):
    """A tool failed. The message says why."""

    code = "tool_error"


class OutcomeUnknownError(ProtolinkError):
    """Raise this in a tool or step that cannot tell whether its side effect happened.

    The task then waits until the tool's `reconcile` function or `client.settle` says what happened.
    """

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
    """A value exceeds the size limit."""

    code = "too_large"


class BusError(ProtolinkError):
    """NATS refused an operation."""

    code = "bus_error"


class BusUnavailableError(BusError):
    """The NATS server cannot be reached, or has no JetStream."""

    code = "bus_unavailable"


class LoginError(BusUnavailableError):
    """The server does not accept the credentials."""


class PermissionDeniedError(BusError):
    """The NATS server's permissions do not allow this user to do the operation."""

    code = "permission_denied"


class StoreFullError(BusError):
    """JetStream is out of space. The write was refused, and no stored data was dropped."""

    code = "store_full"


class NotFoundError(ProtolinkError, LookupError):
    """There is no such agent, task, tool or open request."""

    code = "not_found"


class DeletedError(NotFoundError):
    """A task was deleted or erased. Its id stays taken until it would have expired."""

    code = "deleted"


class TaskFailedError(ProtolinkError):
    """A task failed, was cancelled or was rejected. It has `task_id`, `state`, and the failure's code in `cause`."""

    code = "task_failed"
    public_attributes = ("task_id", "state", "cause")

    def __init__(self, message: str, task_id: str, state: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.task_id = task_id
        self.state = state
        self.cause = cause


class InputRequiredError(ProtolinkError):
    """The task `task_id` has no result yet, because it waits for a person. `client.inbox` lists what it needs."""

    code = "input_required"
    public_attributes = ("task_id",)

    def __init__(self, message: str, task_id: str) -> None:
        super().__init__(message)
        self.task_id = task_id


class AnswerReplacedError(ProtolinkError):
    """Text that was already streamed is not the task's final answer. `client.wait` returns the real one."""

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
    """An agent does not accept this task. Raise it in a handler or a hook to end the task as `rejected`."""

    code = "rejected"


class MiddlewareError(ProtolinkError):
    """A middleware hook raised an error or returned an unusable value. The task fails, and the model is not told."""

    code = "middleware_error"


class DeniedError(ProtolinkError):
    """A policy or a person denied an action, so it did not run."""

    code = "denied"


class BudgetExceededError(ProtolinkError):
    """A budget is used up, or a limit on steps or on delegation depth was reached."""

    code = "budget_exceeded"


class WaitTimeoutError(ProtolinkError, TimeoutError):
    """A question, a delegation or a wait for a task ran out of time."""

    code = "timeout"


class CanceledError(ProtolinkError):
    """The task was cancelled.

    `CancellationToken.raise_if_cancelled` raises it. So do the calls that clean-up code may not make, such as model
    calls.
    """

    code = "canceled"


class StepError(ProtolinkError):
    """A step failed with an exception whose class cannot be rebuilt, or was settled as failed."""

    code = "step_failed"


class WorkerError(ProtolinkError):
    """A worker stopped because one of its background tasks failed."""

    code = "worker_error"


class FlowError(ProtolinkError):
    """A flow cannot continue: it got no valid route or input, or reached its limit on visits."""

    code = "flow_error"


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the near ones, or else a few of the known ones."""
    names = sorted(known)
    if near := get_close_matches(name, names):
        return f" Did you mean {' or '.join(map(repr, near))}?"
    if not names:
        return " There are none."
    return f" Known: {', '.join(names[:10])}{', ...' if len(names) > 10 else ''}."
