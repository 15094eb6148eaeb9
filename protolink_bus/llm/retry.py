"""When to try a failed model call again."""

from msgspec import Struct

from protolink_bus.errors import ModelError


class RetryPolicy(Struct, frozen=True, kw_only=True):
    """Exponential backoff that obeys `Retry-After`. Times are seconds; `deadline` bounds the sum of the waits."""

    max_attempts: int = 8
    initial_delay: float = 0.5
    max_delay: float = 30.0
    deadline: float = 3600.0

    def delay(self, error: ModelError, attempt: int, waited: float) -> float | None:
        """How long to wait after failed attempt number `attempt` (the first is 1), or None to give up.

        It has no jitter, because a resumed task must work out the same wait again.
        """
        if not error.retryable or attempt >= self.max_attempts:
            return None
        wait = self.wait(error, attempt)
        return wait if waited + wait <= self.deadline else None

    def wait(self, error: ModelError, attempt: int) -> float:
        backoff = min(self.initial_delay * 2.0 ** min(attempt - 1, 64), self.max_delay)
        return max(backoff, error.retry_after or 0.0)
