"""Giving a task to another agent, and waiting for its end."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from protolink_bus.data.context import Memory, RunContext, Usage, merged, smaller_budget, stricter_permissions
from protolink_bus.data.ids import child_id, now, short_hash
from protolink_bus.data.requests import RunAction
from protolink_bus.data.task import Task, TaskState
from protolink_bus.data.values import canonical, to_json
from protolink_bus.data.wire import Cancel, Outcome, Parent, Retry, Submission
from protolink_bus.engine.branches import OpenStep
from protolink_bus.errors import BudgetExceededError, DeniedError, UsageError
from protolink_bus.mesh import Mesh, status
from protolink_bus.run import actions, orphans, repeats, tool_hooks
from protolink_bus.run.task import RunningTask, refuse_in_cleanup

STEERED_UP_TO = "steered_up_to"
Rewriting = Callable[[], Awaitable[tuple[Task, Callable[[], None] | None]]]
"""Gives the task to send in the place of the one that was asked for, and what to call once it is announced."""


async def call_agent(
    task: RunningTask,
    agent: str,
    asked: Task,
    given: RunContext | None,
    remember: bool | str,
    hook: Callable[[OpenStep], Rewriting] | None = None,
    hands_off: bool = False,
) -> Task:
    """Delegate a task, and give it back once it has ended, in whatever state."""
    if not isinstance(remember, bool | str):
        raise UsageError(f"remember is True, False or a name, not {repr(remember)[:80]}.")
    narrower = None
    if asked.context is not None or given is not None:
        narrower = merged(_chosen(task.context, asked.context, True), _chosen(task.context, given, False))
        if narrower.tenant not in (None, task.context.tenant):
            raise UsageError(
                f"A delegated task cannot have another tenant than its caller, so not {narrower.tenant!r}."
                " Submit it with a client, as a task of its own."
            )
    identity = ("agent", agent, asked.identity())
    step = task.steps.ask(agent, *identity)
    repeats.note_call(task, step, *identity)
    child: Task | None = None
    rewriting = hook(step) if hook else None

    async def work(step: OpenStep) -> Any:
        nonlocal child
        sent, on_announced = await rewriting() if rewriting else (asked, None)
        child = _child(task, step, agent, sent, narrower, remember)
        request = {"parts": to_json(child.messages[-1].parts if child.messages else [], "The task")}
        actions.announce(task, step, RunAction("agent.call", agent, request, ("agent.delegate",)))
        if on_announced:
            on_announced()
        try:
            outcome = await _delegate(task, step, agent, child, hands_off)
        except asyncio.CancelledError:
            if task.execution.is_open and step.key in task.history.started:
                _cancel(task, agent, child.id)
            raise
        if outcome.state is TaskState.CANCELED:  # if that was our cancel, the code must get it as one
            await task.execution.look_for_cancel()
        await task.steps.wait_in_order(step, outcome.updated_at)
        recorded = to_json(outcome, f"The result of {agent!r}")
        return await step.screen(recorded) if step.screen else recorded

    outcome = msgspec.convert(await tool_hooks.checked(task, step, task.steps.run(step, work)), Outcome)
    return outcome.applied(child or _child(task, step, agent, asked, narrower, remember), agent)


async def hand_off(task: RunningTask, agent: str, asked: Task) -> Task:
    """The child keeps its own turns of the conversation, and tells how far it has taken the steering messages."""
    child = await call_agent(task, agent, asked, None, "handoff", hands_off=True)
    task.steered_up_to = task.steered_up_to and child.metadata.get(STEERED_UP_TO, task.steered_up_to)
    return child


def _chosen(own: RunContext, context: RunContext | None, is_on_task: bool) -> RunContext | None:
    """What the code asks for. A running task's context may be handed on: what it only repeats is inherited anyway."""
    if not isinstance(context, RunContext) or context.run_id is None:
        return context
    limits = RunContext(
        permissions={} if context.permissions == own.permissions else context.permissions,
        budget=None if context.budget == own.budget else context.budget,
        tenant=context.tenant,
        priority="normal" if context.priority == own.priority else context.priority,
    )
    if is_on_task:
        return limits
    session_id = None if context.session_id == own.session_id else context.session_id
    return replace(limits, session_id=session_id, workspace_uri=context.workspace_uri, metadata=context.metadata)


def _memory(caller: RunContext, session_id: str | None, remember: bool | str) -> Memory | None:
    """A delegate remembers only if it is told to, and then within what its caller remembers."""
    if not (remember or session_id):
        return None if caller.session_id is None else Memory()
    if caller.in_conversation:
        within = caller.memory or Memory(session_id=caller.session_id)
    elif session_id and caller.session_id is None:  # the client named no conversation, so the code may
        within = Memory(session_id=session_id)
    else:
        within = Memory(task_id=caller.run_id)
    path = [within.name, caller.agent_chain[-1], session_id, remember if isinstance(remember, str) else ""]
    return replace(within, name=short_hash(canonical(path)))


def _child(
    task: RunningTask, step: OpenStep, agent: str, asked: Task, narrower: RunContext | None, remember: bool | str
) -> Task:
    id = child_id(task.history.task_id, step.key)
    context = task.context.child(id, agent)
    context.memory = _memory(task.context, narrower.session_id if narrower else None, remember)
    if narrower is not None:
        context = replace(
            context,
            session_id=narrower.session_id or context.session_id,
            workspace_uri=narrower.workspace_uri or context.workspace_uri,
            permissions=stricter_permissions(context.permissions, narrower.permissions),
            budget=smaller_budget(context.budget, narrower.budget),
            metadata=narrower.metadata | context.metadata,
            priority=context.priority if narrower.priority == "normal" else narrower.priority,
        )
        context = context.narrowed(now(), narrower.budget, narrower.permissions)
    return Task(
        id=id,
        messages=asked.messages,
        artifacts=asked.artifacts,
        metadata=asked.metadata,
        flow_state=asked.flow_state,
        context=context,
    )


async def _delegate(task: RunningTask, step: OpenStep, agent: str, child: Task, hands_off: bool) -> Outcome:
    mesh, outcome = task.mesh, None
    has_started = step.key in task.history.started
    hears_of_it = has_started and task.execution.hears_of_children
    is_submitted = hears_of_it or (has_started and await _exists(mesh, child.id, agent))
    retry = None if is_submitted else await _retry_of_orphan(task, step, agent)
    if not has_started:
        refuse_in_cleanup(step, "call another agent")
        _check(task, agent, hands_off)
        await mesh.registry.require(agent)
        step.answers = hands_off
        await actions.start(task, step, idempotent=True, child_id=child.id)
    if is_submitted:
        outcome = None if hears_of_it else await _outcome(mesh, child.id, agent)
    else:
        task.steps.at_work(step)
        retry = retry or (task.earlier.for_child(step.key, agent) if task.earlier else None)
        parent = Parent(task.agent.name, step.key, task.served.environment.replica)
        if hands_off:
            parent.hands_off, parent.steered_up_to = True, task.steered_up_to
        await mesh.queues.submit(agent, Submission(child, task.history.submission.caller, parent, retry))
    while outcome is None:
        outcome = await task.steps.wait(step, step.key) or await _outcome(mesh, child.id, agent)
    return outcome


async def _retry_of_orphan(task: RunningTask, step: OpenStep, agent: str) -> Retry | None:
    """The same call after one that was given up is a retry of that child, once that has ended."""
    if step.is_cleanup or (key := await orphans.find(task, step, agent)) is None:
        return None
    orphan = child_id(task.history.task_id, key)
    while not (outcome := await _outcome(task.mesh, orphan, agent)):
        await task.steps.wait(step, key)
    return await orphans.retry_of(task, step, orphan, outcome.updated_at)


def _check(task: RunningTask, agent: str, hands_off: bool) -> None:
    own = task.agent
    if own.delegates is not None and agent not in own.delegates and not hands_off:
        raise DeniedError(
            f"Agent {own.name!r} may not call {agent!r}. It may call: {', '.join(own.delegates) or 'nobody'}."
        )
    if agent in own.never_calls:
        raise DeniedError(f"Agent {own.name!r} may not call {agent!r}.")
    if len(chain := task.context.agent_chain) > own.max_depth:
        raise BudgetExceededError(f"Delegation may go {own.max_depth} deep (max_depth): {' → '.join(chain)} → {agent}.")


def _cancel(task: RunningTask, agent: str, id: str) -> None:
    if ours := task.execution.canceled:  # its record covers the child, which need only be woken
        sending = task.mesh.queues.cancel(agent, Cancel(id, ours.reason))
    else:
        sending = task.mesh.cancels.send(agent, Cancel(id, orphans.REASON))
    task.served.environment.background.start(sending)


async def _exists(mesh: Mesh, task_id: str, agent: str) -> bool:
    return bool(await mesh.journals.head(task_id, agent) or await mesh.queues.find(task_id))


async def _outcome(mesh: Mesh, task_id: str, agent: str) -> Outcome | None:
    head = await mesh.journals.head(task_id, agent)
    if head and head.state.ended and (history := await mesh.journals.status(task_id, agent)):
        return history.outcome()
    # It may have been cancelled while its agent is down.
    if await mesh.cancels.find([task_id]):
        child = await status.get_task(mesh, task_id)
        if child.state is TaskState.CANCELED and status.is_over(child):
            return Outcome(child.state, now(), child.usage or Usage(), failure=child.failure)
    return None
