"""Background tasks that have an owner, and the library's log."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextvars import Context, ContextVar, copy_context
from functools import cache
from typing import Any

from protolink_bus.scrubbing import Scrubber

running: ContextVar[tuple[str, str] | None] = ContextVar("running", default=None)
"""The id and the agent of the task whose code this is, for log lines."""
on_death: ContextVar[Callable[[str, BaseException | None], None] | None] = ContextVar("on_death", default=None)
"""Whom to tell when a task that must not end has ended. A worker sets it for all that it opens."""


@cache
def log() -> Any:
    """Fields by structlog, handed to the standard `protolink_bus` logger, which the program configures."""
    import structlog

    logfmt = structlog.processors.LogfmtRenderer(key_order=["event"], bool_as_flag=False)

    def render(logger: Any, method: str, fields: dict[str, Any]) -> Any:
        return (logfmt(logger, method, dict(fields)),), {"extra": {"fields": fields}}  # it takes the event out

    def scrub(logger: Any, method: str, fields: dict[str, Any]) -> dict[str, Any]:
        return Scrubber().fields(fields)

    processors: list[Any] = [structlog.stdlib.filter_by_level, structlog.processors.format_exc_info, scrub, render]
    return structlog.wrap_logger(logging.getLogger("protolink_bus"), processors, structlog.stdlib.BoundLogger)


class Background:
    """Holds the tasks that it starts, logs those that fail, and ends them all on `close`.

    They run in `context`, and not in that of whoever starts one, who may be a task's code.
    """

    def __init__(self, context: Context | None = None) -> None:
        self.context = copy_context() if context is None else context
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._on_death = on_death.get()

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        context = self.context.copy()
        task = self._loop.create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._ended, context=context)
        return task

    def keep(self, work: Coroutine[Any, Any, Any]) -> None:
        """Start a task that must run until `close`."""

        def ended(task: asyncio.Task[Any]) -> None:
            if self._on_death and (task.cancelled() or task.exception()):
                self._on_death(getattr(work, "__qualname__", "task"), None if task.cancelled() else task.exception())

        self.start(work).add_done_callback(ended, context=self.context.copy())

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log().error("background work failed", exc_info=error)

    def cancel(self) -> None:
        self._on_death = None
        for task in self._tasks:
            task.cancel()

    async def close(self, grace: float = 0) -> None:
        self._on_death = None
        if self._tasks and grace:
            await asyncio.wait(self._tasks, timeout=grace)
        self.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=1)  # users' code may ignore a cancel
