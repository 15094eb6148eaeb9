"""The payload of every event type. `make contract` writes `schemas/events.json` from this."""

from datetime import datetime
from typing import Any, Literal

from protolink_bus.data.content import Artifact, Message
from protolink_bus.data.failure import Failure
from protolink_bus.data.requests import Answer, ApprovalRequest, PossibleEffect, Question, UnknownOutcome
from protolink_bus.data.task import Task, TaskState
from protolink_bus.data.wire import Submission
from protolink_bus.llm import Reply

Kind = Literal["tool.call", "agent.call", "step"]

EVENTS = {}


def event(type, about, **fields):
    """A field is its type, or (type, default) if it may be left out."""
    EVENTS[type] = (
        about,
        [(name, *kind) if isinstance(kind, tuple) else (name, kind) for name, kind in fields.items()],
    )


def optional(kind):
    return kind | None, None


given = {"same_round": optional(bool), "after_callbacks": optional(int), "interrupted": optional(bool)}
ended = {"name": str, "reused": optional(bool), "screened": optional(bool), "start": optional(dict[str, Any]), **given}
answered = {"answer": Answer, "stored_at": optional(datetime)}
failed = {**ended, "failure": Failure}
flow = {"path": list[str], "instant": bool}
node = {"name": str, **flow}
budget = {"limit": str, "maximum": float, "used": float, "budget_of": str, "instant": bool}

event(
    "task.status",
    "The task's state changed. The first event has `submission`, and the last is `final`.",
    state=TaskState,
    submission=optional(Submission),
    message=optional(int),
    replica=optional(str),
    version=optional(str),
    engine=optional(int),
    request_id=optional(str),
    failure=optional(Failure),
    may_have_happened=optional(list[PossibleEffect]),
    cleanup_failure=optional(str),
    messages=optional(list[Message]),
    metadata=optional(dict[str, Any]),
)
event(
    "task.resumed",
    "A worker took the task up again.",
    reason=Literal["crash", "wake"],
    replica=str,
    version=str,
    engine=optional(int),
)
event(
    "task.continued",
    "The code starts again on this `task`, and replays start here. A call of what is `unsettled` needs approval.",
    round=int,
    task=Task,
    retries=optional(bool),
    may_have_happened=optional(list[PossibleEffect]),
    unsettled=optional(list[str]),
)
event("conversation.handed_off", "The conversation passes to another agent.", by=str, to=str, instant=bool)
event(
    "conversation.steered",
    "The turn has taken in the steering task `task_id`, which will end with its answer.",
    task_id=str,
    message=int,
    task=Task,
    instant=bool,
    reused=optional(bool),
)
event("worker.returned", "A worker that the task was taken from lives, so that was no crash.", replica=str)
event("journal.long", "A replay has this much to read: use `run.continue_as_new`.", events=int, bytes=int)
event("task.blocked", "The task cannot go on for now, and will be tried again.", reason=str, version=optional(str))
event(
    "task.held",
    "A limit holds the task back. If it `begins`, it has done no work yet.",
    reason=str,
    begins=bool,
)
event("task.admitted", "The task that was held back has its place.")
event("task.canceling", "Its worker has taken a cancel in. Only clean-up follows.", reason=optional(str))
event("task.progress", "A word from `run.progress`. Its details are further fields.", message=str, instant=bool)
event(
    "task.artifact",
    "The task made something. The kind `result` is its answer.",
    artifact=Artifact,
    instant=optional(bool),
)

event(
    "artifact.withdrawn",
    "The attempt that made this artifact does not count. One with the same id may follow in its place.",
    artifact_id=str,
    step=str,
)

event(
    "action.requested",
    "A tool call, delegation or step was asked for. Policy, approval and budget come next.",
    kind=Kind,
    name=str,
    payload=dict[str, Any],
    capabilities=optional(list[str]),
)
event(
    "action.edited",
    "An approver's `changes` to a tool call are valid, and `payload` takes the place of the requested one.",
    payload=dict[str, Any],
    changes=dict[str, Any],
    request_id=str,
    approved=bool,
)
event("action.repeating", "The action is the same call as this `step`, which was given up on.", step=str)
event(
    "action.started",
    "Stored before the action begins. A delegation has `child_id`, and a hand-off also `answers`.",
    kind=Kind,
    name=str,
    idempotent=bool,
    attempt=str,
    child_id=optional(str),
    answers=optional(bool),
)
event(
    "action.retrying",
    "Attempt number `attempt` failed, and the next is `due`. `attempt_id` is the `attempt` of its `action.started`.",
    name=str,
    attempt=int,
    attempt_id=str,
    failure=Failure,
    due=datetime,
    waited=float,
)
event(
    "middleware.applied",
    "Hooks changed a value of this step, or one `raised`. For `before_tool`: the `args` that they set, and `removed`.",
    hook=Literal["before_model", "after_model", "before_tool", "after_tool"],
    name=str,
    by=list[str],
    raised=optional(bool),
    args=optional(dict[str, Any]),
    removed=optional(list[str]),
)
event(
    "action.completed",
    "The action's result. A delegation's is an `Outcome`, in any state. Only the worker's own code reads `typed`.",
    **ended,
    result=Any,
    typed=optional(list[Any]),
)
event("action.failed", "The action, or any other step but a model call, raised.", **failed)
event("action.denied", "A policy or a person did not let the action run.", **failed)
event(
    "action.canceled",
    "A step of any kind was cut short by a cancel or by its task's end. If it had begun, it may have had its effect.",
    name=optional(str),
    never_began=optional(bool),
    in_cleanup=optional(str),
    usage=optional(dict[str, int]),
    failure=optional(Failure),
    **given,
)

event("context.prepared", "What the model is told before its first call.", **ended, result=dict[str, Any])
event(
    "llm.call.started",
    "A model call began. `price` has `currency` and, per million tokens, `input`, `output`, `cached?`, `cache_write?`.",
    provider=str,
    model=str,
    backup=optional(bool),
    metrics=optional(bool),
    price=optional(dict[str, float | str]),
)
event(
    "llm.stream",
    "Tokens, live only. `attempt` is the `sequence` of their `llm.call.started`; `offset` counts code points.",
    text=str,
    offset=int,
    attempt=int,
)
event("llm.call.completed", "The model's whole reply, with the tokens that it cost.", **ended, result=Reply)
event(
    "llm.call.failed",
    "A model call failed. A retry is a new step. `usage`, here and in `action.canceled`, has its tokens so far.",
    **failed,
    usage=optional(dict[str, int]),
)

event("step.started", "The function of `run.record` began.", name=str)
event("step.completed", "A step with no side effect ended: a question, a look-up, a turn's wait.", **ended, result=Any)
event("step.recorded", "A value that a resume must see again, such as `run.now()`.", result=Any, instant=bool)
event(
    "replay.noted",
    "What a replay needs beside the steps: asyncio's timers, the ends of threads, and the place of a cancel.",
    series=optional(dict[str, str]),
    set=optional(list[list[str | int]]),
    fired=optional(list[list[str | int | None]]),
)
event("timer.started", "The task sleeps until `due`.", name=str, due=datetime)
event("timer.fired", "The sleep is over.", **ended, result=None)

event("approval.required", "An action waits for a person's approval.", request=ApprovalRequest)
event("approval.escalated", "Nobody has answered, and it is now this group's.", request_id=str, group=str)
event("approval.decided", "It was approved, edited or denied, or it expired.", **answered)
event("question.asked", "The task waits for a reply.", request=Question)
event("question.answered", "The reply came, or the question expired.", **answered)
event("outcome.unknown", "An action was cut short, and waits to be settled.", request=UnknownOutcome)
event("outcome.settled", "It is to run again, has a result, or has failed.", **answered)
event("request.withdrawn", "An open request needs no answer any more.", request_id=str)

event(
    "workflow.node.started",
    "A flow came to a step. `path` leads there through the flows around it. With `last`, its output is the result.",
    **node,
    last=optional(bool),
)
event("workflow.node.completed", "The step gave its output.", **node)
event("workflow.node.retrying", "An attempt failed, and another follows.", **node, attempt=int, error=str)
event("workflow.node.failed", "The step's last attempt failed.", **node, error=str)
event("workflow.node.canceled", "The step was cut short.", **node)
event(
    "workflow.routed",
    "A router chose. With `default`, it was given no known route, or those in `named`.",
    **flow,
    route_key=str,
    reason=(Any, None),
    confidence=(Any, None),
    default=optional(bool),
    named=optional(list[str]),
)
event("workflow.blocked", "A flow has no way on, and fails.", **flow, reason=str)
event(
    "workflow.progress",
    "A map began, or one of its `total` items ended. Those that are `done` have not `failed`.",
    **flow,
    done=int,
    failed=int,
    total=int,
)

event("budget.warning", "80% of a limit is spent. `budget_of` is the task that set it.", **budget)
event("budget.exceeded", "A limit refused a step.", **budget)
