"""Passing a value through the hooks of one point, inside a step, and telling of what they did."""

from collections.abc import Callable
from typing import Any, TypeVar

from protolink_bus.engine.branches import OpenStep, labelled
from protolink_bus.errors import MiddlewareError, UsageError
from protolink_bus.run.middleware import Hook, Point, active
from protolink_bus.run.task import RunningTask

T = TypeVar("T")
Bind = Callable[[OpenStep], object]
"""Makes the `Run` of a step."""


class Passage:
    """`name` is that of the tool, if it is one."""

    def __init__(self, task: RunningTask, step: OpenStep, bind: Bind, point: Point, name: str | None = None) -> None:
        self._task, self._step, self._bind, self._point, self._name = task, step, bind, point, name
        self.hooks = active(task.agent._hooks, point)
        self.changed_by: list[str] = []

    async def run(self, value: T, copy: Callable[[T], T], check: Callable[[T, Any], T]) -> T:
        """`check(given, returned)` gives what goes on, which is `given` if nothing has changed, or a `UsageError`."""
        self.changed_by = []
        for hook in self.hooks:
            try:
                result = await self._through(hook, value, copy, check)
            except Exception:
                self._emit({"by": [hook.owner], "raised": True})
                raise
            if result is not value:
                value = result
                self.changed_by.append(hook.owner)
        return value

    async def _through(
        self, hook: Hook, value: Any, copy: Callable[[Any], Any], check: Callable[[Any, Any], Any]
    ) -> Any:
        named = () if self._name is None else (self._name,)
        with labelled(str(hook)):
            returned = await hook.call(*named, copy(value), self._bind(self._step))
        if returned is None and value is not None:
            raise MiddlewareError(f"{hook} returned None. It must return what it was given, or a changed one.")
        try:
            return check(value, returned)
        except UsageError as error:
            raise MiddlewareError(f"{hook} returned what cannot be used. {error}") from None

    def report(self, **details: Any) -> None:
        """Say who has changed the value, and never what it was."""
        if self.changed_by:
            self._emit({"by": self.changed_by, **details})

    def _emit(self, payload: dict[str, Any]) -> None:
        steps, step = self._task.steps, self._step
        if self._task.execution.is_open and steps.in_flight.get(step.key) is step:  # a late result's step has ended
            payload = {"hook": self._point, "name": step.name, **payload}
            steps.emit(step, "middleware.applied", payload, f"{step.key}/{self._point}")
