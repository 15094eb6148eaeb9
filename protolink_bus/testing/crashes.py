"""Crashes of one task at a chosen step. The journal and the takeover are real; only the process lives on."""

import asyncio
from collections.abc import Sequence
from typing import Any, Self
from unittest.mock import patch

from protolink_bus.data.events import RunEvent
from protolink_bus.runtime.execution import Execution
from protolink_bus.runtime.steps import Step
from protolink_bus.runtime.worker import Worker


class Crashes:
    def __init__(self, workers: Sequence[Worker]) -> None:
        self.planned: dict[str, bool] = {}
        """Steps by name, and whether the result is recorded before the crash."""
        original = Execution.record

        def record(execution: Execution, step: Step, type: str, payload: dict[str, Any]) -> RunEvent:
            ours = any(worker.id == execution.host.replica for worker in workers)
            if not ours or execution.closed or payload["name"] not in self.planned:
                return original(execution, step, type, payload)
            if self.planned.pop(payload["name"]):
                original(execution, step, type, payload)
            execution.close()
            execution.host.background.start(_vanish(execution))
            raise asyncio.CancelledError

        self._patch = patch.object(Execution, "record", record)

    def __enter__(self) -> Self:
        self._patch.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._patch.stop()


async def _vanish(execution: Execution) -> None:
    """The journal still names this execution's message as the holder, so its redelivery is a takeover."""
    execution.stop_code()
    await execution.writer.stored()
    execution.leave("handed over")
