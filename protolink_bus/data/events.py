"""The one record that is the audit trail, the resume log and the public event stream."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, convert

from protolink_bus.data.ids import Name, root_of

VERSION = "1.0"

STORED_TYPES = [
    f"{family}.{kind}"
    for family, kinds in {
        "task": "status resumed continued held admitted blocked canceling progress artifact",
        "worker": "returned",
        "journal": "long",
        "action": "requested edited repeating started retrying completed failed denied canceled",
        "artifact": "withdrawn",
        "middleware": "applied",
        "context": "prepared",
        "conversation": "handed_off steered",
        "llm.call": "started completed failed",
        "step": "started completed recorded",
        "timer": "started fired",
        "replay": "noted",
        "approval": "required escalated decided",
        "question": "asked answered",
        "outcome": "unknown settled",
        "request": "withdrawn",
        "workflow": "routed blocked progress",
        "workflow.node": "started completed retrying failed canceled",
        "budget": "warning exceeded",
    }.items()
    for kind in kinds.split()
]

_SEVERITY = {
    "action.failed": "error",
    "llm.call.failed": "error",
    "budget.exceeded": "error",
    "action.denied": "warning",
    "action.retrying": "warning",
    "budget.warning": "warning",
    "outcome.unknown": "warning",
    "task.blocked": "warning",
    "journal.long": "warning",
}


class RunEvent(Struct, tag_field="version", tag=VERSION, omit_defaults=True, repr_omit_defaults=True):
    """One thing that happened in a task. `type` says what it was, and `payload` has the details."""

    type: str
    task_id: str
    agent_name: str
    sequence: int
    """Its place in its task, from 1, with no gaps. 0 for `llm.stream`, which is not stored."""
    timestamp: datetime
    payload: dict[str, Any]
    step: str | None = None
    """The key that the events of one step share. The keys of steps inside it begin with it and a slash."""
    final: bool = False
    """Whether this ends its task."""
    cursor: str | None = None
    """Set by readers of the journal: pass it as `after` to go on from here."""
    branch: str | None = None
    """In a step's first event: the asyncio task that asked for it, unless that is the main one."""

    @property
    def version(self) -> str:
        return VERSION

    @property
    def event_id(self) -> str:
        return f"{self.task_id}:{self.sequence}"

    @property
    def root_id(self) -> str:
        return root_of(self.task_id)

    @property
    def severity(self) -> str:
        if self.final and (self.payload.get("state") == "failed" or "cleanup_failure" in self.payload):
            return "error"
        return _SEVERITY.get(self.type, "info")


class ActionStart(Struct):
    """What must be whole in the payload of `action.started`."""

    kind: Literal["tool.call", "agent.call", "step"]
    name: str
    idempotent: Any
    attempt: str
    child_id: Name | UnsetType = UNSET

    def __post_init__(self) -> None:
        if self.child_id is not UNSET:  # then the name is an agent's
            convert(self.name, Name)


class Notes(Struct):
    """The payload of `replay.noted`."""

    series: dict[str, str] = {}
    """For each new series of timers, what it is known by if its line has moved."""
    set: list[tuple[str, int, Annotated[datetime, Meta(tz=True)]]] = []
    """Timers that have not fired: the series, the number in it, and when it is due."""
    fired: list[tuple[str, int, int, int | None]] = []
    """The series, the first and the last number, and the callbacks after which it came if the code was not quiet."""
