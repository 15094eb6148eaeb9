"""What `wrap` was told about an agent, which its framework has no words for."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from protolink_bus.data.task import Task
from protolink_bus.errors import OutcomeUnknownError, UsageError, suggest
from protolink_bus.functions import call_function
from protolink_bus.run.run import ForeignTool, Run, current_run

Args = dict[str, Any]


@dataclass(frozen=True)
class Options:
    """The options that were passed to `wrap`, as an adapter receives them."""

    idempotent: Collection[str] = ()
    tool_capabilities: Mapping[str, Sequence[str]] = field(default_factory=dict)
    preview: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    reconcile: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    price: Mapping[str, Any] | None = None
    deps: Callable[[Task, Run], Any] | None = None
    run_options: Mapping[str, Any] = field(default_factory=dict)
    remember: bool = True

    def tool(
        self,
        name: str,
        function: Callable[[Args], Any],
        validated: Args | None = None,
        *,
        idempotent: bool = False,
        needs_approval: bool = False,
    ) -> ForeignTool:
        """Make the `ForeignTool` for one `run.call_tool`, with the options that `wrap` was given for this name."""
        preview, reconcile = self.preview.get(name), self.reconcile.get(name)
        return ForeignTool(
            function,
            validated,
            idempotent or name in self.idempotent,
            self.tool_capabilities.get(name, ()),
            needs_approval,
            preview and partial(_with_arguments, preview),
            reconcile and partial(_reconcile, reconcile),
        )

    def make_deps(self, task: Task, run: Run) -> Any:
        """Call `deps` for this task. Returns None if there is no `deps`."""
        return self.deps(task, run) if self.deps else None

    def check_names(self, known: Collection[str]) -> None:
        """Raise `UsageError` if an option names an unknown tool. A misspelt name would leave a tool unguarded."""
        for option in "idempotent", "tool_capabilities", "preview", "reconcile":
            for name in getattr(self, option):
                if name not in known:
                    raise UsageError(f"{option} names {name!r}, and the agent has no such tool.{suggest(name, known)}")


async def _with_arguments(function: Callable[..., Any], args: Args) -> Any:
    """It gets those of the tool's arguments that it takes, and `run` if it takes that."""
    parameters = inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        args = {name: value for name, value in {"run": current_run(), **args}.items() if name in parameters}
    return await call_function(function, **args)


async def _reconcile(function: Callable[..., Any], args: Args) -> Any:
    if (found := await _with_arguments(function, args)) is None:  # as from a look-up that has found nothing
        raise OutcomeUnknownError("None is no result of this tool.")
    return found
