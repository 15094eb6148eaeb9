"""What a flow hands to a member, and what it gets back."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from itertools import chain
from typing import Any, Self

from msgspec import Struct, structs

from protolink_bus.data.content import Artifact, Message, Part
from protolink_bus.data.task import Task, TaskState
from protolink_bus.data.values import as_text, to_json
from protolink_bus.errors import FlowError
from protolink_bus.flows.chat import Chat
from protolink_bus.functions import call_function
from protolink_bus.run.run import Run

FOR_A_PERSON = "Your output is the flow's final answer, and a person will read it. Make it complete and clear."
OUTPUT_OF = "output_of"
"""In the metadata of a message or an artifact that carries a step's output: that step's label."""
SAID_BY = "said_by"
"""In the metadata of a member's own message: its step's label."""
GIVEN = "given"
"""In the `flow_state` that a function sees: the parts that the step before it read."""
DECISIONS = "route_decisions"
"""In the metadata of a flow's task: the routes that it took."""


class Output(Struct, frozen=True):
    source: str
    parts: list[Part]
    given: list[Part] = []
    """What its step read, so that a router can tell a quotation from a decision."""
    returned: tuple[Any, Any] | None = None
    """A function's record and return annotation, from which the next function gets the value itself."""

    @property
    def value(self) -> Any:
        return self.parts[-1].content if self.parts else None

    def message(self) -> Message:
        parts = [Part.of(each.content) if each.type == "infer_output" else each for each in self.parts]
        return Message("user", parts, metadata={OUTPUT_OF: self.source})


class Trail:
    """All that members have produced, in order and once each. A branch has its own until it is merged."""

    def __init__(self, before: "Trail | None" = None) -> None:
        self._before = before
        self.messages: dict[str, Message] = {}
        self.artifacts: dict[str, Artifact] = {}
        self.decisions: list[dict[str, Any]] = []

    def add(self, source: str, artifacts: Iterable[Artifact], messages: Iterable[Message] = ()) -> None:
        for message in messages:
            marked = {SAID_BY: source} | message.metadata
            self.messages.setdefault(message.id, structs.replace(message, metadata=marked))
        for each in artifacts:
            if each.kind == "result":  # of a member, not of the flow
                marked = each.metadata | {OUTPUT_OF: source}
                each = structs.replace(each, kind="output", name=each.name or source, metadata=marked)
            self.artifacts.setdefault(each.id, each)

    def merge(self, branch: "Trail") -> None:
        self.add("", branch.artifacts.values(), branch.messages.values())
        self.decisions += branch.decisions

    def so_far(self) -> Iterable[Artifact]:
        return chain(self._before.so_far(), self.artifacts.values()) if self._before else self.artifacts.values()


class Visit(Struct, frozen=True):
    """One member's turn."""

    run: Run
    request: Task
    previous: Output | None
    trail: Trail
    guidance: str | None
    """What the member is told of whoever reads its output. None where that is switched off."""
    schema: dict[str, Any] | None = None
    """What the caller asked of the flow's result, for as long as this member's output will be that."""
    path: tuple[str, ...] = ()
    last: bool = False
    """Whether this member's output will be the task's result, so that its tokens may be shown as that."""
    remembers: bool = False
    """Whether an agent here sees what it was asked in this place before, in the flow's conversation."""
    chat: Chat | None = None
    is_routed: bool = False
    """A router has chosen this member, so it may have missed turns of that conversation."""

    @classmethod
    def first(cls, task: Task, run: Run) -> Self:
        """A flow that is called as a step of another carries on from where that one is."""
        messages, previous, state = task.messages, None, dict(task.flow_state)
        guidance = as_text(state.pop("prompt", None) or FOR_A_PERSON)
        schemas = [each.metadata.get("output_schema") for message in messages[-1:] for each in message.parts]
        if schema := next(filter(None, schemas), None):
            messages = with_schema(messages, None)
        if messages and (source := messages[-1].metadata.get(OUTPUT_OF)):
            messages, previous = messages[:-1], Output(as_text(source), messages[-1].parts)
        metadata = {name: value for name, value in task.metadata.items() if name != DECISIONS}
        request = structs.replace(task, messages=messages, flow_state=state, metadata=metadata)
        return cls(run, request, previous, Trail(), guidance, schema)

    def replace(self, **changes: Any) -> Self:
        return structs.replace(self, **changes)

    def midway(self, guidance: str | None) -> Self:
        """For a member whose output is not the end."""
        return structs.replace(self, guidance=guidance, schema=None, last=False)

    @property
    def input(self) -> list[Part]:
        """The previous output or, for a first step, the request."""
        if self.previous:
            return self.previous.parts
        return self.request.messages[-1].parts if self.request.messages else []

    @property
    def value(self) -> Any:
        return self.input[-1].content if self.input else None

    def task(self) -> Task:
        """For an agent: the request and the previous output, and nothing older, so that no task grows with the flow."""
        request = self.request
        messages = [*request.messages, self.previous.message()] if self.previous else request.messages
        return Task(
            messages=with_schema(messages, self.schema) if self.schema else messages,
            artifacts=request.artifacts,
            metadata=request.metadata,
            flow_state=request.flow_state | ({"prompt": self.guidance} if self.guidance else {}),
        )

    def snapshot(self) -> Task:
        """For a function, which is near at hand: the flow's task as it stands, with the previous output as result."""
        # A copy, since whatever the function changed would be missing on a resume.
        task = structs.replace(deepcopy(self.task()), id=self.request.id, context=self.request.context)
        task.artifacts += self.trail.so_far()
        if self.previous:
            task.artifacts.append(Artifact(task.messages[-1].parts, name=self.previous.source))
            task.state, task.flow_state[GIVEN] = TaskState.COMPLETED, deepcopy(self.previous.given)
        return task

    async def decide(self, name: str, function: Callable[[Task], Any]) -> Any:
        """Ask a user's function which way to go. It is recorded, so a resume goes the same way."""

        async def ask() -> Any:
            return await call_function(function, self.snapshot())

        return await self.run.step(name, ask, idempotent=True)

    def emit(self, type: str, **payload: Any) -> None:
        self.run._emit(type, None, lambda: to_json({"path": self.path, **payload}, "A flow's event"))

    def blocked(self, reason: str) -> FlowError:
        self.emit("workflow.blocked", reason=reason)
        return FlowError(reason)


def with_schema(messages: list[Message], schema: dict[str, Any] | None) -> list[Message]:
    """The messages, with the newest asking for this output schema, or for none."""
    parts = [structs.replace(each, metadata={**each.metadata, "output_schema": schema}) for each in messages[-1].parts]
    if schema is None:
        for part in parts:
            del part.metadata["output_schema"]
    return [*messages[:-1], structs.replace(messages[-1], parts=parts)]
