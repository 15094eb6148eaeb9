"""`before_tool` and `after_tool`."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec

from protolink_bus.data.failure import Failure
from protolink_bus.data.results import WITHHELD, Typed, in_its_place
from protolink_bus.data.values import canonical, copy_json, to_steady_json
from protolink_bus.engine.branches import OpenStep
from protolink_bus.errors import MiddlewareError, RejectedError, UsageError
from protolink_bus.run import arguments
from protolink_bus.run.hooking import Bind, Passage
from protolink_bus.run.middleware import stops_task
from protolink_bus.run.task import RunningTask

Args = dict[str, Any]
Screen = Callable[[Any], Awaitable[Any]]
_NO_SECRETS = "No record may keep a secret, so a resume would lack it. Read it inside the tool."


class Rewrite:
    """What `before_tool` makes of one call. It is recorded with the request, so a resume asks no hook again."""

    def __init__(self, task: RunningTask, step: OpenStep, bind: Bind, name: str) -> None:
        self._task, self._step = task, step
        self._passage = Passage(task, step, bind, "before_tool", name)
        self._changed: Args = {}
        self._removed: list[str] = []

    @classmethod
    def of(cls, task: RunningTask, step: OpenStep, bind: Bind, name: str) -> "Rewrite | None":
        is_due = "before_tool" in task.agent._hooks and step.key not in task.history.steps
        return cls(task, step, bind, name) if is_due else None

    async def apply(self, args: Args) -> Args:
        self._task.steps.at_work(self._step)
        new: Args = await self._passage.run(args, copy_json, _check_args)
        self._task.steps.check_open()
        self._changed = {key: each for key, each in new.items() if key not in args or not _are_same(each, args[key])}
        self._removed = [key for key in args if key not in new]
        return new

    def check(self, validated: Mapping[str, Any]) -> None:
        for key in self._changed:
            if arguments.holds_secret(validated.get(key)):
                raise MiddlewareError(f"before_tool cannot set {key!r}. {_NO_SECRETS}")

    def record(self) -> None:
        """Right after the request, so that one write stores both."""
        self._passage.report(args=copy_json(self._changed), removed=self._removed)


def as_rewritten(task: RunningTask, step: OpenStep, args: Args) -> Args:
    """The arguments of a call that was requested before."""
    if (event := task.history.steps.get(f"{step.key}/before_tool")) is None:
        return args
    kept = {key: each for key, each in args.items() if key not in event.payload.get("removed", ())}
    return {**kept, **copy_json(event.payload.get("args", {}))}


def _check_args(given: Args, returned: Any) -> Any:
    if not (isinstance(returned, dict) and all(isinstance(key, str) for key in returned)):
        raise UsageError(f"It is a {type(returned).__name__}, not a dict of arguments by name.")
    if arguments.holds_secret(returned):
        raise UsageError(_NO_SECRETS)
    return _check_value(given, returned)


def _check_value(given: Any, returned: Any) -> Any:
    value = to_steady_json(returned, "It")
    return given if _are_same(value, given) else value


def _are_same(one: Any, other: Any) -> bool:
    return canonical(one) == canonical(other)


def screen(task: RunningTask, step: OpenStep, bind: Bind, name: str) -> Screen | None:
    """From the record of a result to the record that may be kept. It never fails, since the call has not."""
    if "after_tool" not in task.agent._hooks:
        return None
    passage = Passage(task, step, bind, "after_tool", name)

    async def apply(recorded: Any) -> Any:
        if type(recorded) is Typed and recorded.is_withheld:
            return recorded
        result = recorded.result if type(recorded) is Typed else recorded
        try:
            changed = await passage.run(result, copy_json, _check_value)
        except Exception as error:
            return _withheld(step.name, error)
        passage.report()
        # The typed form is a second copy of the old result, and goes with it.
        return recorded if changed is result else in_its_place(changed, step.returns, "after_tool")

    return apply if passage.hooks else None


def _withheld(name: str, error: Exception) -> Typed:
    note = f"{name!r} ran, but its result is withheld."
    if not (isinstance(error, RejectedError) and stops_task(error)):
        cause, error = error.__cause__, MiddlewareError(f"{note} {error}")
        error.__cause__ = cause
    return Typed(f"[{note}]", [WITHHELD, msgspec.to_builtins(Failure.of(error))])


async def unless_withheld(running: Awaitable[Any]) -> Any:
    """The step is on record as completed, so nothing repeats it. Its caller gets the hook's error."""
    result = await running
    if type(result) is Typed and result.is_withheld:
        raise msgspec.convert(result.form[1], Failure).exception()
    return result


def checked(task: RunningTask, step: OpenStep, running: Awaitable[Any]) -> Awaitable[Any]:
    """A record may be from a time when the agent had other middleware."""
    return unless_withheld(running) if step.screen or task.earlier or step.key in task.history.steps else running
