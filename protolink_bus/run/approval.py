"""An action's leave to run: the policy's and, if that asks for it, a person's, who may edit a tool's arguments."""

import inspect
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any

from msgspec.structs import replace

from protolink_bus.approvals import changes_to, decide
from protolink_bus.data.content import Artifact, Part
from protolink_bus.data.context import EFFECTS
from protolink_bus.data.failure import Failure
from protolink_bus.data.requests import Answer, ApprovalRequest, Escalation, RunAction
from protolink_bus.engine.branches import HANDLER, OpenStep, labelled
from protolink_bus.errors import DeniedError
from protolink_bus.mesh.inbox import request_id
from protolink_bus.options import as_timedelta
from protolink_bus.run import requests
from protolink_bus.run.edits import Editor
from protolink_bus.run.policy import RequireApproval, Ruling, as_effect, effect_of, strictest
from protolink_bus.run.task import RunningTask

Preview = Callable[[], Awaitable[Any]]


async def authorize(task: RunningTask, step: OpenStep, idempotent: bool, preview: Preview | None) -> None:
    """Raises `DeniedError`, or returns once `step.action` may run."""
    ruling, repeated = await _judge(task, step, step.action), _why_a_repeat(task, step, idempotent)
    if ruling == "allow" and not repeated and f"{step.key}/approval" not in task.history.steps:
        return  # once asked, a question stands
    await _Approval(task, step, preview, ruling, repeated).obtain()


async def _judge(task: RunningTask, step: OpenStep, action: RunAction) -> Ruling:
    if step.key == HANDLER:
        return "allow"
    rulings = [effect_of(limit.permissions, action) for limit in task.context.limits if limit.permissions]
    if policy := task.agent.policy:
        ruling = policy.evaluate(action, task.context)
        rulings.append(await ruling if inspect.isawaitable(ruling) else ruling)
        if as_effect(rulings[-1]) not in EFFECTS:
            raise DeniedError(f"The policy gave {rulings[-1]!r}, which is none of {', '.join(EFFECTS)}.")
    return strictest([*rulings, "require_approval"] if step.needs_approval else rulings)


class _Approval:
    """One request, and another for each edit that cannot run as it is."""

    def __init__(
        self, task: RunningTask, step: OpenStep, preview: Preview | None, ruling: Ruling, repeated: str | None
    ) -> None:
        self._task, self._step, self._preview, self._ruling, self._repeated = task, step, preview, ruling, repeated
        self._editor: Editor | None = step.editor
        self._number = requests.newest(task, f"{step.key}/approval")
        self._refusal: str | None = None
        """Why the answer to the request before this one could not be used."""

    def _key(self, back: int = 0) -> str:
        return requests.numbered(f"{self._step.key}/approval", self._number - back)

    async def obtain(self) -> None:
        task, step, action = self._task, self._step, self._step.action
        if self._ruling == "deny":
            requests.withdraw(task, self._key())
            needs = f" ({', '.join(action.capabilities)})" if action.capabilities else ", which declares no capability"
            raise DeniedError(f"The policy does not allow {action.name!r}{needs}.")
        while True:
            edit = task.edits.get(step.key)
            if edit and edit.request_id == request_id(task.history.task_id, self._key()):
                if edit.approved:
                    return
                self._number, self._refusal = self._number + 1, None
            answer = await requests.ask(task, step, self._key(), self._request)
            if answer.verdict == "expire":
                raise DeniedError(f"Nobody approved {action.name!r} in time.")
            if answer.verdict == "deny" or answer.digest != step.action.digest:
                by = f" by {answer.decided_by}" if answer.decided_by else ""
                raise DeniedError(f"{action.name!r} was denied{by}{f': {answer.reason}' if answer.reason else '.'}")
            if answer.verdict == "approve" or await self._is_unchanged_after(answer):
                return

    async def _is_unchanged_after(self, answer: Answer) -> bool:
        """Record the edit, or else why it is refused. True if it is no edit at all."""
        task, step, asked = self._task, self._step, self._task.asked[self._key()]
        assert isinstance(asked, ApprovalRequest)
        try:
            if not (changes := changes_to(asked, answer.value)):
                return True
            if self._editor is None:
                raise DeniedError(f"{step.name!r} is no longer one of the agent's own tools.")
            draft = self._editor.draft(changes)
            if (ruling := await _judge(task, step, draft.action)) == "deny":
                raise DeniedError("The policy does not allow those arguments.")
        except Exception as error:  # the tool's validators and the policy may raise anything at such input
            by = f" by {answer.decided_by}" if answer.decided_by else ""
            self._number, self._refusal = self._number + 1, f"The edit{by} was refused. {Failure.of(error).message}"
            return False
        groups = [each.group for each in ruling.stages] if isinstance(ruling, RequireApproval) else [None]
        is_theirs = groups[0] is None or asked.group in groups
        self._ruling = ruling
        self._editor.apply(draft, asked.id, is_approved=draft.is_as_given and is_theirs)
        return False

    async def _request(self) -> tuple[ApprovalRequest, Answer | None]:
        task, step, action = self._task, self._step, self._step.action
        if step.hidden and self._ruling != "allow":
            name, kind = next(iter(step.hidden.items()))
            raise DeniedError(
                f"{action.name!r} needs approval, and {name!r} cannot be shown: a {kind} does not show it all."
                " Pass plain values, and bind a client or a connection with functools.partial."
            )
        with labelled("preview" if self._number == 1 else f"preview {self._number}"):
            shown = replace(action, artifacts=_previews(await self._preview() if self._preview else None))
        made = ApprovalRequest(action=shown, **requests.envelope(task, self._key(), action.digest))
        made.input_schema = self._editor.tool.input_schema if self._editor else None
        _route(made, self._ruling, task.agent.approval_timeout)
        if self._number == 1:
            made.reason = self._repeated
            return made, await decide(task.agent.approval_handler, made, f"the handler of {task.agent.name}")
        earlier = task.asked[self._key(back=1)]
        assert isinstance(earlier, ApprovalRequest)
        if self._refusal:  # a wrong edit wins no time
            made.group, made.escalations, made.expires_at = earlier.group, earlier.escalations, earlier.expires_at
        why = self._refusal or "The arguments were edited. These are the ones that would run, and they need approval."
        made.follows, made.reason = earlier.id, f"{why} {self._repeated or ''}".strip()
        return made, None


def _route(request: ApprovalRequest, ruling: Ruling, default_timeout: float | None) -> None:
    """All of its times are fixed now, so that a reader can tell whose turn it is with no worker up."""
    first, *later = (ruling if isinstance(ruling, RequireApproval) else RequireApproval()).stages
    request.group, at, timeout = first.group, request.created_at, first.timeout
    for stage in later:
        at, timeout = at + as_timedelta(timeout or timedelta()), stage.timeout
        request.escalations.append(Escalation(stage.group or "", at))
    if (timeout := default_timeout if timeout is None else timeout) is not None:
        request.expires_at = at + as_timedelta(timeout)


def _why_a_repeat(task: RunningTask, step: OpenStep, idempotent: bool) -> str | None:
    action = step.action
    if task.earlier and task.earlier.repeats_effect(step.key, action.kind, action.name, idempotent):
        return "This is a retry, and an earlier attempt has run this, or begun to. It would run again."
    if action.name in task.history.unsettled:
        return "An earlier round gave up on a call of this name, which may have happened. This one may repeat it."
    return None


def _previews(shown: Any) -> list[Artifact]:
    if shown is None:
        return []
    items = shown if isinstance(shown, list) and all(isinstance(each, Artifact) for each in shown) else [shown]
    parts = [each.parts if isinstance(each, Artifact) else [Part.of(each)] for each in items]
    return [Artifact(some, "preview", getattr(each, "name", None)) for each, some in zip(items, parts, strict=True)]
