"""Putting a task on the bus, once."""

import asyncio
import time
from datetime import datetime, timedelta

import msgspec

from protolink_bus.background import Background
from protolink_bus.bus.watch import POLL
from protolink_bus.client import busy
from protolink_bus.data.context import RunContext, merged
from protolink_bus.data.ids import check_name, new_id, now, short_hash, under_tenant
from protolink_bus.data.task import Task, TaskState
from protolink_bus.data.values import canonical, encode, to_steady_json
from protolink_bus.data.wire import Binding, IfBusy, Notice, Outcome, Submission
from protolink_bus.errors import ConflictError, DeletedError, NotFoundError, UsageError
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.status import locate, submitted
from protolink_bus.mesh.subjects import token
from protolink_bus.options import Seconds, check_seconds

MAX_DELAY = timedelta(days=36_525)

_notice = msgspec.json.Decoder(Notice).decode


def as_task(task: Task | str) -> Task:
    if isinstance(task, str):
        return Task.create_infer(task)
    if not isinstance(task, Task):
        raise UsageError(f"Send a Task or a prompt, not {type(task).__name__}.")
    return task


def prepare(task: Task | str, context: RunContext | None) -> tuple[Task, bool]:
    """The task as it goes on the wire, and whether its id is sure to be new."""
    task = as_task(task)
    is_plain = context is None and task.context is None and task.state is TaskState.SUBMITTED
    context = None if is_plain else merged(task.context, context)
    if not (new := task._take_unused_id()):
        _check_id(task.id, context.tenant if context else None)
    if context is None:
        return task, new
    prepared = Task(
        id=under_tenant(context.tenant, task.id),
        messages=task.messages,
        artifacts=task.artifacts,
        metadata=task.metadata,
        flow_state=task.flow_state,
        created_at=task.created_at,
        context=context,
    )
    if task._opens_conversation and new and context.tenant is None:
        prepared._open_conversation()
    return prepared, new


def _check_id(id: str, tenant: str | None) -> None:
    is_qualified = tenant and isinstance(id, str) and id == under_tenant(tenant, id)
    check_name("A task's id", id.partition("-")[2] if is_qualified else id)
    if "~" in id:
        raise UsageError(f"The id {id!r} has a '~', which marks the ids of delegated tasks.")


async def submit(
    mesh: Mesh,
    agent: str,
    task: Task,
    new: bool,
    caller: str | None = None,
    if_busy: IfBusy = "queue",
    delay: Seconds | None = None,
) -> bool:
    """False if the task had been submitted before."""
    session = None if if_busy == "queue" else busy.session_for(task, if_busy)
    if due := None if delay is None else _due(delay):
        session = None  # whether the conversation is busy is for its worker to see
    await mesh.registry.require(agent)
    if is_new := new or await _bind(mesh, agent, task):
        if session and if_busy == "reject":
            await busy.refuse_if_busy(mesh, agent, session)
        opens = task._opens_conversation and not due
        await mesh.queues.submit(agent, Submission(task, caller, opens=opens, if_busy=if_busy, due=due))
    if session and if_busy == "interrupt":
        await busy.interrupt(mesh, agent, session, task.id)
    return is_new


def _due(delay: Seconds) -> datetime | None:
    if (seconds := check_seconds("delay", delay)) > MAX_DELAY.total_seconds():
        raise UsageError(f"A delay is at most 100 years, not {delay!r}. It is a length of time, and no date.")
    return now() + timedelta(seconds=seconds) if seconds else None


async def _bind(mesh: Mesh, agent: str, task: Task) -> bool:
    """Tie a chosen id to its agent and content for as long as its tree is kept. True if the task must be queued."""
    wanted, stream, subject = _binding(agent, task), mesh.subjects.records_stream, mesh.subjects.tree("ids", task.id)
    try:
        found = await locate(mesh, task.id)
        bound, missing = _binding(found.agent, submitted(found)), False
    except DeletedError:
        raise ConflictError(f"The id {task.id!r} belongs to a task that was deleted. Use a new id.") from None
    except NotFoundError:
        bound, missing = wanted, True
        try:
            await mesh.bus.append(stream, subject, wanted, 0)
        except ConflictError:
            bound = (await mesh.bus.read(stream, subject, limit=1))[0].data
    if bound != wanted:
        raise ConflictError(f"The id {task.id!r} belongs to a task with another agent or content. Use a new id.")
    return missing


def _binding(agent: str, task: Task) -> bytes:
    context = task.context or RunContext()
    context = msgspec.structs.replace(context, trace_id=None)
    content = to_steady_json([task.identity(), task.flow_state, context], "The task")
    return encode(Binding(agent, short_hash(canonical(content))))


class Results:
    """Where workers send a root's outcome. It is a short cut: whoever hears nothing reads the journal."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[str, tuple[asyncio.Future[Outcome | None], float]] = {}
        self.caller = f"{token(mesh.settings.inbox_prefix)}.{new_id()}"

    async def open(self, owner: Background) -> None:
        await self._mesh.bus.subscribe(self._mesh.subjects.results(self.caller), self._hear)
        self._mesh.bus.on_reconnect.add(self._send_all_to_look)
        owner.start(self._give_up())

    def expect(self, task_id: str) -> asyncio.Future[Outcome | None]:
        future: asyncio.Future[Outcome | None] = self._loop.create_future()
        self.resolve(task_id, None)
        self._waiting[task_id] = (future, time.monotonic())
        return future

    def _hear(self, subject: str, data: bytes, reply: str) -> None:
        try:
            notice = _notice(data)
        except (msgspec.DecodeError, ValueError, RecursionError):
            return
        self.resolve(notice.task_id, notice.outcome)

    def resolve(self, task_id: str, outcome: Outcome | None) -> None:
        if (waiting := self._waiting.pop(task_id, None)) and not waiting[0].done():
            waiting[0].set_result(outcome)

    async def _give_up(self) -> None:
        try:
            while True:
                await asyncio.sleep(0.25)
                late = time.monotonic() - POLL
                for task_id in [task_id for task_id, (_, since) in self._waiting.items() if since < late]:
                    self.resolve(task_id, None)
        finally:
            self._send_all_to_look()

    def _send_all_to_look(self) -> None:
        for task_id in list(self._waiting):
            self.resolve(task_id, None)
