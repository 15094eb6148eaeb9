"""Charging a step to the budgets above it."""

from typing import TYPE_CHECKING

from protolink_bus.data.context import Usage
from protolink_bus.data.ids import short_hash
from protolink_bus.errors import BudgetExceededError
from protolink_bus.mesh.ledger import Reading, read_clock

if TYPE_CHECKING:
    from protolink_bus.runtime.execution import Execution


async def charge(execution: "Execution", key: str, usage: Usage) -> None:
    """Charge once for this key, however often it is resumed. Raises `BudgetExceededError`."""
    limits = execution.context.limits
    if usage.steps:
        _report(execution, read_clock(limits))
    _report(execution, await execution.host.mesh.ledger.charge(limits, f"{execution.history.task_id} {key}", usage))


def _report(execution: "Execution", readings: list[Reading]) -> None:
    for limit, maximum, used, task_id, exceeded in readings:
        payload = {"limit": limit, "maximum": maximum, "used": used, "budget_of": task_id, "instant": True}
        if exceeded:
            execution.emit("budget.exceeded", payload)
            raise BudgetExceededError(f"The budget is spent: {limit} is {maximum:g}, and {used:g} are used.")
        if (key := short_hash(f"{limit} {task_id}".encode())) not in execution.history.steps:
            execution.emit("budget.warning", payload, key)
