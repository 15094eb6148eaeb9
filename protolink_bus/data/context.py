"""What travels down a task tree: who it is for, and what it may do and spend."""

import math
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, Self, get_args

from msgspec import Struct, structs

from protolink_bus.data.ids import Name, check_name
from protolink_bus.errors import UsageError

Effect = Literal["allow", "require_approval", "deny"]
EFFECTS: tuple[Effect, ...] = get_args(Effect)
"""From the mildest to the strictest."""
Priority = Literal["high", "normal", "low"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)


def check_tenant(tenant: str | None) -> None:
    if tenant is not None:
        check_name("A tenant", tenant)


def check_effects(rules: dict[str, Any]) -> None:
    for pattern, effect in rules.items():
        if effect not in EFFECTS:
            raise UsageError(f"The effect for {pattern!r} must be one of {', '.join(EFFECTS)}, not {effect!r}.")
        if "*" in pattern.removesuffix(".*") and pattern != "*":
            raise UsageError(f"The pattern {pattern!r} would match nothing: write 'name', 'prefix.*' or '*'.")


def effect_for(rules: Mapping[str, Effect], capability: str) -> Effect:
    """An exact rule wins, then the longest `prefix.*`, then `*`."""
    if capability in rules:
        return rules[capability]
    while capability := capability.rpartition(".")[0]:
        if effect := rules.get(f"{capability}.*"):
            return effect
    return rules.get("*", "allow")


def stricter_permissions(one: Mapping[str, Effect], other: Mapping[str, Effect]) -> dict[str, Effect]:
    """Rules that give every capability the stricter of its two effects."""
    # Each pattern is judged by both sets, or one's specific `allow` would beat the other's general `deny`.
    return {each: max(effect_for(one, each), effect_for(other, each), key=EFFECTS.index) for each in {**one, **other}}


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


def smaller_budget(one: Budget | None, other: Budget | None) -> Budget | None:
    """The smaller of each limit."""
    for each in one, other:
        if not isinstance(each, Budget | None):
            raise UsageError(f"budget is a Budget, such as Budget(max_steps=20), not a {type(each).__name__}.")
    if one is None or other is None:
        return one or other
    limits = {name: {getattr(one, name), getattr(other, name)} - {None} for name in Budget.__struct_fields__}
    return Budget(**{name: min(given) for name, given in limits.items() if given})


class Usage(Struct, omit_defaults=True):
    """The steps, calls and tokens that a task has used."""

    steps: int = 0
    llm_calls: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """How many of the input tokens came from a provider's prompt cache."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(sum, zip(structs.astuple(self), structs.astuple(other), strict=True)))


class Constraint(Struct, frozen=True, omit_defaults=True):
    """A budget and permissions that bind one task and everything beneath it."""

    task_id: str
    since: datetime
    budget: Budget | None = None
    permissions: dict[str, Effect] = {}


class Memory(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """What a delegated task shares with others of its agent. With neither id, nothing."""

    name: str = ""
    """Tells it from the agent's other memories there."""
    session_id: str | None = None
    """It lies under this conversation of the agent that the client addressed."""
    task_id: Name | None = None
    """Or it is for this task's calls alone, and expires with the tree."""


class RunContext(Struct, omit_defaults=True, repr_omit_defaults=True, kw_only=True):
    """What a task passes down to its children: its conversation, trace, budget, permissions and metadata."""

    session_id: str | None = None
    trace_id: str | None = None
    workspace_uri: str | None = None
    permissions: dict[str, Effect] = {}
    """Capability patterns with their effects. They can only tighten an agent's policy."""
    budget: Budget | None = None
    metadata: dict[str, Any] = {}
    tenant: str | None = None
    """The customer that the whole tree works for. Tenants share no ids and no conversations."""
    priority: Priority = "normal"

    # The runtime fills in the rest.
    run_id: str | None = None
    ancestors: tuple[Name, ...] = ()
    """The ids of the tasks above, the root first."""
    agent_chain: tuple[str, ...] = ()
    limits: tuple[Constraint, ...] = ()
    memory: Memory | None = None
    """Without it, the task is in its own agent's conversation `session_id`, as a root is."""

    def __post_init__(self) -> None:
        if self.session_id is not None and not isinstance(self.session_id, str):
            raise UsageError(f"A session_id is text, not a {type(self.session_id).__name__}: use str().")
        if self.permissions:
            check_effects(self.permissions)
        if self.tenant is not None:
            check_tenant(self.tenant)
        if self.priority not in PRIORITIES:
            raise UsageError(f"A priority is one of {', '.join(PRIORITIES)}, not {repr(self.priority)[:80]}.")

    @property
    def parent_run_id(self) -> str | None:
        return self.ancestors[-1] if self.ancestors else None

    @property
    def in_conversation(self) -> bool:
        """Whether `run.state.conversation` and the model's turns are shared with other tasks."""
        if self.memory is None:
            return self.session_id is not None
        return self.memory.session_id is not None or self.memory.task_id is not None

    def child(self, run_id: str, agent_name: str) -> Self:
        """The context of a task that this one delegates."""
        ancestors = (*self.ancestors, self.run_id) if self.run_id else self.ancestors
        return structs.replace(self, run_id=run_id, ancestors=ancestors, agent_chain=(*self.agent_chain, agent_name))

    def narrowed(self, since: datetime, budget: Budget | None, permissions: dict[str, Effect]) -> Self:
        """This context under one more limit. Those that it has already still hold."""
        if budget is None and not permissions:
            return self
        limit = Constraint(self.run_id or "", since, budget, dict(permissions))  # code may edit its context's own
        return structs.replace(self, limits=(*self.limits, limit))


def merged(own: RunContext | None, given: RunContext | None) -> RunContext:
    """What a caller set, on a task and beside it. The rest is the runtime's, and stays behind."""
    for each in own, given:
        if not isinstance(each, RunContext | None):
            raise UsageError(
                f"context is a RunContext, such as RunContext(session_id='a'), not a {type(each).__name__}."
            )
    own, given = own or RunContext(), given or RunContext()
    if own.tenant and given.tenant and own.tenant != given.tenant:
        raise UsageError(f"The task is for the tenant {own.tenant!r}, and its context= for {given.tenant!r}.")
    return RunContext(
        session_id=given.session_id or own.session_id or None,
        trace_id=given.trace_id or own.trace_id,
        workspace_uri=given.workspace_uri or own.workspace_uri,
        permissions=stricter_permissions(own.permissions, given.permissions),
        budget=smaller_budget(own.budget, given.budget),
        metadata=given.metadata or own.metadata,
        tenant=given.tenant or own.tenant,
        priority=own.priority if given.priority == "normal" else given.priority,
    )
