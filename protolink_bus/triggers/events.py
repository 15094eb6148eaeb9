"""Tasks that start from other tasks' events."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

from protolink_bus.agent import Agent
from protolink_bus.background import log
from protolink_bus.client import events
from protolink_bus.data.events import STORED_TYPES, RunEvent
from protolink_bus.data.ids import check_name
from protolink_bus.data.task import TaskState, check_state
from protolink_bus.data.values import as_text
from protolink_bus.errors import BusError, NotFoundError, UsageError, suggest
from protolink_bus.flows import Flow
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.status import locate, submitted
from protolink_bus.triggers.trigger import Trigger, agent_of, running

MAX_CHAIN = 10
"""How many triggers may follow from one another."""
_TRIGGERED = re.compile(r"(?:[0-9a-f]{16}-)?trigger-[0-9a-f]{20}((?:-[0-9a-f]{8})+)")
"""A triggered task's id ends in the marks of the triggers that led to it. It may begin with its tenant's."""


def on_event(
    target: Agent | Flow,
    type: str = "task.status",
    *,
    agent: Agent | Flow | str | None = None,
    state: str | None = None,
    task: Callable[[RunEvent], Any] | None = None,
    name: str | None = None,
) -> None:
    """Start one task for each stored event of this `type`, which may end in `.*`, from when it is first served.

    `agent` and `state` narrow that. It never fires for a task that it caused, directly or through other triggers.
    The new task belongs to the tenant of the event's.
    """
    types = _types_matching(type)
    check_state(state)
    if state is not None and "task.status" not in types:
        raise UsageError(
            f"{type} events have no state, so this would never fire. Leave out state=, or use task.status."
        )
    source = agent if agent is None or isinstance(agent, str) else agent_of(agent).name

    def wanted(event: RunEvent) -> bool:
        return (
            event.type in types and source in (None, event.agent_name) and state in (None, event.payload.get("state"))
        )

    about = " ".join(filter(None, [type, state, source]))
    Trigger(target, name or about, task or as_text).add(partial(_follow, wanted))


@asynccontextmanager
async def _follow(wanted: Callable[[RunEvent], bool], trigger: Trigger, mesh: Mesh) -> AsyncIterator[None]:
    async def handle(event: RunEvent) -> None:
        chain = found[1] if (found := _TRIGGERED.fullmatch(event.root_id)) else ""
        if trigger.mark in chain:
            return
        if chain.count("-") >= MAX_CHAIN:
            log().error(f"{MAX_CHAIN} triggers in a row are the limit", trigger=trigger.name, task=event.task_id)
            return
        try:
            context = submitted(await locate(mesh, event.task_id)).context
        except NotFoundError:  # it has been deleted, and no new task may bring its content back
            return
        identity, tenant = f"{event.event_id} {event.timestamp.timestamp()}", context.tenant if context else None
        try:
            if task := await trigger.make(event, identity, chain=chain, tenant=tenant):
                await trigger.submit(mesh, task)
        except BusError:
            raise
        except Exception as error:  # events come in order, so trying again would hold up all the rest
            trigger.complain("an event started no task", error, event_id=event.event_id)

    async def work() -> None:
        while True:
            try:
                async with aclosing(events.consume(mesh, trigger.consumer, None, follow=True)) as stored:
                    async for event in stored:
                        if wanted(event):
                            await handle(event)
            except BusError as error:
                trigger.complain("a trigger is held up, and will try again", error)
                await asyncio.sleep(mesh.settings.lease)

    if trigger.consumer not in await mesh.cursors.all():
        _, newest = await mesh.bus.bounds(mesh.subjects.journal_stream)
        await mesh.cursors.save(trigger.consumer, f"{newest + 1}.0")
    async with running(work):
        yield


def _types_matching(type: str) -> set[str]:
    check_name("An event's type", type)
    if type == "llm.stream":
        raise UsageError("llm.stream events are not stored, so they start nothing. Use llm.call.completed.")
    if found := {each for each in STORED_TYPES if each == type or (type.endswith(".*") and each.startswith(type[:-1]))}:
        return found
    if (state := type.removeprefix("task.")) in list(TaskState):
        raise UsageError(f"There is no event type {type!r}. Write state={state!r}, for task.status.")
    raise UsageError(f"There is no event type {type!r}.{suggest(type, STORED_TYPES)}")
