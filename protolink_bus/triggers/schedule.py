"""Tasks that start at the times of a cron expression.

Every replica keeps the schedule, and no one leads. They share one record, and each write names the one before. A run is
three writes: the record says that it is starting, the task is queued, and the record says that it has started. Whoever
finds the first without the last goes on from there, and the task's id comes from its time.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta
from functools import partial
from time import monotonic
from typing import Any, Literal, get_args

from msgspec.structs import replace

from protolink_bus.agent import Agent
from protolink_bus.background import log
from protolink_bus.data import ids
from protolink_bus.data.schedules import SCHEDULES, ScheduledRun, ScheduleRecord
from protolink_bus.data.task import Task
from protolink_bus.errors import BusError, ConflictError, DeletedError, NotFoundError, ProtolinkError, UsageError
from protolink_bus.flows import Flow
from protolink_bus.functions import can_take
from protolink_bus.mesh import Mesh
from protolink_bus.mesh.history import History
from protolink_bus.mesh.schedules import StoredSchedule, is_served
from protolink_bus.mesh.status import locate
from protolink_bus.options import check_count
from protolink_bus.triggers.timetable import SECOND, Timetable
from protolink_bus.triggers.trigger import MAX_RETRY_DELAY, Trigger, running

Overlap = Literal["skip", "wait", "allow"]

MAX_CATCH_UP = 1000
MISSED_AFTER = timedelta(minutes=1)
"""A time that nobody has dealt with for this long counts as missed."""
MAKING_TIMEOUT = 60.0
"""For a `task=` function. One that hung would stop its schedule without a word."""
_PAUSE = 0.1
"""For the replica that wrote first to queue its task."""


def on_schedule(
    target: Agent | Flow,
    cron: str,
    *,
    task: str | Task | Callable[[datetime], Any],
    tz: str = "UTC",
    name: str = "schedule",
    catch_up: int = 1,
    overlap: Overlap = "skip",
) -> None:
    """Start one task at each time that `cron` names in the zone `tz`, from when it is first served.

    `task` is a prompt, a `Task`, or a function from the scheduled time to one of those, or to None to pass it over.
    After downtime, the latest `catch_up` of the missed times are run. `overlap` is for a time that comes while the last
    run is unfinished.
    """
    timetable = Timetable(cron, tz)
    if check_count("catch_up", catch_up, 0) > MAX_CATCH_UP:
        raise UsageError(f"catch_up is at most {MAX_CATCH_UP}, not {catch_up}.")
    if overlap not in get_args(Overlap):
        raise UsageError(f"overlap is 'skip', 'wait' or 'allow', not {overlap!r}.")
    if overlap == "wait" and catch_up == 0:
        raise UsageError("overlap='wait' runs times late, which catch_up=0 forbids. Leave one of them out.")
    schedule = ScheduleTrigger(target, name, _maker(task), timetable, catch_up, overlap)
    schedule.add(schedule.keep)
    card = schedule.agent.card
    listed = {**card.capabilities.get(SCHEDULES, {}), name: schedule.listing}
    schedule.agent.card = replace(card, capabilities=card.capabilities | {SCHEDULES: listed})


def _maker(task: str | Task | Callable[[datetime], Any]) -> Callable[[datetime], Any]:
    async def same(_: datetime) -> str | Task:
        return replace(task, created_at=ids.now()) if isinstance(task, Task) else str(task)

    if isinstance(task, str | Task):
        return same
    if not can_take(task, 1):
        raise UsageError(f"task= is a prompt, a Task, or a function that takes the scheduled time, not {task!r}.")
    return task


class ScheduleTrigger(Trigger):
    """It keeps nothing in memory, so any number of workers may share it."""

    def __init__(
        self,
        target: Agent | Flow,
        name: str,
        make: Callable[[datetime], Any],
        timetable: Timetable,
        catch_up: int,
        overlap: Overlap,
    ) -> None:
        super().__init__(target, name, make)
        self.timetable, self._catch_up, self._overlap = timetable, catch_up, overlap
        self.listing = {"cron": timetable.cron, "tz": timetable.tz}

    @asynccontextmanager
    async def keep(self, _: Trigger, mesh: Mesh) -> AsyncIterator[None]:
        with suppress(ConflictError):  # another replica is starting too
            await self._load(mesh)
        async with running(partial(self._work, mesh)):
            yield

    async def _work(self, mesh: Mesh) -> None:
        while True:
            try:
                pause = await self._step(mesh)
            except ConflictError:
                pause = _PAUSE
            except Exception as error:
                self.complain("a schedule is held up, and will try again", error)
                pause = mesh.settings.lease
            await asyncio.sleep(pause)

    async def run_due(self, mesh: Mesh) -> bool:
        """For a test that has moved the clock. Does all that can be done now, and tells whether there was any."""
        has_moved = False
        while True:
            with suppress(ConflictError):
                if await self._step(mesh):
                    return has_moved
            has_moved = True

    async def _step(self, mesh: Mesh) -> float:
        """Deal with one time, if one is due. Gives the seconds until the next look."""
        lease = mesh.settings.lease
        if await self._is_replaced(mesh):
            return lease / 4
        stored, record = await self._load(mesh)
        now = await mesh.schedules.now()
        if record.starting:
            if await _has_ended(mesh, record.starting) is None:
                return await self._start(mesh, stored, record, record.starting.time)
            await stored.save(self._settled(replace(record, last=record.starting), record.starting.time))
            return 0
        if not (due := self.timetable.latest(max(self._catch_up, 1), record.settled_until, now)):
            return self._pause(now, lease)  # the clock may be set meanwhile
        time = due[0]
        is_missed = len(due) > 1 or now - time > MISSED_AFTER
        if is_missed and self._catch_up == 0:
            return await self._skip(stored, record, time, "it was missed")
        if self._overlap != "allow" and record.last and await _has_ended(mesh, record.last) is False:
            # After downtime, the last run may be unfinished only because its worker was down too, or it is late itself.
            if self._overlap == "wait" or is_missed or record.last.started_at >= time:
                return self._pause(now, min(max((now - time).total_seconds() / 4, _PAUSE), lease / 4))
            return await self._skip(stored, record, time, "the last run is unfinished")
        return await self._start(mesh, stored, record, time)

    def _pause(self, now: datetime, longest: float) -> float:
        following = self.timetable.next_after(now)
        return min((following - now).total_seconds(), longest) if following else longest

    async def _is_replaced(self, mesh: Mesh) -> bool:
        """Whether a newer deploy is up, which has changed this schedule or removed it."""
        card = (await mesh.registry.cards()).get(self.agent.name)
        return card is not None and is_served(card) and mesh.schedules.listed(card).get(self.name) != self.listing

    async def _load(self, mesh: Mesh) -> tuple[StoredSchedule, ScheduleRecord]:
        """The record, which is made or changed to fit our expression."""
        stored = await mesh.schedules.load(self.agent.name, self.name)
        record, cron, tz = stored.record, self.timetable.cron, self.timetable.tz
        if record is None or (record.cron, record.tz) != (cron, tz):
            now = await mesh.schedules.now()
            record = record or ScheduleRecord(cron, tz, now)
            # A new expression has missed nothing, unless the old one had.
            since = max(record.settled_until, min(record.next - SECOND, now) if record.next else now)
            record = replace(record, cron=cron, tz=tz, settled_until=since, next=self.timetable.next_after(since))
            await stored.save(record)
        return stored, record

    def _settled(self, record: ScheduleRecord, time: datetime) -> ScheduleRecord:
        time = max(time, record.settled_until)
        return replace(record, settled_until=time, next=self.timetable.next_after(time), starting=None, problem=None)

    async def _skip(self, stored: StoredSchedule, record: ScheduleRecord, time: datetime, why: str) -> float:
        await stored.save(self._settled(replace(record, skipped=time), time))
        log().warning("a schedule skips a time", agent=self.agent.name, trigger=self.name, due=str(time), cause=why)
        return 0

    async def _start(self, mesh: Mesh, stored: StoredSchedule, record: ScheduleRecord, time: datetime) -> float:
        local = time.astimezone(self.timetable.zone)
        identity = f"{self.agent.name}\n{self.name}\n{time.timestamp():.0f}"
        try:
            async with asyncio.timeout(MAKING_TIMEOUT):
                task = await self.make(local, identity, metadata={"scheduled_at": local.isoformat()})
        except Exception as error:
            return await self._failed(mesh, stored, record, time, f"task= failed with {type(error).__name__}", error)
        if task is None:
            await stored.save(self._settled(record, time))
            return 0
        run, lease = ScheduledRun(time, task.id, await mesh.schedules.now()), mesh.settings.lease
        # An id stops a second task only until the first has expired, so our leave to queue it must run out.
        deadline = monotonic() + lease
        await stored.save(replace(record, starting=run))
        if (left := deadline - monotonic()) <= 0:
            return _PAUSE
        try:
            async with asyncio.timeout(left):
                await self.submit(mesh, task)
        except BusError:
            raise
        except ProtolinkError as error:
            return await self._failed(mesh, stored, record, time, f"its task was refused as {error.code}", error)
        await stored.save(self._settled(replace(record, last=run), time))
        return 0

    async def _failed(
        self, mesh: Mesh, stored: StoredSchedule, record: ScheduleRecord, time: datetime, problem: str, error: Exception
    ) -> float:
        """The time stays due. The record has no word of the error's own, since every observer can read it."""
        self.complain("a scheduled time started no task, and will be tried again", error, due=str(time))
        if (record := replace(record, starting=None, problem=problem)) != stored.record:
            await stored.save(record)
        now = await mesh.schedules.now()
        late = max(now - time, SECOND)
        return self._pause(now, min(late.total_seconds(), MAX_RETRY_DELAY))


async def _has_ended(mesh: Mesh, run: ScheduledRun) -> bool | None:
    """None if there is no such task: it was never queued, or has expired."""
    try:
        found = await locate(mesh, run.task_id)
    except DeletedError:
        return True
    except NotFoundError:
        return None
    return isinstance(found, History) and found.state.ended
