"""Calling a tool, or a function as a step."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

from protolink_bus.backoff import RetryPolicy, check_retry
from protolink_bus.data.annotations import admits_none
from protolink_bus.data.requests import RunAction
from protolink_bus.data.results import record
from protolink_bus.data.task import Task
from protolink_bus.data.values import outline, to_json
from protolink_bus.engine.branches import OpenStep
from protolink_bus.engine.mismatch import Mismatch
from protolink_bus.errors import DeniedError, InvalidArgumentsError, NotFoundError, OutcomeUnknownError, suggest
from protolink_bus.functions import call_function
from protolink_bus.mesh.history import RESULTS
from protolink_bus.run import actions, arguments, edits, likeness, repeats, tool_hooks
from protolink_bus.run.task import RunningTask
from protolink_bus.tools.tool import Tool

ARGS_KEYWORD = "args="
"""Stands for a keyword named `args`, beside the positional arguments."""


def call_tool(
    task: RunningTask,
    bind: Callable[[OpenStep], object],
    name: str,
    args: dict[str, Any],
    returns: Any,
    on_edit: edits.OnEdit | None = None,
) -> Awaitable[Any]:
    """Run one of the agent's tools on JSON arguments, and give its result as JSON. `bind` makes the call's `Run`."""
    steps, tools = task.steps, task.served.tools
    step, tool = steps.ask(name, "tool", name, args), tools.get(name)
    if is_resumed := is_unfinished(task, step):
        tool = task.requested_tool(name) or tool
    step.finish = "briefly" if tool and tool.idempotent else "always"
    step.returns = returns
    if is_noted := task.prompts and tool and not tool.idempotent:
        # As given and as validated, since a model may spell a default out the second time.
        repeats.note_call(task, step, "tool", name, args)
        repeats.note_call(task, step, "tool", name, task.requested.get(step.key, args))
    rewrite = None
    if task.agent._hooks and tool:
        step.screen, rewrite = tool_hooks.screen(task, step, bind, name), tool_hooks.Rewrite.of(task, step, bind, name)
    if is_resumed:
        args = tool_hooks.as_rewritten(task, step, args)

    def validate() -> tuple[Tool, dict[str, Any], dict[str, Any]]:
        """The tool, what it gets, and the same as JSON."""
        if tool is None:
            raise NotFoundError(f"Agent {task.agent.name!r} has no tool {name!r}.{suggest(name, tools)}")
        edit = task.edits.get(step.key) if task.history.events else None
        kwargs = tool.validate(args | edit.changes if edit else args)
        shown, hidden = arguments.show(kwargs, are_from_json=True)
        step.hidden = hidden and {key: kind for key, kind in hidden.items() if key in args}
        if edit:
            return tool, arguments.as_recorded(tool, kwargs, edit.payload, was_asked=True), edit.payload
        if (recorded := task.requested.get(step.key) if task.history.events else None) is None:
            return tool, kwargs, shown
        if task.is_from_first_release and recorded == args:  # which recorded them as they were given
            return tool, kwargs, recorded
        was_asked = f"{step.key}/approval" in task.history.steps
        return tool, arguments.as_recorded(tool, kwargs, recorded, was_asked), recorded

    validated = None
    may_be_edited = actions.may_be_asked(task)
    if is_resumed:
        try:
            validated = validate()
        except (NotFoundError, InvalidArgumentsError) as error:
            task.execution.on_mismatch(Mismatch(str(error)))

    def work(step: OpenStep) -> Awaitable[Any]:
        capabilities = tool.capabilities if tool else ()
        try:
            found, kwargs, shown = validated or validate()
        except Exception:
            actions.announce(task, step, RunAction("tool.call", name, args, capabilities))
            if rewrite:
                rewrite.record()
            raise
        if rewrite:
            rewrite.check(kwargs)
        actions.announce(task, step, RunAction("tool.call", name, shown, capabilities))
        if rewrite:
            rewrite.record()
        if is_noted:
            repeats.note_call(task, step, "tool", name, shown)
        run = bind(step) if found.signature.run_parameter or found.preview or found.reconcile else None
        own = partial(_own_copy, task, step, kwargs, args)
        if may_be_edited:
            step.editor = edits.Editor(task, step, found, args, kwargs)
        preview = found.preview and partial(_with_arguments, found.preview, found, own, run)
        reconcile = found.reconcile and partial(_reconcile, found.reconcile, found, own, run)

        def effect() -> Awaitable[Any]:
            return found.call(own() if found.reconcile or found.timeout else kwargs, run, partial(steps.call, step))

        return actions.perform(task, step, effect, found.function, found.idempotent, preview, reconcile, found.retry)

    async def rewrite_and_work(step: OpenStep) -> Any:
        nonlocal args
        assert rewrite
        args = await rewrite.apply(args)
        return await work(step)

    call = tool_hooks.checked(task, step, steps.run(step, rewrite_and_work if rewrite else work))
    return edits.telling(task, step, call, on_edit) if on_edit and may_be_edited else call


def is_unfinished(task: RunningTask, step: OpenStep) -> bool:
    record = task.history.steps.get(step.key)
    return record is not None and record.type not in (*RESULTS, "action.canceled")


async def _with_arguments(
    function: Callable[..., Any], tool: Tool, own: Callable[[], dict[str, Any]], run: object
) -> Any:
    """Call a tool's preview or reconcile function with those of the tool's arguments that it takes."""
    parameters = inspect.signature(function).parameters
    kwargs = own()
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        offered = {tool.signature.run_parameter or "run": run, **kwargs}
        kwargs = {name: value for name, value in offered.items() if name in parameters}
    return await call_function(function, **kwargs)


async def _reconcile(function: Callable[..., Any], tool: Tool, own: Callable[[], dict[str, Any]], run: object) -> Any:
    found = await _with_arguments(function, tool, own, run)
    if found is None and not admits_none(tool.signature.returns):  # as from a look-up that has found nothing
        raise OutcomeUnknownError("None is no result of this tool.")
    return found


def _own_copy(task: RunningTask, step: OpenStep, kwargs: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """So that what a preview or an attempt changes in its arguments does not reach the next."""
    copies, edit = dict(kwargs), task.edits.get(step.key)
    for name in copies.keys() & {*given, *(edit.changes if edit else ())}:
        with suppress(Exception):  # a validator may have made it anything
            copies[name] = deepcopy(kwargs[name])
    return copies


async def call_step(
    task: RunningTask,
    name: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    idempotent: bool,
    capabilities: Sequence[str],
    returns: Any,
) -> Any:
    # Any other value is for the function's own parameter of that name.
    if retry := kwargs.pop("retry") if isinstance(kwargs.get("retry"), RetryPolicy) else None:
        check_retry(f"the step {name!r}", retry, idempotent)
    inputs = {"args": [each.identity() if isinstance(each, Task) else each for each in args]}
    for key, each in kwargs.items():
        if key == "args" and args and not task.is_from_first_release:
            key = ARGS_KEYWORD
        inputs[key] = each.identity() if isinstance(each, Task) else each
    step = task.steps.ask(name, "step", name, inputs)
    step.finish, step.returns = "briefly" if idempotent else "always", returns
    objects = [each for each in (*args, *kwargs.values()) if arguments.is_object(each)]
    task.held[step.key] = likeness.held_by(function) + objects

    # Only a step that a person may be asked about has its arguments stored.
    shown, step.hidden = arguments.show(inputs) if capabilities else ({}, None)
    first_seen = shown
    if capabilities and is_unfinished(task, step) and (recorded := task.requested.get(step.key)):
        if task.is_from_first_release and recorded == to_json(outline(inputs), "The arguments"):
            shown = recorded
        elif arguments.differing(shown, recorded):
            task.execution.on_mismatch(
                Mismatch(f"It recorded other arguments for the step {name!r} than this code has.")
            )

    def check_and_call() -> Awaitable[Any]:
        if capabilities and arguments.differing(arguments.show(inputs)[0], first_seen):
            raise DeniedError(f"The arguments of {name!r} have changed since they were judged, so it was not run.")
        return task.steps.call(step, function, args, kwargs)

    def work(step: OpenStep) -> Awaitable[Any]:
        action = RunAction("step", name, shown if capabilities else outline(inputs), tuple(capabilities))
        actions.announce(task, step, action, with_payload=bool(capabilities))
        return actions.perform(task, step, check_and_call, function, idempotent, retry=retry)

    result = await task.steps.run(step, work)
    task.held.pop(step.key, None)
    return result


async def record_call(task: RunningTask, name: str, function: Callable[[], Any], key: Any, returns: Any) -> Any:
    async def work(step: OpenStep) -> Any:
        task.steps.emit(step, "step.started", {"name": name})  # it need not be stored first, as nothing can happen yet
        step.begun = True
        if repeats.may_repeat(task) and step.key not in task.history.repeats:
            repeats.take_over(task, step, idempotent=True)  # for the effects inside one that was given up
        try:
            return record(await task.steps.call(step, function, (), {}), returns, name)
        finally:
            step.is_whole = False  # so it is offered to no successor

    return await task.steps.run(task.steps.ask(name, "record", name, key), work, "step.completed")
