"""The bodies of the messages on the bus, other than events, answers and cards."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from protolink_bus.data.content import Artifact, Message
from protolink_bus.data.context import Priority, Usage
from protolink_bus.data.events import RunEvent
from protolink_bus.data.failure import Failure
from protolink_bus.data.ids import Name, under_tenant
from protolink_bus.data.requests import PossibleEffect
from protolink_bus.data.task import Task, TaskState

Seq = Annotated[int, Meta(ge=0, le=2**63 - 1)]
"""A message's sequence in its stream."""

_is_caller = re.compile(r"[\w=-]{1,200}\.\w{1,64}", re.ASCII).fullmatch


DELETED = "~deleted"
"""In the place of a replica: the journal entry that marks a deleted task."""

IfBusy = Literal["queue", "steer", "interrupt", "reject"]


class Parent(Struct, omit_defaults=True):
    agent: Name
    step: str
    replica: Name
    hands_off: bool = False
    """The child holds the parent's conversation, and answers in its place."""
    steered_up_to: Seq = 0
    """It may take the steering messages that the root's queue has after this one."""


class Retry(Struct, omit_defaults=True):
    task_id: str
    """The earlier task, whose results are reused."""
    before: str | None = None
    """Only those before this cursor. Without it, all but the failures that it ended on."""
    repeat_effects: bool = False


class Submission(Struct, omit_defaults=True):
    task: Task
    caller: str | None = None
    """Where the results subject of whoever waits for the root task ends."""
    parent: Parent | None = None
    retry: Retry | None = None
    opens: bool = False
    """Its `session_id` is `ANYTHING/TASK_ID`, and nobody has seen that id before, so it need not wait for a turn."""
    if_busy: IfBusy = "queue"
    due: datetime | None = None
    """A delayed root task. At that time a worker submits it again, without this."""

    def is_well_formed(self) -> bool:
        """Whether it is a new root or a new child throughout."""
        task = self.task
        ancestors = task.context.ancestors if task.context else ()
        if task.state is not TaskState.SUBMITTED or not (self.caller is None or _is_caller(self.caller)):
            return False
        if self.due and (self.due.tzinfo is None or self.parent):
            return False
        if task.context and (tenant := task.context.tenant):
            ids = [task.id, self.retry.task_id] if self.retry else [task.id]
            if any(id != under_tenant(tenant, id) for id in ids):
                return False
        return ("~" in task.id) == (self.parent is not None) == bool(ancestors)


class Wake(Struct, omit_defaults=True):
    """Look again at what this step waits for. With `due`, a timer, which stays in the queue until then."""

    step: str = ""
    due: datetime | None = None
    returned: Name | None = None
    """A worker that the task was taken from, and that turns out to live."""


class Cancel(Struct, omit_defaults=True, forbid_unknown_fields=True):
    cancel: str
    """The id of the task that ends, with all beneath it."""
    reason: str | None = None


class Binding(Struct):
    """Ties an id that a caller chose to what was first submitted under it."""

    agent: str
    digest: str


class SteeringClaim(Struct):
    """A task that may have taken a steering message."""

    task_id: str


Stage = Literal["asks", "waits", "works", "left", "ended"]


class Ticket(Struct, omit_defaults=True):
    """What a task wants of its agent's limits. One that `waits` is woken when it gets a place."""

    task_id: Name
    stage: Stage
    stamp: Seq = 0
    """The newest entry of its journal. A ticket with a lower one than the last is from a worker that was replaced."""
    tenant: Annotated[str, Meta(pattern="^[0-9a-f]{0,16}$")] = ""
    """Its mark."""
    priority: Priority = "normal"
    begins: bool = False
    """The task has done no work yet."""
    order: Seq = 0
    """The queue message that brought it."""
    began_at: float | None = None
    """With `works`: when it began, in Unix seconds by the server's clock."""


class LineSnapshot(Struct):
    """What an agent's line came to with the message `up_to`."""

    up_to: Seq
    placed: list[Ticket]
    waiting: list[Ticket]
    begun: dict[str, list[float]]
    """When tasks have lately begun, by their tenant's mark."""


class LineEntry(Struct, omit_defaults=True):
    tickets: list[Ticket] = []
    places: list[Name] = []
    """The tasks that get one."""
    snapshot: LineSnapshot | None = None


class Held(Struct, omit_defaults=True):
    """A limit holds a task back."""

    reason: str
    begins: bool = False


class Summary(Struct, omit_defaults=True):
    """What a long journal comes to with this entry, and where a reader finds the rest."""

    updated_at: datetime
    usage: Usage
    artifacts: Seq = 0
    """The newest earlier entry that adds or withdraws one. Its own summary leads further back."""
    requests: Seq = 0
    """The open requests are all in this entry or after it."""
    round: Seq = 0
    """So is the newest `task.continued`."""
    blocked: str | None = None
    canceling: Cancel | None = None
    held: Held | None = None
    admitted_at: datetime | None = None


class JournalEntry(Struct, tag_field="format", tag=1, omit_defaults=True):
    """One append to a journal."""

    state: TaskState
    events: list[RunEvent]
    replica: Name
    holder: Seq = 0
    """The queue message that the task runs under; 0 while nobody runs it."""
    done: list[int] = []
    """Queue messages that have done their work, and must never start the task again."""
    parked: bool = False
    """The task knows of every child that has ended, and any other will store a wake-up."""
    summary: Summary | None = None


class Charge(Struct):
    """One entry of a tree's ledger."""

    key: str
    scopes: list[str]
    usage: Usage


class Outcome(Struct, omit_defaults=True):
    """What has become of a task since it was submitted."""

    state: TaskState
    updated_at: datetime
    usage: Usage
    artifacts: list[Artifact] = []
    messages: list[Message] = []
    metadata: dict[str, Any] = {}
    failure: Failure | None = None
    may_have_happened: list[PossibleEffect] = []
    cleanup_failure: str | None = None

    def applied(self, task: Task, agent: str) -> Task:
        effects = self.may_have_happened
        names = ", ".join(dict.fromkeys(repr(each.name) for each in effects)) if effects else None
        notes = [f"Cut short, and may have happened: {names}."] if names else []
        notes += [f"Its clean-up did not finish. {self.cleanup_failure}"] if self.cleanup_failure else []
        return structs.replace(
            task,
            agent=agent,
            state=self.state,
            updated_at=self.updated_at,
            usage=self.usage,
            artifacts=task.artifacts + self.artifacts,
            messages=task.messages + self.messages,
            metadata=task.metadata | self.metadata,
            failure=self.failure,
            may_have_happened=effects,
            status_message=" ".join(notes) or None,
        )


class Notice(Struct, omit_defaults=True):
    """A word to one process, which is never stored and never the only way to find out."""

    task_id: str
    outcome: Outcome | None = None
    """For a caller, the task's own. For a worker, that of the child which `step` waits for."""
    step: str | None = None
    message: Seq | None = None
    """A queue message for the task that reached another replica."""


class Heartbeat(Struct, omit_defaults=True):
    """A worker's sign of life, which holds for `lease` seconds."""

    lease: float
    agents: dict[str, str]
    """The digest of each card that it serves."""
    held: dict[str, int] | None = None
    """How many queue messages it holds for each agent that has any. A worker of release 0.1.0 does not say."""
    tools: dict[str, list[str]] = {}
    """The names of an agent's tools, while the registry has another card for it."""
    lacks_room: bool = False
    """It has lately put tasks back, since the store is nearly full."""
