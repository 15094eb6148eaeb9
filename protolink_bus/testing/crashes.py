"""Crashes of one task at a chosen step. The journal and the takeover are real; only the process lives on."""

from collections.abc import Sequence
from typing import Any, Self
from unittest.mock import patch

from protolink_bus.data.events import RunEvent
from protolink_bus.data.ids import now
from protolink_bus.engine.branches import OpenStep
from protolink_bus.engine.execution import Execution, Exit
from protolink_bus.engine.steps import Steps
from protolink_bus.worker.worker import Worker


class Crashes:
    def __init__(self, workers: Sequence[Worker]) -> None:
        self.planned: dict[str, bool] = {}
        """Steps by name, and whether the result is recorded before the crash."""
        original = Steps.record

        def record(steps: Steps, step: OpenStep, type: str, payload: dict[str, Any]) -> RunEvent:
            execution = steps._owner
            assert isinstance(execution, Execution)
            ours = any(worker.id == execution.environment.replica for worker in workers)
            if not ours or not execution.is_open or step.name not in self.planned:
                return original(steps, step, type, payload)
            if self.planned.pop(step.name):
                event = original(steps, step, type, payload)
            else:
                event = RunEvent("action.canceled", execution.history.task_id, execution.history.agent, 0, now(), {})
            crash(execution)
            return event

        self._patch = patch.object(Steps, "record", record)

    def __enter__(self) -> Self:
        self._patch.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._patch.stop()


def crash(execution: Execution, lose_unwritten: bool = False) -> None:
    """The journal still names this execution's message as the holder, so its redelivery is a takeover."""
    journal = execution.journal

    async def keep_holding() -> None:
        if not journal.dry_run:
            await journal.stored()

    execution.release = keep_holding  # type: ignore[method-assign]
    for scope in execution.steps.scopes:
        scope.due = ()
    if lose_unwritten:
        journal.dry_run = True
        journal._write = lambda: None  # type: ignore[method-assign]
        for waiter in journal._waiters:  # or a queue message that was being taken in would be held for ever
            waiter.cancel()
    execution.close(Exit.HANDED_OVER, force=True)
