"""Calling a tool that another framework has declared, and whose arguments it has validated."""

from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from protolink_bus.data.requests import RunAction
from protolink_bus.engine.branches import OpenStep
from protolink_bus.errors import MiddlewareError
from protolink_bus.run import actions, arguments, tool_hooks
from protolink_bus.run.calls import is_unfinished
from protolink_bus.run.hooking import Bind
from protolink_bus.run.task import RunningTask

Args = dict[str, Any]


@dataclass
class ForeignTool:
    """Another framework's tool, for `run.call_tool`. The options mean what they do on `Tool`.

    Each of its functions is called with the JSON arguments that the policy checked.
    """

    function: Callable[[Args], Any]
    """Async or sync. A sync function runs in a thread, and its result counts even if it arrives late."""
    validated: Args | None = None
    """The call's arguments with their defaults, for the policy and the approver. A resume keeps the first ones."""
    idempotent: bool = False
    capabilities: Sequence[str] = ()
    needs_approval: bool = False
    """A person must approve the call, unless a policy denies it."""
    preview: Callable[[Args], Awaitable[Any]] | None = None
    reconcile: Callable[[Args], Awaitable[Any]] | None = None
    returns: Any = Any
    """Works like a step's return annotation. With `object`, the result keeps its types, and is still shown as JSON."""

    def differing(self, judged: Args) -> list[str]:
        """The names of the arguments that differ from `validated`, as a random default does after a resume."""
        return arguments.differing(arguments.show(self.validated or {}, are_from_json=True)[0], judged)


def as_shown(args: Args) -> Args:
    """Convert validated arguments to the JSON that a `ForeignTool` gets, to see on a resume which have changed."""
    return arguments.show(args, are_from_json=True)[0]


def call(task: RunningTask, bind: Bind, name: str, args: Args, tool: ForeignTool) -> Awaitable[Any]:
    """The step is known by the arguments as the model sent them, since validating them again may give others."""
    steps = task.steps
    step = steps.ask(name, "tool", name, args)
    step.finish, step.needs_approval = "briefly" if tool.idempotent else "always", tool.needs_approval
    step.returns = tool.returns
    shown, step.hidden = arguments.show(args if tool.validated is None else tool.validated, are_from_json=True)
    if is_unfinished(task, step):
        shown = task.requested.get(step.key, shown)
    step.screen, rewrite = tool_hooks.screen(task, step, bind, name), tool_hooks.Rewrite.of(task, step, bind, name)

    def given(function: Callable[[Args], Awaitable[Any]] | None) -> actions.Effect | None:
        return None if function is None else lambda: function(deepcopy(shown))

    def effect() -> Awaitable[Any]:
        return steps.call(step, tool.function, (deepcopy(shown),), {})

    async def work(step: OpenStep) -> Any:
        if rewrite and await rewrite.apply(shown) is not shown:
            raise MiddlewareError(
                f"before_tool has changed the arguments of {name!r}, which only that tool's own framework can validate."
                " For such a tool, it can only let a call pass or refuse it."
            )
        actions.announce(task, step, RunAction("tool.call", name, shown, tuple(tool.capabilities)))
        return await actions.perform(
            task, step, effect, tool.function, tool.idempotent, given(tool.preview), given(tool.reconcile)
        )

    return tool_hooks.checked(task, step, steps.run(step, work))
