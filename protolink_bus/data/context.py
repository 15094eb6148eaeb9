"""What travels down a task tree: who it is for, and what it may do and spend."""

import math
from datetime import datetime
from typing import Any, Literal, Self, get_args

from msgspec import Struct, structs

from protolink_bus.data.ids import Name
from protolink_bus.errors import UsageError

Effect = Literal["allow", "require_approval", "deny"]
EFFECTS: tuple[Effect, ...] = get_args(Effect)
"""From the mildest to the strictest."""


def check_effects(rules: dict[str, Any]) -> None:
    for pattern, effect in rules.items():
        if effect not in EFFECTS:
            raise UsageError(f"The effect for {pattern!r} must be one of {', '.join(EFFECTS)}, not {effect!r}.")
        if "*" in pattern.removesuffix(".*") and pattern != "*":
            raise UsageError(f"The pattern {pattern!r} would match nothing: write 'name', 'prefix.*' or '*'.")


class Budget(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True, kw_only=True):
    """What a task and all its descendants may spend together."""

    max_steps: int | None = None
    """Model calls, tool calls, delegations and `run.step`s."""
    max_llm_calls: int | None = None
    max_tool_calls: int | None = None
    max_input_tokens: int | None = None
    max_output_tokens: int | None = None
    max_runtime_seconds: float | None = None
    """By the clock from the task's start, waits included."""

    def __post_init__(self) -> None:
        for name, limit in structs.asdict(self).items():
            number = (int, float) if name == "max_runtime_seconds" else (int,)
            if limit is not None and not (type(limit) in number and 0 <= limit < math.inf):
                kind = "a number" if float in number else "a whole number"
                raise UsageError(f"The budget's {name} must be {kind} from 0 up, not {limit!r}.")


class Usage(Struct, omit_defaults=True):
    steps: int = 0
    llm_calls: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(sum, zip(structs.astuple(self), structs.astuple(other), strict=True)))


class Constraint(Struct, frozen=True, omit_defaults=True):
    """A budget and permissions that bind one task and everything beneath it."""

    task_id: str
    since: datetime
    budget: Budget | None = None
    permissions: dict[str, Effect] = {}


class RunContext(Struct, omit_defaults=True, repr_omit_defaults=True, kw_only=True):
    session_id: str | None = None
    trace_id: str | None = None
    workspace_uri: str | None = None
    permissions: dict[str, Effect] = {}
    """Capability patterns with their effects. They can only tighten an agent's policy."""
    budget: Budget | None = None
    metadata: dict[str, Any] = {}

    # The runtime fills in the rest.
    run_id: str | None = None
    ancestors: tuple[Name, ...] = ()
    """The ids of the tasks above, the root first."""
    agent_chain: tuple[str, ...] = ()
    limits: tuple[Constraint, ...] = ()

    def __post_init__(self) -> None:
        if self.session_id is not None and not isinstance(self.session_id, str):
            raise UsageError(f"A session_id is text, not a {type(self.session_id).__name__}: use str().")
        if self.permissions:
            check_effects(self.permissions)

    @property
    def parent_run_id(self) -> str | None:
        return self.ancestors[-1] if self.ancestors else None

    def child(self, run_id: str, agent_name: str) -> Self:
        """The context of a task that this one delegates."""
        ancestors = (*self.ancestors, self.run_id) if self.run_id else self.ancestors
        return structs.replace(self, run_id=run_id, ancestors=ancestors, agent_chain=(*self.agent_chain, agent_name))

    def narrowed(self, since: datetime, budget: Budget | None, permissions: dict[str, Effect]) -> Self:
        """This context under one more limit. Those that it has already still hold."""
        if budget is None and not permissions:
            return self
        return structs.replace(self, limits=(*self.limits, Constraint(self.run_id or "", since, budget, permissions)))


def merged(own: RunContext | None, given: RunContext | None) -> RunContext:
    """What a caller set, on a task and beside it. The rest is the runtime's, and stays behind."""
    for each in own, given:
        if not isinstance(each, RunContext | None):
            raise UsageError(
                f"context is a RunContext, such as RunContext(session_id='a'), not a {type(each).__name__}."
            )
        if each and not isinstance(each.budget, Budget | None):
            raise UsageError(f"budget is a Budget, such as Budget(max_steps=20), not a {type(each.budget).__name__}.")
    names, own = ("session_id", "trace_id", "workspace_uri", "permissions", "budget", "metadata"), own or RunContext()
    return RunContext(**{name: getattr(given, name, None) or getattr(own, name) for name in names})
