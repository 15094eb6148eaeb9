"""Charging a step to the budgets above it."""

from protolink_bus.data.context import Usage
from protolink_bus.data.ids import short_hash
from protolink_bus.errors import BudgetExceededError
from protolink_bus.mesh.ledger import Reading, read_clock
from protolink_bus.run.task import RunningTask


async def charge(task: RunningTask, key: str, usage: Usage) -> None:
    """Charge once for this key, however often it is resumed. Raises `BudgetExceededError`."""
    limits = task.context.limits
    if usage.steps:
        _report(task, read_clock(limits))
    _report(task, await task.mesh.ledger.charge(limits, f"{task.history.task_id} {key}", usage))


def _report(task: RunningTask, readings: list[Reading]) -> None:
    task.steps.check_open()
    for limit, maximum, used, task_id, exceeded in readings:
        payload = {"limit": limit, "maximum": maximum, "used": used, "budget_of": task_id, "instant": True}
        if exceeded:
            task.journal.emit("budget.exceeded", payload)
            raise BudgetExceededError(f"The budget is spent: {limit} is {maximum:g}, and {used:g} are used.")
        if (key := short_hash(f"{limit} {task_id}".encode())) not in task.history.steps:
            task.journal.emit("budget.warning", payload, key)
