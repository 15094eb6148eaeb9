"""Running code against a journal, with no write, no model call and no effect."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, NamedTuple

import msgspec

from protolink_bus.background import Background
from protolink_bus.bus import memory
from protolink_bus.client import AgentClient
from protolink_bus.data.events import RunEvent
from protolink_bus.data.ids import new_id
from protolink_bus.data.task import Task, TaskState
from protolink_bus.data.wire import JournalEntry, Wake
from protolink_bus.errors import UsageError
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.history import History, check
from protolink_bus.mesh.queues import Queued
from protolink_bus.runtime.execution import Execution
from protolink_bus.runtime.host import Host, Slots
from protolink_bus.runtime.replay import Replay
from protolink_bus.runtime.worker import Servable
from protolink_bus.settings import Settings

__all__ = ["Rehearsal", "check_waiting_tasks", "dump_tree", "load_tree", "replay"]

FORMAT, VERSION = "protolink-bus tree", 1


class Rehearsal(NamedTuple):
    """How far some code gets on a task's journal."""

    task_id: str
    agent: str
    mismatch: str | None = None
    """Why this code cannot go on with the task, if it cannot."""
    state: TaskState = TaskState.WORKING
    """How the code ended, or `working` if it came to a step that has no recorded result."""
    result: Any = None
    error: BaseException | None = None


async def check_waiting_tasks(*agents: Servable, **settings: Any) -> list[Rehearsal]:
    """The unfinished tasks of these agents that this code would break. The keyword arguments are `Settings`."""
    async with AgentClient(**settings) as client, _hosts(client.mesh, agents) as hosts:
        some = asyncio.Semaphore(256)

        async def check(task_id: str, host: Host) -> Rehearsal:
            async with some:
                if (history := await client.mesh.journals.load(task_id, host.agent.name)) and history.events:
                    return await _rehearse(host, history)
                return Rehearsal(task_id, host.agent.name, _missing_tool(host, await client.get_task(task_id)))

        rows = [row for name in hosts for row in await client.list_tasks(agent=name, children=True, limit=None)]
        found = await asyncio.gather(*(check(row.id, hosts[row.agent]) for row in rows if not row.state.ended))
        return [each for each in found if each.mismatch]


def dump_tree(events: Iterable[RunEvent]) -> str:
    """A tree's stored events as one JSON document, with an event on each line."""
    if not (lines := [msgspec.json.encode(event).decode() for event in events if event.sequence]):
        raise UsageError("The task has not begun, so it has no events.")
    return f'{{"format":"{FORMAT}","version":{VERSION},"events":[\n' + ",\n".join(lines) + "\n]}\n"


def load_tree(text: str | bytes) -> list[RunEvent]:
    """The events of a document that `dump_tree` wrote."""
    try:
        document = json.loads(text)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f'its "format" is not "{FORMAT}"')
        if (version := document.get("version")) == VERSION:
            events = msgspec.convert(document.get("events"), list[RunEvent])
            if not events:
                raise ValueError("it has no events")
            for task_id, own in _by_task(events).items():
                if not own or [each.sequence for each in own] != list(range(1, len(own) + 1)):
                    raise ValueError(f"some events of task {task_id} are missing")
                check(JournalEntry(TaskState.WORKING, own, ""), task_id)
            return events
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UsageError(f"This is no exported tree, or it is damaged: {error}.") from None
    raise UsageError(
        f"The tree has format version {version!r}, and this release reads {VERSION}. Upgrade protolink-bus."
    )


def _by_task(events: Iterable[RunEvent]) -> dict[str, list[RunEvent]]:
    found: dict[str, list[RunEvent]] = defaultdict(list)
    for event in events:
        found[event.task_id] += [event] if event.sequence else []
    return found


async def replay(events: Iterable[RunEvent], *agents: Servable) -> list[Rehearsal]:
    """Run these agents' code on their tasks in a tree's events, one task after another, the root first."""
    mesh = await Mesh.connect(Settings(url=f"memory://{new_id()}"))
    try:
        async with _hosts(mesh, agents) as hosts:
            found = []
            for task_id, own in _by_task(events).items():
                if own and own[0].sequence == 1 and (host := hosts.get(own[0].agent_name)):
                    (history := History(task_id, host.agent.name)).add(0, JournalEntry(TaskState.WORKING, own, ""))
                    found.append(await _rehearse(host, history))
            return found
    finally:
        await mesh.bus.close()
        memory.forget(mesh.settings.url)


@asynccontextmanager
async def _hosts(mesh: Mesh, agents: Iterable[Servable]) -> AsyncIterator[dict[str, Host]]:
    async with AsyncExitStack() as stack:
        hosts, work = {}, Background()
        for agent in dict.fromkeys(agent for each in agents for agent in each.served_agents()):
            opened = await stack.enter_async_context(agent._open())
            hosts[agent.name] = Host(agent, *opened, mesh, "", Slots(0), work, None, asyncio.Lock())
        stack.push_async_callback(work.close)
        yield hosts


def _missing_tool(host: Host, task: Task) -> str | None:
    """A task that has not started has no journal to match, but may name a tool."""
    for part in task.messages[-1].parts if task.messages and host.agent._handler is None else ():
        if (
            part.type == "tool_call"
            and isinstance(part.content, dict)
            and part.content.get("tool_name") not in host.tools
        ):
            return f"Agent {host.agent.name!r} has no tool {part.content.get('tool_name')!r}."
    return None


async def _rehearse(host: Host, history: History) -> Rehearsal:
    where = history.task_id, history.agent
    execution = Execution(host, history, Queued(history.agent, history.task_id, Wake(), b"", 0, 0), lambda *_: None)
    execution.writer.held, execution.gate.open = True, False  # and neither ever changes
    execution.replay = script = Replay(history)

    async def run() -> dict[str, Any]:
        try:
            return await execution.perform(execution.prepare())
        finally:
            script.stall(main=True)

    execution.main_task = code = asyncio.create_task(run())
    execution.player = playing = asyncio.create_task(script.play())
    await asyncio.wait([playing])
    if not playing.cancelled() and (missing := playing.result()):
        execution.mismatch = missing
    while not (execution.mismatch or code.done() or script.stalled) and history.state.ended:
        await asyncio.wait([code], timeout=0.01)
    finished = code.done() and not code.cancelled()
    if execution.close():
        execution.stop_code()
    error = code.exception() if finished else None
    if execution.mismatch or not finished:
        return Rehearsal(*where, execution.mismatch)
    if error:
        return Rehearsal(*where, None, TaskState.FAILED, error=error)
    result = Task(state=TaskState.COMPLETED, artifacts=code.result()["artifacts"]).result
    return Rehearsal(*where, None, TaskState.COMPLETED, result)
