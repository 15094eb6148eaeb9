"""The three kinds of action: a tool, a function run as a step, and a task for another agent."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from protolink_bus.data.context import RunContext, Usage
from protolink_bus.data.ids import child_id, now
from protolink_bus.data.requests import RunAction
from protolink_bus.data.task import Task, TaskState
from protolink_bus.data.values import outline, to_json
from protolink_bus.data.wire import Cancel, Outcome, Parent, Submission
from protolink_bus.errors import BudgetExceededError, DeniedError, InvalidArgumentsError, NotFoundError, suggest
from protolink_bus.mesh.history import RESULTS
from protolink_bus.mesh.status import get_task
from protolink_bus.runtime import actions, departure
from protolink_bus.runtime.steps import Step
from protolink_bus.tools.tool import Tool, call_function

if TYPE_CHECKING:
    from protolink_bus.runtime.execution import Execution


async def call_tool(execution: "Execution", name: str, args: dict[str, Any]) -> Any:
    """Run one of the agent's tools on JSON arguments, and give its result as JSON."""
    key, tools = execution.steps.key("tool", name, args), execution.host.tools
    tool = tools.get(name)

    def validate() -> tuple[Tool, dict[str, Any]]:
        if tool is None:
            raise NotFoundError(f"Agent {execution.host.agent.name!r} has no tool {name!r}.{suggest(name, tools)}")
        return tool, tool.validate(args)

    if (record := execution.history.steps.get(key)) and record.type not in RESULTS:
        try:
            validate()
        except (NotFoundError, InvalidArgumentsError) as error:
            departure.block(execution, str(error))
            raise asyncio.CancelledError from None

    async def work(step: Step) -> Any:
        actions.announce(execution, step, RunAction("tool.call", name, args, tool.capabilities if tool else ()))
        found, kwargs = validate()
        run = execution.run
        preview = found.preview and partial(_with_arguments, found.preview, found, kwargs, run)
        reconcile = found.reconcile and partial(_with_arguments, found.reconcile, found, kwargs, run)
        return await actions.perform(
            execution, step, partial(found.call, kwargs, run), found.idempotent, preview, reconcile
        )

    return await execution.steps.run(key, name, work)


async def _with_arguments(function: Callable[..., Any], tool: Tool, kwargs: dict[str, Any], run: object) -> Any:
    """Call a tool's preview or reconcile function with those of the tool's arguments that it takes."""
    parameters = inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        offered = {tool.signature.run_parameter or "run": run, **kwargs}
        kwargs = {name: value for name, value in offered.items() if name in parameters}
    return await call_function(function, **kwargs)


async def call_step(
    execution: "Execution",
    name: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    idempotent: bool,
    capabilities: Sequence[str],
) -> Any:
    inputs = {"args": [_identity(each) for each in args], **{name: _identity(each) for name, each in kwargs.items()}}
    key = execution.steps.key("step", name, inputs)

    async def work(step: Step) -> Any:
        # Only a step that a person may be asked about has its arguments stored.
        action = RunAction("step", name, outline(inputs), tuple(capabilities))
        actions.announce(execution, step, action, with_payload=bool(capabilities))
        return await actions.perform(execution, step, partial(call_function, function, *args, **kwargs), idempotent)

    return await execution.steps.run(key, name, work)


def _identity(value: Any) -> Any:
    return value.identity() if isinstance(value, Task) else value


async def call_agent(execution: "Execution", agent: str, task: Task, narrower: RunContext | None) -> Task:
    """Delegate a task, and give it back once it has ended, in whatever state."""
    host, mesh, parent = execution.host, execution.host.mesh, execution.context
    key = execution.steps.key("agent", agent, task.identity())
    id = child_id(execution.history.task_id, key)
    context = parent.child(id, agent)
    if narrower is not None:
        given = {
            name: value for name in ("session_id", "workspace_uri", "budget") if (value := getattr(narrower, name))
        }
        context = msgspec.structs.replace(context, **given, metadata=narrower.metadata | context.metadata)
        context = context.narrowed(now(), narrower.budget, narrower.permissions)
    child = Task(
        id=id,
        messages=task.messages,
        artifacts=task.artifacts,
        metadata=task.metadata,
        flow_state=task.flow_state,
        context=context,
    )

    async def work(step: Step) -> Any:
        request = {"parts": to_json(task.messages[-1].parts if task.messages else [], "The task")}
        actions.announce(execution, step, RunAction("agent.call", agent, request, ("agent.delegate",)))
        resumed = key in execution.history.started
        try:
            if not resumed:
                _check_delegation(execution, agent)
                await mesh.registry.require(agent)
                await actions.start(execution, step, idempotent=True, child_id=id)
            outcome = None
            if resumed and (await mesh.journals.head(id, agent) or await mesh.queues.find(id)):
                outcome = await _outcome(execution, id, agent)
            else:
                retry = execution.reuse.for_child(key, agent) if execution.reuse else None
                caller = execution.history.submission.caller
                await mesh.queues.submit(
                    agent, Submission(child, caller, Parent(host.agent.name, key, host.replica), retry)
                )
            while outcome is None:
                outcome = await execution.steps.wait(key) or await _outcome(execution, id, agent)
        except asyncio.CancelledError:
            if not execution.closed and key in execution.history.started:
                host.background.start(mesh.cancels.send(agent, Cancel(id, "Its caller no longer waits for it.")))
            raise
        return to_json(outcome, f"The result of {agent!r}")

    return msgspec.convert(await execution.steps.run(key, agent, work), Outcome).applied(child, agent)


def _check_delegation(execution: "Execution", agent: str) -> None:
    own = execution.host.agent
    if own.delegates is not None and agent not in own.delegates:
        raise DeniedError(
            f"Agent {own.name!r} may not call {agent!r}. It may call: {', '.join(own.delegates) or 'nobody'}."
        )
    if agent in own.never_calls:
        raise DeniedError(f"Agent {own.name!r} may not call {agent!r}.")
    if len(chain := execution.context.agent_chain) > own.max_depth:
        raise BudgetExceededError(f"Delegation may go {own.max_depth} deep (max_depth): {' → '.join(chain)} → {agent}.")


async def _outcome(execution: "Execution", task_id: str, agent: str) -> Outcome | None:
    mesh = execution.host.mesh
    head = await mesh.journals.head(task_id, agent)
    if head and head.state.ended and (history := await mesh.journals.load(task_id, agent)):
        return history.outcome()
    # It may have been cancelled while its agent is down.
    if await mesh.cancels.find([task_id]) and (task := await get_task(mesh, task_id)).state is TaskState.CANCELED:
        return Outcome(task.state, now(), task.usage or Usage(), failure=task.failure)
    return None
