"""Keeping callers apart: whose a task is, and whose a conversation."""

import hashlib

from protolink_bridges.a2a.errors import A2AError, Reason
from protolink_bridges.inbound.auth import Caller
from protolink_bridges.inbound.views import CALLER, CONTEXT
from protolink_bus import AgentClient, RunContext, Task
from protolink_bus.data.ids import under_tenant
from protolink_bus.errors import NotFoundError


def digest(*values: object) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=16).hexdigest()


def id_of(caller: Caller, task: Task) -> str:
    """The id that submitting the caller's task will give it."""
    return under_tenant(caller.tenant, task.id)


def alone(caller: Caller, task: Task, **metadata: str) -> RunContext:
    """For a task of the caller's that shares nothing with any other."""
    return RunContext(tenant=caller.tenant, metadata={CALLER: caller.id, CONTEXT: id_of(caller, task), **metadata})


def in_conversation(caller: Caller, task: Task, context_id: str, **metadata: str) -> RunContext:
    owner = digest(caller.id, context_id)
    # Ending in the id of the task that opened the conversation spares that task the wait for its turn.
    session = f"a2a-{owner}/{context_id}" if len(context_id) == len(task.id) else f"a2a-{owner}"
    marks = {CALLER: caller.id, CONTEXT: context_id, **metadata}
    return RunContext(session_id=session, tenant=caller.tenant, metadata=marks)


def is_own(caller: Caller, context: RunContext) -> bool:
    """One person may have tokens for two tenants. What they sent before there were tenants stays theirs."""
    return context.metadata.get(CALLER) == caller.id and context.tenant in (None, caller.tenant)


async def own_task(client: AgentClient, agent: str, caller: Caller, id: str) -> Task:
    """The task, if this caller sent it to this agent. Any other looks as if it did not exist."""
    try:
        task = await client.get_task(id)
        context = task.context or RunContext()
        if task.agent == agent and is_own(caller, context) and not context.ancestors:
            return task
    except NotFoundError:
        pass
    raise A2AError(Reason.TASK_NOT_FOUND, f"There is no task {id!r}.")
