"""The one container that is sent to an agent and comes back."""

from datetime import datetime
from enum import StrEnum
from typing import Any, Literal, Self, TypedDict, Unpack, get_origin

from msgspec import Struct, field, structs

from protolink_bus.data.content import Artifact, Message, Part
from protolink_bus.data.context import Budget, RunContext, Usage, smaller_budget
from protolink_bus.data.failure import Failure
from protolink_bus.data.ids import new_id, now
from protolink_bus.data.requests import InboxRequest, PossibleEffect
from protolink_bus.data.values import as_text
from protolink_bus.errors import InputRequiredError, TaskFailedError, UsageError, suggest


class TaskState(StrEnum):
    """Where a task is in its life. `completed`, `failed`, `canceled` and `rejected` are final."""

    SUBMITTED = "submitted"
    WORKING = "working"
    INPUT_REQUIRED = "input-required"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELED = "canceled"
    REJECTED = "rejected"

    def __repr__(self) -> str:
        return repr(self.value)

    @property
    def ended(self) -> bool:
        return self in _ENDED


_ENDED = frozenset({TaskState.COMPLETED, TaskState.FAILED, TaskState.CANCELED, TaskState.REJECTED})


def check_state(state: str | None) -> None:
    if state is not None and state not in list(TaskState):
        raise UsageError(f"There is no state {state!r}.{suggest(state, map(str, TaskState))}")


class TaskOptions(TypedDict, total=False):
    """The keywords of `Task.create`."""

    id: str
    session_id: str | None
    budget: Budget | None
    context: RunContext | None
    metadata: dict[str, Any] | None


class Task(Struct, omit_defaults=True, repr_omit_defaults=True, kw_only=True, dict=True):
    """One request to one agent, with its state and, once it has ended, its result or error."""

    id: str = ""
    """Generated if left out. The same id submitted again is the same task."""
    messages: list[Message] = []
    artifacts: list[Artifact] = []
    metadata: dict[str, Any] = {}
    flow_state: dict[str, Any] = {}
    context: RunContext | None = None
    created_at: datetime = field(default_factory=now)

    # The runtime fills in the rest.
    state: TaskState = TaskState.SUBMITTED
    agent: str | None = None
    updated_at: datetime | None = None
    status_message: str | None = None
    """Why it is not moving, such as that no worker is up."""
    failure: Failure | None = None
    requests: list[InboxRequest] = []
    """What it or a descendant needs from a person."""
    may_have_happened: list[PossibleEffect] = []
    """Its own effects that were cut short, and that nobody will settle, since it has ended."""
    usage: Usage | None = None
    """Its own, without its descendants'."""

    def __post_init__(self) -> None:
        if not self.id:
            self.id = self.__dict__["unused_id"] = new_id()

    @classmethod
    def create(
        cls,
        message: Message | str,
        *,
        id: str = "",
        session_id: str | None = None,
        budget: Budget | None = None,
        context: RunContext | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> Self:
        """A task with one message. A string becomes a message from the user."""
        if session_id not in (None, ""):
            context = structs.replace(context or RunContext(), session_id=session_id)
        if budget is not None:
            context = context or RunContext()
            context = structs.replace(context, budget=smaller_budget(context.budget, budget))
        message = message if isinstance(message, Message) else Message.user(message)
        return cls(id=id, messages=[message], context=context, metadata=metadata or {})

    @classmethod
    def create_infer(
        cls, prompt: str, *, user: str | None = None, output_schema: Any = None, **options: Unpack[TaskOptions]
    ) -> Self:
        """A prompt for a model. `output_schema` is JSON Schema or a type; the options are `create`'s."""
        if isinstance(output_schema, type) or get_origin(output_schema):
            from pydantic import TypeAdapter

            output_schema = TypeAdapter(output_schema).json_schema()
        return cls.create(Message("user", [Part.infer(prompt, user=user, output_schema=output_schema)]), **options)

    @classmethod
    def create_tool_call(
        cls,
        tool_name: str,
        args: dict[str, Any] | None = None,
        call_id: str | None = None,
        **options: Unpack[TaskOptions],
    ) -> Self:
        """A call of one tool, with no model in between. The options are `create`'s."""
        return cls.create(Message("user", [Part.tool_call(tool_name, args, call_id)]), **options)

    @property
    def result(self) -> Any:
        """A completed task's answer; otherwise None."""
        if self.state is TaskState.COMPLETED:
            for artifact in reversed(self.artifacts):
                if artifact.kind == "result" and artifact.parts:
                    return artifact.parts[-1].content
        return None

    @property
    def error(self) -> str | None:
        return None if self.failure is None else str(self.failure)

    @property
    def prompt(self) -> str:
        """The newest message as text, without its files."""
        parts = self.messages[-1].parts if self.messages else []
        return "\n\n".join(as_text(part.content) for part in parts if part.type not in ("file", "uri"))

    def get_last_part_content(self) -> Any:
        """The content of the last part of the newest message or artifact."""
        if self.state is TaskState.COMPLETED:
            return self.result
        newest = [items[-1] for items in (self.artifacts, self.messages) if items and items[-1].parts]
        return max(newest, key=lambda item: item.timestamp).parts[-1].content if newest else None

    def raise_for_state(self) -> Self:
        """Raise, and say why, unless the task has completed."""
        if self.state is TaskState.COMPLETED:
            return self
        if self.requests:
            wanted = ", ".join(f"{each.kind} {each.id}" for each in self.requests[:5])
            raise InputRequiredError(f"Task {self.id} on {self.agent!r} waits for a person: {wanted}.", self.id)
        why = self.error or self.status_message or "it has not ended"
        cause = self.failure.code if self.failure else None
        raise TaskFailedError(f"The task on {self.agent!r} is {self.state}: {why}", self.id, self.state, cause)

    def identity(self) -> list[Any]:
        """What is asked, without generated ids and times."""
        messages = [(each.role, each.parts) for each in self.messages]
        return [messages, [(each.kind, each.name, each.parts) for each in self.artifacts], self.metadata]

    def _open_conversation(self) -> None:
        """Vouch that it is the first turn: its `session_id` ends in its generated id, which nobody has seen."""
        self.__dict__["opens"] = True

    @property
    def _opens_conversation(self) -> bool:
        return "opens" in self.__dict__

    def _take_unused_id(self) -> bool:
        """True once for a generated id, which nobody else can have submitted."""
        return bool(self.__dict__.pop("unused_id", None) == self.id)


class TaskSummary(Struct, omit_defaults=True):
    """A row of a task list."""

    id: str
    agent: str
    state: TaskState
    title: str
    created_at: datetime
    updated_at: datetime
    context: RunContext
    cursor: str
    """Pass it as `before` for the next page."""
    waiting: Literal["held", "delayed"] | None = None
    """Whether a limit holds it back, or it is not yet due."""
    due: datetime | None = None
    """When a delayed task joins its queue."""
