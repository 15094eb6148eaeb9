"""Serves agents for one test, and lets it swap models, stub peers, move the clock and cause crashes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from datetime import datetime, timedelta
from typing import Any, Self, Unpack
from unittest.mock import patch

from protolink_bus.agent import Agent
from protolink_bus.bus import memory
from protolink_bus.client import AgentClient
from protolink_bus.data import ids
from protolink_bus.data.events import RunEvent
from protolink_bus.data.requests import ApprovalRequest
from protolink_bus.data.task import Task
from protolink_bus.data.wire import Submission, Wake
from protolink_bus.engine.clock import Alarm
from protolink_bus.engine.sinks import EventSink
from protolink_bus.errors import UsageError
from protolink_bus.functions import call_function
from protolink_bus.llm import MockLLM
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.limits import Line
from protolink_bus.mesh.queues import Queued
from protolink_bus.mesh.subjects import LANES, SIGNALS
from protolink_bus.options import as_timedelta
from protolink_bus.run.run import Run
from protolink_bus.settings import SettingsBesideUrl, SettingsOptions
from protolink_bus.testing.crashes import Crashes
from protolink_bus.tools.tool import Tool
from protolink_bus.triggers.schedule import ScheduleTrigger
from protolink_bus.worker.delays import Delays
from protolink_bus.worker.serving import Servable
from protolink_bus.worker.worker import Worker


class ServeOptions(SettingsOptions, total=False):
    sinks: Sequence[EventSink]


class MeshTester:
    """An empty mesh of its own: in memory, or in a new namespace of the server at `url`. Use it with `async with`."""

    def __init__(self, url: str | None = None, **settings: Unpack[SettingsBesideUrl]) -> None:
        name = ids.new_id()
        self.settings: dict[str, Any] = {
            "url": url or f"memory://{name}",
            "namespace": name,
            "drain_timeout": 0,
            **settings,
        }
        """What another client or worker needs to join it."""
        self.client = AgentClient(**self.settings, approval_handler=self._decide)
        self._workers: list[Worker] = []
        self._stubs: set[str] = set()
        self._stack = AsyncExitStack()
        self._approver: Callable[[ApprovalRequest], Any] | None = None
        self._crashes: Crashes | None = None

    async def __aenter__(self) -> Self:
        self._stack.callback(memory.forget, self.settings["url"])
        await self._stack.enter_async_context(self.client)
        return self

    async def __aexit__(self, error: type[BaseException] | None, *_: object) -> None:
        await self._stack.aclose()
        if self._crashes and self._crashes.planned and error is None:
            raise AssertionError(f"These steps never ran, so there was no crash: {', '.join(self._crashes.planned)}.")

    async def serve(self, *agents: Servable, **settings: Unpack[ServeOptions]) -> Worker:
        """Start a worker for these agents and flows, but for those of them that have a stub."""
        self._workers.append(worker := Worker(*agents, **self.settings | dict[str, Any](settings)))
        worker.agents = [each for each in worker.agents if each.name not in self._stubs]
        return await self._stack.enter_async_context(worker)

    def swap_model(self, agent: Agent, replies: Sequence[Any]) -> MockLLM:
        """Give an agent a `MockLLM` until the test ends. Its `calls` has what it was sent."""
        return self._stack.enter_context(patch.object(agent, "llm", MockLLM(replies)))

    async def stub(self, name: str, result: Any = None, *, tools: Mapping[str, Callable[..., Any]] = {}) -> list[Task]:
        """Serve a stand-in for a peer, and give the list of the tasks that it gets, apart from calls of its `tools`.

        `result` is its answer, a function from the task to its answer, or an exception to fail with.
        """
        if any(each.name == name for worker in self._workers if worker.ready for each in worker.agents):
            raise UsageError(f"{name!r} is served already, and would share its tasks with a stub. Stub it first.")
        agent, received = Agent(name, tools=[Tool(each, name=key) for key, each in tools.items()]), []

        @agent.handler
        async def answer(task: Task, run: Run) -> Any:
            received.append(task)
            if isinstance(result, Exception) or (isinstance(result, type) and issubclass(result, Exception)):
                raise result
            return await call_function(result, task) if callable(result) else result

        await self.serve(agent)
        self._stubs.add(name)
        return received

    def answer_approvals(self, decision: bool | Callable[[ApprovalRequest], Any] = True) -> list[ApprovalRequest]:
        """Answer approvals while `client`, `idle` or `skip` waits, and give the list of those that were asked."""
        asked: list[ApprovalRequest] = []

        async def approver(request: ApprovalRequest) -> Any:
            asked.append(request)
            return await call_function(decision, request) if callable(decision) else decision

        self._approver = approver
        return asked

    async def _decide(self, request: ApprovalRequest) -> Any:
        return self._approver and await self._approver(request)

    def crash_after(self, step: str) -> None:
        """Once, lose a task's memory just after the step or tool of this name is recorded. "model" is a model call."""
        self._plan_crash(step, recorded=True)

    def crash_during(self, step: str) -> None:
        """Once, lose a task's memory when the step has had its effect, but is not yet recorded."""
        self._plan_crash(step, recorded=False)

    def _plan_crash(self, step: str, recorded: bool) -> None:
        self._crashes = self._crashes or self._stack.enter_context(Crashes(self._workers))
        self._crashes.planned[step] = recorded

    async def idle(self, timeout: float = 30) -> None:
        """Return once every task has ended or waits."""
        quiet = 0
        try:
            async with asyncio.timeout(timeout):
                while quiet < 3:  # a message may be on its way
                    quiet = quiet + 1 if await self._is_idle() else 0
                    await asyncio.sleep(0.001)
                    if quiet == 3 and await self._answer_open_approvals():
                        quiet = 0
        except TimeoutError:
            raise UsageError(f"Some task is still at work after {timeout:g} s.") from None

    async def _is_idle(self) -> bool:
        dispatchers = [dispatcher for worker in self._workers if worker.ready for dispatcher in worker._dispatchers]
        backlog = self.client.mesh.queues.backlog
        depths = [(await backlog(each.agent.name, lane)).waiting for each in dispatchers for lane in (*LANES, SIGNALS)]
        return not any(depths) and not any(dispatcher.at_work for dispatcher in dispatchers)

    async def _answer_open_approvals(self) -> bool:
        waiting = dict.fromkeys(each.task_id for each in await self.client.approvals()) if self._approver else ()
        return any([await self.client._decide(await self.client.get_task(id)) for id in waiting])

    async def skip(self, duration: float | timedelta) -> None:
        """Move the process's clock on, from one timer or scheduled time to the next. Tasks come to rest at each."""
        await self._run_schedules()
        left = as_timedelta(duration)
        self._stack.enter_context(patch.object(ids, "skipped", ids.skipped or timedelta()))
        rung: set[int] = set()
        while left > timedelta():
            dues = [each.due for each in self._alarms()] + [due async for _, due in self._stored_timers(rung)]
            lines = self._lines()
            dues += [ids.now() + timedelta(seconds=wait) for line in lines if (wait := await line.time_to_room())]
            dues += [due async for due in self._scheduled_times()]
            stride = max(min([left, *(due - ids.now() for due in dues)]), timedelta())
            left, ids.skipped = left - stride, (ids.skipped or timedelta()) + stride
            # Neither the event loop nor the bus knows that the clock has moved.
            for line in lines:
                line.look()
            for alarm in self._alarms():
                if alarm.due <= ids.now():
                    alarm.ring()
            for timer, due in [each async for each in self._stored_timers(rung)]:
                if due <= ids.now():
                    rung.add(timer.seq)
                    await self._ring(timer)
            await self._run_schedules()

    def _schedules(self) -> list[tuple[ScheduleTrigger, Mesh]]:
        agents = ((agent, worker.mesh) for worker in self._workers if worker.ready for agent in worker.agents)
        return [(each, mesh) for agent, mesh in agents for each in agent._plugins if isinstance(each, ScheduleTrigger)]

    async def _scheduled_times(self) -> AsyncIterator[datetime]:
        """By our clock. Schedules go by the server's."""
        for schedule, mesh in self._schedules():
            now = await mesh.schedules.now()
            if time := schedule.timetable.next_after(now):
                yield ids.now() + (time - now)

    async def _run_schedules(self) -> None:
        """Before and after, tasks come to rest: a run may be waiting for the end of the last."""
        await self.idle()
        while any([await schedule.run_due(mesh) for schedule, mesh in self._schedules()]):
            await self.idle()

    async def _ring(self, timer: Queued) -> None:
        if isinstance(timer.body, Wake):
            await self.client.mesh.queues.wake(timer.agent, timer.task_id, Wake())
        else:
            await Delays(self.client.mesh).release(timer)

    def _lines(self) -> list[Line]:
        environments = (each.environment for worker in self._workers if worker.ready for each in worker._dispatchers)
        return [each.line for each in environments if each.line]

    def _alarms(self) -> list[Alarm]:
        running = (each for worker in self._workers for each in worker._running.values() if each.is_open)
        return [alarm for each in running for alarm in each.steps.alarms() if not alarm.is_spent]

    async def _stored_timers(self, but: set[int]) -> AsyncIterator[tuple[Queued, datetime]]:
        mesh = self.client.mesh
        async for each in mesh.bus.scan(mesh.subjects.tasks_stream, f"{mesh.subjects.prefix}.tasks.>"):
            queued = None if each.seq in but else await mesh.queues.read(each)
            if queued and isinstance(queued.body, Wake | Submission) and queued.body.due:
                yield queued, queued.body.due

    async def events(self, task: Task | str, *types: str) -> list[RunEvent]:
        """The stored events of a task's tree so far, or only those of these types."""
        stream = self.client.events(task if isinstance(task, str) else task.id, follow=False)
        return [event async for event in stream if event.sequence and (not types or event.type in types)]
