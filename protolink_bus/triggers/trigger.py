"""What all triggers share: a name, and tasks whose ids come from their causes."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import msgspec

from protolink_bus.agent import Agent
from protolink_bus.background import Background, log
from protolink_bus.client.submit import prepare, submit
from protolink_bus.data.context import RunContext
from protolink_bus.data.ids import check_name, short_hash, under_tenant
from protolink_bus.data.task import Task
from protolink_bus.errors import UsageError
from protolink_bus.flows import Flow
from protolink_bus.functions import call_function
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.subjects import token

MAX_RETRY_DELAY = 300.0


class Trigger:
    def __init__(self, target: Agent | Flow, name: str, make: Callable[[Any], Any]) -> None:
        check_name("A trigger's name", name)
        if not callable(make):
            raise UsageError(f"task= is a function that makes a task of a message or event, not {make!r}.")
        self.agent, self.name, self._make = agent_of(target), name, make
        self.mark = short_hash(f"{self.agent.name}\n{name}".encode())[:8]
        self.consumer = f"trigger-{token(self.agent.name)[:40]}-{self.mark}"

    def add(self, source: Callable[["Trigger", Mesh], AbstractAsyncContextManager[None]]) -> None:
        if any(isinstance(each, Trigger) and each.mark == self.mark for each in self.agent._plugins):
            raise UsageError(f"{self.agent.name!r} has a trigger {self.name!r} already. Give this one a name=.")
        self._source = source
        self.agent._plugins.append(self)

    def attach(self, mesh: Mesh) -> AbstractAsyncContextManager[None]:
        return self._source(self, mesh)

    async def fire(self, mesh: Mesh, cause: object, identity: str) -> None:
        if task := await self.make(cause, identity):
            await self.submit(mesh, task)

    async def make(
        self,
        cause: object,
        identity: str,
        *,
        chain: str = "",
        tenant: str | None = None,
        metadata: dict[str, str] | None = None,
    ) -> Task | None:
        """The task for this cause, if any. Given a `tenant`, it belongs to that one."""
        made = await call_function(self._make, cause)
        if made is None:
            return None
        task, _ = prepare(made, None)
        context = task.context or RunContext()
        if tenant and context.tenant not in (None, tenant):
            raise UsageError("task= named another tenant than the event's. Leave tenant= out: it is inherited.")
        tenant, metadata = tenant or context.tenant, context.metadata | {"trigger": self.name} | (metadata or {})
        return msgspec.structs.replace(
            task,
            id=under_tenant(tenant, f"trigger-{short_hash(identity.encode())}{chain}-{self.mark}"),
            context=msgspec.structs.replace(context, tenant=tenant, metadata=metadata),
        )

    async def submit(self, mesh: Mesh, task: Task) -> None:
        await submit(mesh, self.agent.name, task, new=True)

    def complain(self, what: str, error: Exception, **where: Any) -> None:
        log().error(what, agent=self.agent.name, trigger=self.name, **where, exc_info=error)


@asynccontextmanager
async def running(work: Callable[[], Any]) -> AsyncIterator[None]:
    background = Background()
    background.keep(work())
    try:
        yield
    finally:
        await background.close()


def agent_of(target: Agent | Flow) -> Agent:
    if isinstance(target, Agent):
        return target
    if isinstance(target, Flow) and target.name:
        return target._agent
    raise UsageError(f"A trigger works with an agent or a named flow, not {target!r}.")
