"""When to try a failed model call, tool or step again."""

from msgspec import Struct

from protolink_bus.errors import ModelError, UsageError


class RetryPolicy(Struct, frozen=True, kw_only=True):
    """Exponential backoff that obeys `Retry-After`. Times are in seconds, and `deadline` limits the total wait."""

    max_attempts: int = 8
    initial_delay: float = 0.5
    max_delay: float = 30.0
    deadline: float = 3600.0

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            if not (isinstance(value := getattr(self, name), int | float) and value >= 0):
                raise UsageError(f"A RetryPolicy's {name} must be a number from 0 up, not {value!r}.")

    def delay(self, error: Exception, attempt: int, waited: float) -> float | None:
        """How long to wait after failed attempt number `attempt` (the first is 1), or None to give up.

        It has no jitter, because a resumed task must work out the same wait again.
        """
        is_final = isinstance(error, ModelError) and not error.retryable
        return None if is_final else self._next_wait(error, attempt, waited)

    def _next_wait(self, error: Exception, attempt: int, waited: float) -> float | None:
        wait = self.wait(error, attempt)
        return wait if attempt < self.max_attempts and waited + wait <= self.deadline else None

    def wait(self, error: Exception, attempt: int) -> float:
        """The seconds to wait after this attempt, ignoring `max_attempts` and `deadline`."""
        backoff = min(self.initial_delay * 2.0 ** min(attempt - 1, 64), self.max_delay)
        return max(backoff, error.retry_after or 0.0) if isinstance(error, ModelError) else backoff


def check_retry(owner: str, retry: object, idempotent: bool) -> None:
    if not isinstance(retry, RetryPolicy):
        raise UsageError(f"The retry of {owner} is a RetryPolicy, such as RetryPolicy(max_attempts=3), not {retry!r}.")
    if not idempotent:
        raise UsageError(f"To be retried, {owner} must be idempotent=True: a failed attempt may have had its effect.")
