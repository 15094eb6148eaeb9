"""How sync code learns that its task was cancelled. Async code is stopped at its next await."""

import threading

from protolink_bus.errors import CanceledError


class CancellationToken:
    """Lets sync code, which cannot be interrupted, check whether its task was cancelled."""

    def __init__(self) -> None:
        self._event = threading.Event()
        self.reason: str | None = None

    def cancel(self, reason: str | None = None) -> None:
        """Mark the token as cancelled. The first reason is kept."""
        if not self._event.is_set():
            self.reason = reason
            self._event.set()

    @property
    def is_cancelled(self) -> bool:
        return self._event.is_set()

    def raise_if_cancelled(self) -> None:
        """Raise `CanceledError` if the task was cancelled."""
        if self.is_cancelled:
            raise CanceledError(self.reason or "The task was canceled.")

    def wait(self, timeout: float | None = None) -> bool:
        """A sleep for sync code that a cancel cuts short. True if it did."""
        return self._event.wait(timeout)
