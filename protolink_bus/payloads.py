"""A class for the payload of each event type. `make contract` writes this from `subjects/payloads.py`."""

from datetime import datetime
from typing import Any, Literal

import msgspec

from protolink_bus.data.content import Artifact, Message
from protolink_bus.data.events import RunEvent
from protolink_bus.data.failure import Failure
from protolink_bus.data.requests import Answer, ApprovalRequest, PossibleEffect, Question, UnknownOutcome
from protolink_bus.data.task import Task, TaskState
from protolink_bus.data.wire import Submission
from protolink_bus.llm.chat import Reply


class TaskStatus(msgspec.Struct, kw_only=True):
    """The task's state changed. The first event has `submission`, and the last is `final`."""

    state: TaskState
    submission: Submission | None = None
    message: int | None = None
    replica: str | None = None
    version: str | None = None
    engine: int | None = None
    request_id: str | None = None
    failure: Failure | None = None
    may_have_happened: list[PossibleEffect] | None = None
    cleanup_failure: str | None = None
    messages: list[Message] | None = None
    metadata: dict[str, Any] | None = None


class TaskResumed(msgspec.Struct, kw_only=True):
    """A worker took the task up again."""

    reason: Literal["crash", "wake"]
    replica: str
    version: str
    engine: int | None = None


class TaskContinued(msgspec.Struct, kw_only=True):
    """The code starts again on this `task`, and replays start here. A call of what is `unsettled` needs approval."""

    round: int
    task: Task
    retries: bool | None = None
    may_have_happened: list[PossibleEffect] | None = None
    unsettled: list[str] | None = None


class ConversationHandedOff(msgspec.Struct, kw_only=True):
    """The conversation passes to another agent."""

    by: str
    to: str
    instant: bool


class ConversationSteered(msgspec.Struct, kw_only=True):
    """The turn has taken in the steering task `task_id`, which will end with its answer."""

    task_id: str
    message: int
    task: Task
    instant: bool
    reused: bool | None = None


class WorkerReturned(msgspec.Struct, kw_only=True):
    """A worker that the task was taken from lives, so that was no crash."""

    replica: str


class JournalLong(msgspec.Struct, kw_only=True):
    """A replay has this much to read: use `run.continue_as_new`."""

    events: int
    bytes: int


class TaskBlocked(msgspec.Struct, kw_only=True):
    """The task cannot go on for now, and will be tried again."""

    reason: str
    version: str | None = None


class TaskHeld(msgspec.Struct, kw_only=True):
    """A limit holds the task back. If it `begins`, it has done no work yet."""

    reason: str
    begins: bool


class TaskAdmitted(msgspec.Struct, kw_only=True):
    """The task that was held back has its place."""


class TaskCanceling(msgspec.Struct, kw_only=True):
    """Its worker has taken a cancel in. Only clean-up follows."""

    reason: str | None = None


class TaskProgress(msgspec.Struct, kw_only=True):
    """A word from `run.progress`. Its details are further fields."""

    message: str
    instant: bool


class TaskArtifact(msgspec.Struct, kw_only=True):
    """The task made something. The kind `result` is its answer."""

    artifact: Artifact
    instant: bool | None = None


class ArtifactWithdrawn(msgspec.Struct, kw_only=True):
    """The attempt that made this artifact does not count. One with the same id may follow in its place."""

    artifact_id: str
    step: str


class ActionRequested(msgspec.Struct, kw_only=True):
    """A tool call, delegation or step was asked for. Policy, approval and budget come next."""

    kind: Literal["tool.call", "agent.call", "step"]
    name: str
    payload: dict[str, Any]
    capabilities: list[str] | None = None


class ActionEdited(msgspec.Struct, kw_only=True):
    """An approver's `changes` to a tool call are valid, and `payload` takes the place of the requested one."""

    payload: dict[str, Any]
    changes: dict[str, Any]
    request_id: str
    approved: bool


class ActionRepeating(msgspec.Struct, kw_only=True):
    """The action is the same call as this `step`, which was given up on."""

    step: str


class ActionStarted(msgspec.Struct, kw_only=True):
    """Stored before the action begins. A delegation has `child_id`, and a hand-off also `answers`."""

    kind: Literal["tool.call", "agent.call", "step"]
    name: str
    idempotent: bool
    attempt: str
    child_id: str | None = None
    answers: bool | None = None


class ActionRetrying(msgspec.Struct, kw_only=True):
    """Attempt number `attempt` failed, and the next is `due`. `attempt_id` is the `attempt` of its `action.started`."""

    name: str
    attempt: int
    attempt_id: str
    failure: Failure
    due: datetime
    waited: float


class MiddlewareApplied(msgspec.Struct, kw_only=True):
    """Hooks changed a value of this step, or one `raised`. For `before_tool`: the `args` that they set, and `removed`."""

    hook: Literal["before_model", "after_model", "before_tool", "after_tool"]
    name: str
    by: list[str]
    raised: bool | None = None
    args: dict[str, Any] | None = None
    removed: list[str] | None = None


class ActionCompleted(msgspec.Struct, kw_only=True):
    """The action's result. A delegation's is an `Outcome`, in any state. Only the worker's own code reads `typed`."""

    name: str
    reused: bool | None = None
    screened: bool | None = None
    start: dict[str, Any] | None = None
    same_round: bool | None = None
    after_callbacks: int | None = None
    interrupted: bool | None = None
    result: Any
    typed: list[Any] | None = None


class ActionFailed(msgspec.Struct, kw_only=True):
    """The action, or any other step but a model call, raised."""

    name: str
    reused: bool | None = None
    screened: bool | None = None
    start: dict[str, Any] | None = None
    same_round: bool | None = None
    after_callbacks: int | None = None
    interrupted: bool | None = None
    failure: Failure


class ActionDenied(msgspec.Struct, kw_only=True):
    """A policy or a person did not let the action run."""

    name: str
    reused: bool | None = None
    screened: bool | None = None
    start: dict[str, Any] | None = None
    same_round: bool | None = None
    after_callbacks: int | None = None
    interrupted: bool | None = None
    failure: Failure


class ActionCanceled(msgspec.Struct, kw_only=True):
    """A step of any kind was cut short by a cancel or by its task's end. If it had begun, it may have had its effect."""

    name: str | None = None
    never_began: bool | None = None
    in_cleanup: str | None = None
    usage: dict[str, int] | None = None
    failure: Failure | None = None
    same_round: bool | None = None
    after_callbacks: int | None = None
    interrupted: bool | None = None


class ContextPrepared(msgspec.Struct, kw_only=True):
    """What the model is told before its first call."""

    name: str
    reused: bool | None = None
    screened: bool | None = None
    start: dict[str, Any] | None = None
    same_round: bool | None = None
    after_callbacks: int | None = None
    interrupted: bool | None = None
    result: dict[str, Any]


class LLMCallStarted(msgspec.Struct, kw_only=True):
    """A model call began. `price` has `currency` and, per million tokens, `input`, `output`, `cached?`, `cache_write?`."""

    provider: str
    model: str
    backup: bool | None = None
    metrics: bool | None = None
    price: dict[str, float | str] | None = None


class LLMStream(msgspec.Struct, kw_only=True):
    """Tokens, live only. `attempt` is the `sequence` of their `llm.call.started`; `offset` counts code points."""

    text: str
    offset: int
    attempt: int


class LLMCallCompleted(msgspec.Struct, kw_only=True):
    """The model's whole reply, with the tokens that it cost."""

    name: str
    reused: bool | None = None
    screened: bool | None = None
    start: dict[str, Any] | None = None
    same_round: bool | None = None
    after_callbacks: int | None = None
    interrupted: bool | None = None
    result: Reply


class LLMCallFailed(msgspec.Struct, kw_only=True):
    """A model call failed. A retry is a new step. `usage`, here and in `action.canceled`, has its tokens so far."""

    name: str
    reused: bool | None = None
    screened: bool | None = None
    start: dict[str, Any] | None = None
    same_round: bool | None = None
    after_callbacks: int | None = None
    interrupted: bool | None = None
    failure: Failure
    usage: dict[str, int] | None = None


class StepStarted(msgspec.Struct, kw_only=True):
    """The function of `run.record` began."""

    name: str


class StepCompleted(msgspec.Struct, kw_only=True):
    """A step with no side effect ended: a question, a look-up, a turn's wait."""

    name: str
    reused: bool | None = None
    screened: bool | None = None
    start: dict[str, Any] | None = None
    same_round: bool | None = None
    after_callbacks: int | None = None
    interrupted: bool | None = None
    result: Any


class StepRecorded(msgspec.Struct, kw_only=True):
    """A value that a resume must see again, such as `run.now()`."""

    result: Any
    instant: bool


class ReplayNoted(msgspec.Struct, kw_only=True):
    """What a replay needs beside the steps: asyncio's timers, the ends of threads, and the place of a cancel."""

    series: dict[str, str] | None = None
    set: list[list[str | int]] | None = None
    fired: list[list[str | int | None]] | None = None


class TimerStarted(msgspec.Struct, kw_only=True):
    """The task sleeps until `due`."""

    name: str
    due: datetime


class TimerFired(msgspec.Struct, kw_only=True):
    """The sleep is over."""

    name: str
    reused: bool | None = None
    screened: bool | None = None
    start: dict[str, Any] | None = None
    same_round: bool | None = None
    after_callbacks: int | None = None
    interrupted: bool | None = None
    result: None


class ApprovalRequired(msgspec.Struct, kw_only=True):
    """An action waits for a person's approval."""

    request: ApprovalRequest


class ApprovalEscalated(msgspec.Struct, kw_only=True):
    """Nobody has answered, and it is now this group's."""

    request_id: str
    group: str


class ApprovalDecided(msgspec.Struct, kw_only=True):
    """It was approved, edited or denied, or it expired."""

    answer: Answer
    stored_at: datetime | None = None


class QuestionAsked(msgspec.Struct, kw_only=True):
    """The task waits for a reply."""

    request: Question


class QuestionAnswered(msgspec.Struct, kw_only=True):
    """The reply came, or the question expired."""

    answer: Answer
    stored_at: datetime | None = None


class OutcomeUnknown(msgspec.Struct, kw_only=True):
    """An action was cut short, and waits to be settled."""

    request: UnknownOutcome


class OutcomeSettled(msgspec.Struct, kw_only=True):
    """It is to run again, has a result, or has failed."""

    answer: Answer
    stored_at: datetime | None = None


class RequestWithdrawn(msgspec.Struct, kw_only=True):
    """An open request needs no answer any more."""

    request_id: str


class WorkflowNodeStarted(msgspec.Struct, kw_only=True):
    """A flow came to a step. `path` leads there through the flows around it. With `last`, its output is the result."""

    name: str
    path: list[str]
    instant: bool
    last: bool | None = None


class WorkflowNodeCompleted(msgspec.Struct, kw_only=True):
    """The step gave its output."""

    name: str
    path: list[str]
    instant: bool


class WorkflowNodeRetrying(msgspec.Struct, kw_only=True):
    """An attempt failed, and another follows."""

    name: str
    path: list[str]
    instant: bool
    attempt: int
    error: str


class WorkflowNodeFailed(msgspec.Struct, kw_only=True):
    """The step's last attempt failed."""

    name: str
    path: list[str]
    instant: bool
    error: str


class WorkflowNodeCanceled(msgspec.Struct, kw_only=True):
    """The step was cut short."""

    name: str
    path: list[str]
    instant: bool


class WorkflowRouted(msgspec.Struct, kw_only=True):
    """A router chose. With `default`, it was given no known route, or those in `named`."""

    path: list[str]
    instant: bool
    route_key: str
    reason: Any = None
    confidence: Any = None
    default: bool | None = None
    named: list[str] | None = None


class WorkflowBlocked(msgspec.Struct, kw_only=True):
    """A flow has no way on, and fails."""

    path: list[str]
    instant: bool
    reason: str


class WorkflowProgress(msgspec.Struct, kw_only=True):
    """A map began, or one of its `total` items ended. Those that are `done` have not `failed`."""

    path: list[str]
    instant: bool
    done: int
    failed: int
    total: int


class BudgetWarning(msgspec.Struct, kw_only=True):
    """80% of a limit is spent. `budget_of` is the task that set it."""

    limit: str
    maximum: float
    used: float
    budget_of: str
    instant: bool


class BudgetExceeded(msgspec.Struct, kw_only=True):
    """A limit refused a step."""

    limit: str
    maximum: float
    used: float
    budget_of: str
    instant: bool


Payload = (
    TaskStatus
    | TaskResumed
    | TaskContinued
    | ConversationHandedOff
    | ConversationSteered
    | WorkerReturned
    | JournalLong
    | TaskBlocked
    | TaskHeld
    | TaskAdmitted
    | TaskCanceling
    | TaskProgress
    | TaskArtifact
    | ArtifactWithdrawn
    | ActionRequested
    | ActionEdited
    | ActionRepeating
    | ActionStarted
    | ActionRetrying
    | MiddlewareApplied
    | ActionCompleted
    | ActionFailed
    | ActionDenied
    | ActionCanceled
    | ContextPrepared
    | LLMCallStarted
    | LLMStream
    | LLMCallCompleted
    | LLMCallFailed
    | StepStarted
    | StepCompleted
    | StepRecorded
    | ReplayNoted
    | TimerStarted
    | TimerFired
    | ApprovalRequired
    | ApprovalEscalated
    | ApprovalDecided
    | QuestionAsked
    | QuestionAnswered
    | OutcomeUnknown
    | OutcomeSettled
    | RequestWithdrawn
    | WorkflowNodeStarted
    | WorkflowNodeCompleted
    | WorkflowNodeRetrying
    | WorkflowNodeFailed
    | WorkflowNodeCanceled
    | WorkflowRouted
    | WorkflowBlocked
    | WorkflowProgress
    | BudgetWarning
    | BudgetExceeded
)
_BY_TYPE: dict[str, type[Payload]] = {
    "task.status": TaskStatus,
    "task.resumed": TaskResumed,
    "task.continued": TaskContinued,
    "conversation.handed_off": ConversationHandedOff,
    "conversation.steered": ConversationSteered,
    "worker.returned": WorkerReturned,
    "journal.long": JournalLong,
    "task.blocked": TaskBlocked,
    "task.held": TaskHeld,
    "task.admitted": TaskAdmitted,
    "task.canceling": TaskCanceling,
    "task.progress": TaskProgress,
    "task.artifact": TaskArtifact,
    "artifact.withdrawn": ArtifactWithdrawn,
    "action.requested": ActionRequested,
    "action.edited": ActionEdited,
    "action.repeating": ActionRepeating,
    "action.started": ActionStarted,
    "action.retrying": ActionRetrying,
    "middleware.applied": MiddlewareApplied,
    "action.completed": ActionCompleted,
    "action.failed": ActionFailed,
    "action.denied": ActionDenied,
    "action.canceled": ActionCanceled,
    "context.prepared": ContextPrepared,
    "llm.call.started": LLMCallStarted,
    "llm.stream": LLMStream,
    "llm.call.completed": LLMCallCompleted,
    "llm.call.failed": LLMCallFailed,
    "step.started": StepStarted,
    "step.completed": StepCompleted,
    "step.recorded": StepRecorded,
    "replay.noted": ReplayNoted,
    "timer.started": TimerStarted,
    "timer.fired": TimerFired,
    "approval.required": ApprovalRequired,
    "approval.escalated": ApprovalEscalated,
    "approval.decided": ApprovalDecided,
    "question.asked": QuestionAsked,
    "question.answered": QuestionAnswered,
    "outcome.unknown": OutcomeUnknown,
    "outcome.settled": OutcomeSettled,
    "request.withdrawn": RequestWithdrawn,
    "workflow.node.started": WorkflowNodeStarted,
    "workflow.node.completed": WorkflowNodeCompleted,
    "workflow.node.retrying": WorkflowNodeRetrying,
    "workflow.node.failed": WorkflowNodeFailed,
    "workflow.node.canceled": WorkflowNodeCanceled,
    "workflow.routed": WorkflowRouted,
    "workflow.blocked": WorkflowBlocked,
    "workflow.progress": WorkflowProgress,
    "budget.warning": BudgetWarning,
    "budget.exceeded": BudgetExceeded,
}


def payload_of(event: RunEvent) -> Payload | None:
    """The event's payload as the class of its type. None for a type that only a later release knows."""
    kind = _BY_TYPE.get(event.type)
    return None if kind is None else msgspec.json.decode(msgspec.json.encode(event.payload), type=kind)
