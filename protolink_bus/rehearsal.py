"""Replay tasks from their journals, with no writes, model calls or side effects."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, NamedTuple, Unpack

import msgspec

from protolink_bus.agent import Agent
from protolink_bus.background import Background
from protolink_bus.bus import Stored, memory
from protolink_bus.client import AgentClient
from protolink_bus.data.card import AgentCard
from protolink_bus.data.events import RunEvent
from protolink_bus.data.ids import new_id
from protolink_bus.data.task import Task, TaskState
from protolink_bus.data.wire import JournalEntry, Wake
from protolink_bus.engine import hooks
from protolink_bus.engine.claims import Ending
from protolink_bus.engine.environment import Environment, Slots
from protolink_bus.engine.execution import Execution, Exit
from protolink_bus.engine.scope import Scope
from protolink_bus.errors import UsageError
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.history import History, check
from protolink_bus.mesh.queues import Queued
from protolink_bus.run.task import ServedAgent
from protolink_bus.settings import Settings, SettingsOptions
from protolink_bus.worker.program import AgentProgram
from protolink_bus.worker.serving import Servable, opened

__all__ = ["Rehearsal", "check_waiting_tasks", "dump_tree", "load_tree", "replay"]

FORMAT, VERSION = "protolink-bus tree", 1


class Rehearsal(NamedTuple):
    """The outcome of replaying one task's journal with the current code."""

    task_id: str
    agent: str
    mismatch: str | None = None
    """Why the code does not match the journal, if it does not."""
    state: TaskState = TaskState.WORKING
    """How the code ended, or `working` if it came to a step that has no recorded result."""
    result: Any = None
    error: BaseException | None = None


async def check_waiting_tasks(*agents: Servable, **settings: Unpack[SettingsOptions]) -> list[Rehearsal]:
    """Find the unfinished tasks that these agents' code could not resume. The keyword arguments are `Settings`."""
    async with AgentClient(**settings) as client, _opened(client.mesh, agents) as served:
        some = asyncio.Semaphore(256)

        async def check(task_id: str, agent: _Opened) -> Rehearsal:
            async with some:
                if (history := await client.mesh.journals.current_round(task_id, agent.agent.name)) and history.events:
                    return await _rehearse(agent, history)
                return Rehearsal(task_id, agent.agent.name, _missing_tool(agent, await client.get_task(task_id)))

        rows = [row for name in served for row in await client.list_tasks(agent=name, children=True, limit=None)]
        found = await asyncio.gather(*(check(row.id, served[row.agent]) for row in rows if not row.state.ended))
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
    """Replay a task tree's events with these agents' code, one task after another, the root first."""
    mesh = await Mesh.connect(Settings(url=f"memory://{new_id()}"))
    try:
        async with _opened(mesh, agents) as served:
            found = []
            for task_id, own in _by_task(events).items():
                if own and own[0].sequence == 1 and (agent := served.get(own[0].agent_name)):
                    history = History(task_id, agent.agent.name, forgets_rounds=True)
                    history.add(Stored("", 0, b"", 0), JournalEntry(TaskState.WORKING, own, ""))
                    found.append(await _rehearse(agent, history))
            return found
    finally:
        await mesh.bus.close()
        memory.forget(mesh.settings.url)


class _Opened(NamedTuple):
    agent: Agent
    served: ServedAgent


@asynccontextmanager
async def _opened(mesh: Mesh, agents: Iterable[Servable]) -> AsyncIterator[dict[str, _Opened]]:
    async with AsyncExitStack() as stack:
        stack.enter_context(hooks.installed(asyncio.get_running_loop()))
        found, work = {}, Background()

        def environment(card: AgentCard) -> Environment:
            return Environment(mesh, "", card.version, Slots(0), work)

        for agent in dict.fromkeys(agent for each in agents for agent in each.served_agents()):
            found[agent.name] = _Opened(agent, await stack.enter_async_context(opened(agent, environment)))
        stack.push_async_callback(work.close, 1)
        yield found


def _missing_tool(agent: _Opened, task: Task) -> str | None:
    """A task that has not started has no journal to match, but may name a tool."""
    for part in task.messages[-1].parts if task.messages and agent.agent._handler is None else ():
        if (
            part.type == "tool_call"
            and isinstance(part.content, dict)
            and part.content.get("tool_name") not in agent.served.tools
        ):
            return f"Agent {agent.agent.name!r} has no tool {part.content.get('tool_name')!r}."
    return None


class _DryRun(Execution):
    """It replays for ever, so no step begins and nothing is written."""

    is_replayed = False

    async def claim(self) -> None:
        pass

    def on_replayed(self, scope: Scope) -> None:
        self.is_replayed = True
        scope.go_live()

    async def _end(self) -> None:
        pass

    async def go_live(self) -> None:
        self.is_replayed = True


class _Watched(AgentProgram):
    ending: Ending | None = None
    error: BaseException | None = None

    async def load_earlier_task(self) -> None:
        """No step begins, so none takes a result from there."""

    async def work(self, task: Task) -> Ending:
        try:
            self.ending = await super().work(task)
        except BaseException as error:
            self.error = error
            raise
        return self.ending


async def _rehearse(agent: _Opened, history: History) -> Rehearsal:
    where = history.task_id, history.agent
    execution = _DryRun(agent.served.environment, history, Queued(history.agent, history.task_id, Wake(), b"", 0, 0))
    execution.journal.dry_run = True
    execution.start(program := _Watched(*agent, execution), lambda _: None)
    pause = 0.0
    while execution.is_open:
        has_stopped = program.ending or program.error or execution.steps.in_flight
        if execution.is_replayed and (has_stopped or not history.state.ended):
            break
        await asyncio.sleep(pause := min(pause + 0.001, 0.02))
    ending, error = program.ending, program.error
    execution.close(Exit.HANDED_OVER, force=True)
    if execution.mismatch:
        return Rehearsal(*where, execution.mismatch.reason)
    if history.canceling and (ending or error):
        return Rehearsal(*where, None, TaskState.CANCELED)
    if error:
        return Rehearsal(*where, None, TaskState.FAILED, error=error)
    if ending is None:
        return Rehearsal(*where)
    result = Task(state=TaskState.COMPLETED, artifacts=ending["artifacts"]).result
    return Rehearsal(*where, None, TaskState.COMPLETED, result)
