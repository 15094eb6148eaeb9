"""Stopping the asyncio tasks that a task owns, so that none outlives its execution."""

import asyncio
from collections.abc import Callable
from typing import Any

from protolink_bus.background import log
from protolink_bus.engine.branches import abort

UNWINDING = 1.0
"""Seconds for code that was stopped to run its `finally` blocks."""


def stop(tasks: list[Any]) -> None:
    for task in tasks:
        task.is_swept = True  # so that none is cancelled twice
    for task in tasks:
        abort(task)


async def wait_until_gone(remaining: Callable[[], list[Any]], task_id: str) -> None:
    """Code may ignore a cancel, or start new tasks as it unwinds."""
    for _ in range(3):
        if tasks := remaining():
            await asyncio.wait(tasks, timeout=UNWINDING)
            for task in remaining():
                abort(task)
    if remaining():
        log().warning("a task's code ignores its cancel, and runs on", task=task_id)
