"""Side effects before they run, what a task asks of a person, and the answers."""

from datetime import datetime
from hashlib import sha256
from typing import Any, Literal, Self

from msgspec import Struct, field, structs

from protolink_bus.data.content import Artifact
from protolink_bus.data.failure import Failure
from protolink_bus.data.ids import now
from protolink_bus.data.values import canonical


class RunAction(Struct, omit_defaults=True, repr_omit_defaults=True):
    """A side effect that is about to happen."""

    kind: Literal["tool.call", "agent.call", "step"]
    name: str
    payload: dict[str, Any]
    """A tool's arguments, a delegation's request, or a step's arguments."""
    capabilities: tuple[str, ...] = ()
    artifacts: list[Artifact] = []
    """Previews, for an approver."""

    @property
    def digest(self) -> str:
        return sha256(canonical([self.kind, self.name, self.payload])).hexdigest()


class _Request(Struct, tag_field="kind", omit_defaults=True, repr_omit_defaults=True, kw_only=True):
    id: str
    task_id: str
    agent: str
    digest: str
    """Of what is asked. An answer must quote it."""
    created_at: datetime = field(default_factory=now)
    expires_at: datetime | None = None
    tenant: str | None = None
    """Its task's. The inbox fills it in, and events do not have it."""

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class Escalation(Struct):
    """From this time on, the request is this group's."""

    group: str
    at: datetime


class ApprovalRequest(_Request, tag="approval", kw_only=True):
    """An action that waits for a person to approve or deny it."""

    action: RunAction
    reason: str | None = None
    """Why it is asked, if not only because a policy says so."""
    input_schema: dict[str, Any] | None = None
    """The tool's, if an approver may edit the arguments."""
    follows: str | None = None
    """The request that this one asks again, since it was answered with an edit that could not simply run."""
    group: str | None = None
    """Who is asked. In the journal that is the first group, and in the inbox the one whose turn it is."""
    escalations: list[Escalation] = []
    """The groups that come after it."""

    def at(self, time: datetime) -> Self:
        """As it stands at that time."""
        past = [each for each in self.escalations if each.at <= time]
        return structs.replace(self, group=past[-1].group, escalations=self.escalations[len(past) :]) if past else self

    @property
    def previews(self) -> list[Artifact]:
        return self.action.artifacts


class Question(_Request, tag="question", kw_only=True):
    """A question from a task, which waits for `client.reply`."""

    prompt: str
    output_schema: dict[str, Any] | None = None
    """What the reply must fit."""
    follows: str | None = None
    """The request that this one asks again, since its answer could not be used."""
    reason: str | None = None
    """What was wrong with that answer."""


class UnknownOutcome(_Request, tag="outcome", kw_only=True):
    """An action was cut short, and nobody knows whether its effect happened."""

    action: RunAction
    idempotency_key: str


class PossibleEffect(Struct):
    """An effect that had begun, and had no result when its task ended."""

    kind: Literal["tool.call", "step"]
    name: str
    step: str
    idempotency_key: str


InboxRequest = ApprovalRequest | Question | UnknownOutcome


class ApprovalDecision(Struct, omit_defaults=True):
    """What an approval handler may return, if a bool does not say enough."""

    approved: bool
    reason: str | None = None
    decided_by: str | None = None
    args: dict[str, Any] | None = None
    """With `approved`, the tool's arguments to change."""


class Edit(Struct):
    """A tool call's arguments after an approver has changed them."""

    payload: dict[str, Any]
    """All of them, validated. They take the place of those that were requested."""
    changes: dict[str, Any]
    """What approvers have given."""
    request_id: str
    approved: bool
    """If not, the call is judged like a new one."""


# An edit is a verdict of its own, so that nothing which knows only "approve" can take it for one.
Verdict = Literal["approve", "edit", "deny", "reply", "retry", "result", "fail", "expire"]
VERDICTS: dict[str, tuple[Verdict, ...]] = {
    "approval": ("approve", "edit", "deny"),
    "question": ("reply",),
    "outcome": ("retry", "result", "fail"),
}


class Answer(Struct, omit_defaults=True, forbid_unknown_fields=True):
    request_id: str
    digest: str
    verdict: Verdict
    value: Any = None
    reason: str | None = None
    decided_by: str | None = None
    decided_at: datetime = field(default_factory=now)
    failure: Failure | None = None
    """With "fail", from a replaced worker: what the action raised there."""
    typed: list[Any] | None = None
    """What Python needs beside `value`, for a result from `reconcile` or from a replaced worker."""
    screened: bool = False
    """From a worker: `after_tool` has seen this result."""

    def fits(self, request: InboxRequest) -> bool:
        return (self.request_id, self.digest) == (request.id, request.digest) and self.verdict in VERDICTS[request.kind]
