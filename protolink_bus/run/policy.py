"""Whether an action may run, and who is asked."""

from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

from protolink_bus.data.context import EFFECTS, Effect, RunContext, check_effects, effect_for
from protolink_bus.data.ids import check_name
from protolink_bus.data.requests import RunAction
from protolink_bus.errors import UsageError
from protolink_bus.options import check_seconds

_LONGEST = 100 * 365 * 86400


@dataclass(frozen=True)
class RequireApproval:
    """Like `"require_approval"`, with a group to ask. After `timeout` the request goes to `then`, or is denied."""

    group: str | None = None
    timeout: float | timedelta | None = None
    then: "RequireApproval | None" = None

    def __post_init__(self) -> None:
        if self.group is not None:
            check_name("A group's name", self.group)
        if self.timeout is not None and check_seconds("An approval's timeout", self.timeout) > _LONGEST:
            raise UsageError("An approval's timeout is at most 100 years. Leave it out to wait for ever.")
        if self.then is not None and not (isinstance(self.then, RequireApproval) and self.then.group):
            raise UsageError(f"then names the next group, as in RequireApproval('managers'), not {self.then!r}.")
        if self.then is not None and self.timeout is None:
            raise UsageError("An approval goes to the next group after a timeout, so then= needs timeout=.")

    @property
    def stages(self) -> list["RequireApproval"]:
        return [self, *(self.then.stages if self.then else ())]


Ruling = Effect | RequireApproval


class Policy(Protocol):
    """Decides whether an action may run. Any object with this `evaluate` method will do."""

    def evaluate(self, action: RunAction, context: RunContext) -> Ruling | Awaitable[Ruling]:
        """Return "allow", "deny", "require_approval" or a `RequireApproval`. It may be sync or async."""
        ...


class CapabilityPolicy:
    """A policy that maps capability patterns to "allow", "deny" or "require_approval".

    An exact rule wins, then the longest `prefix.*`, then `*`, then the default. If an action has several capabilities,
    the strictest rule applies. A tool that declares none gets `*` or the default. The first capability whose rule is a
    `RequireApproval` decides who is asked.
    """

    def __init__(self, rules: Mapping[str, Ruling] | None = None, default_effect: Ruling = "allow") -> None:
        self.rules: dict[str, Any] = {"*": default_effect, **(rules or {})}
        check_effects({"*": as_effect(default_effect)})
        check_effects({pattern: as_effect(each) for pattern, each in self.rules.items()})

    def evaluate(self, action: RunAction, context: RunContext) -> Ruling:
        """Return the ruling for the action's capabilities."""
        return effect_of(self.rules, action)


def effect_of(rules: Mapping[str, Effect], action: RunAction) -> Ruling:
    if action.kind == "step" and not action.capabilities:
        return "allow"  # a handler's own code, which nobody else can aim
    return strictest([effect_for(rules, capability) for capability in action.capabilities or ("",)])


def as_effect(ruling: Ruling) -> Effect:
    return "require_approval" if isinstance(ruling, RequireApproval) else ruling


def strictest(rulings: Sequence[Ruling]) -> Ruling:
    return max(rulings, key=_strictness, default="allow")


def _strictness(ruling: Ruling) -> tuple[int, bool]:
    return EFFECTS.index(as_effect(ruling)), isinstance(ruling, RequireApproval)
