"""A tool call whose arguments an approver has changed. From the edit's record on, the call has only the new ones."""

import asyncio
from collections.abc import Awaitable, Callable
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

from msgspec.structs import replace

from protolink_bus.data.requests import Edit, RunAction
from protolink_bus.data.values import canonical, to_json
from protolink_bus.engine.branches import OpenStep
from protolink_bus.engine.mismatch import Mismatch
from protolink_bus.errors import InvalidArgumentsError
from protolink_bus.mesh.history import edits_in
from protolink_bus.run import arguments
from protolink_bus.run.task import RunningTask
from protolink_bus.tools.tool import Tool

Args = dict[str, Any]
OnEdit = Callable[[Args], object]


class Draft(NamedTuple):
    """An edit that the tool's validation has passed."""

    action: RunAction
    kwargs: Args
    changes: Args
    is_as_given: bool
    """Whether its approver has seen all that would run. A validator may convert a value, or fill one in."""


class Editor:
    """`kwargs` are those that the tool, its preview and its `reconcile` get, and are changed in place."""

    def __init__(self, task: RunningTask, step: OpenStep, tool: Tool, args: Args, kwargs: Args) -> None:
        self._task, self._step, self._args, self._kwargs = task, step, args, kwargs
        self.tool = tool

    def draft(self, changes: Args) -> Draft:
        """The other arguments stay as they were shown: validating those again could convert them twice."""
        action, earlier = self._step.action, self._task.edits.get(self._step.key)
        so_far = (earlier.changes if earlier else {}) | changes
        validated = self.tool.validate(self._args | so_far)
        changed = {name: validated[name] for name in changes}
        shown, hidden = arguments.show(changed, are_from_json=True)
        if hidden:
            raise InvalidArgumentsError(f"{min(hidden)!r} cannot be shown, and so cannot be approved.")
        edited = replace(action, payload=action.payload | shown)
        return Draft(edited, self._kwargs | changed, so_far, _agrees(changes, shown))

    def apply(self, draft: Draft, request_id: str, is_approved: bool) -> None:
        edit = Edit(draft.action.payload, draft.changes, request_id, is_approved)
        self._record(edit, draft.kwargs)

    def take_over(self) -> None:
        """If this call repeats an edited one that may have happened, it is settled and tried again as that one."""
        task, key = self._task, self._step.key
        edit = task.edits.get(task.history.repeats.get(key, ""))
        if edit is None and task.earlier and key in task.earlier.unsettled:
            edit = task.earlier.edits.get(key)
        if edit is None or key in task.edits or f"{key}/approval" in task.history.steps:
            return
        try:
            validated = self.tool.validate(self._args | edit.changes)
            kwargs = arguments.as_recorded(self.tool, validated, edit.payload, was_asked=True)
        except InvalidArgumentsError as error:
            task.execution.on_mismatch(Mismatch(str(error)))
            raise asyncio.CancelledError from None
        self._record(replace(edit, approved=False), kwargs)

    def _record(self, edit: Edit, kwargs: Args) -> None:
        task, step = self._task, self._step
        task.steps.check_open()
        task.steps.emit(step, "action.edited", to_json(edit, "The edit"), f"{step.key}/edit")
        task.edits[step.key] = edit
        step.action = replace(step.action, payload=edit.payload)
        self._kwargs.update(kwargs)


def _agrees(given: Any, shown: Any) -> bool:
    """Equal but for the way in which a number is written."""
    if type(given) is type(shown) is dict:
        return given.keys() == shown.keys() and all(_agrees(given[key], shown[key]) for key in given)
    if type(given) is type(shown) is list:
        return len(given) == len(shown) and all(map(_agrees, given, shown))
    if type(given) is not type(shown) and {type(given), type(shown)} <= {int, float, str}:
        try:
            return Decimal(str(given)) == Decimal(str(shown))
        except InvalidOperation:
            return False
    return canonical(given) == canonical(shown)


async def telling(task: RunningTask, step: OpenStep, call: Awaitable[Any], on_edit: OnEdit) -> Any:
    """Await the call, and pass on what an approver has changed in it, whether it ran now or is replayed or reused."""
    try:
        return await call
    finally:
        edit = task.edits.get(step.key)
        if task.earlier and (record := task.history.steps.get(step.key)) and "reused" in record.payload:
            edit = edits_in(task.earlier.sources[step.key].events).get(step.key)
        if edit:
            on_edit({name: edit.payload[name] for name in edit.changes})
