"""A schedule: as the replicas that keep it share it, and as a client sees it."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

from protolink_bus.data.ids import Name
from protolink_bus.data.task import TaskState

SCHEDULES = "schedules"
"""A card's capability: the `cron` and the `tz` of each of the agent's schedules, by name."""

Moment = Annotated[datetime, Meta(tz=True)]


class ScheduledRun(Struct):
    time: Moment
    task_id: Name
    started_at: Moment


class ScheduleRecord(Struct, omit_defaults=True):
    """How far a schedule has got. Each write is fenced."""

    cron: str
    tz: str
    settled_until: Moment
    """No time up to this one starts a task any more."""
    next: Moment | None = None
    """The first time after that."""
    starting: ScheduledRun | None = None
    """A run whose task may not be queued yet. Any replica sees it through."""
    last: ScheduledRun | None = None
    skipped: Moment | None = None
    """The newest time that was skipped."""
    problem: str | None = None
    """Why the time that is due has started no task."""


class Schedule(Struct, repr_omit_defaults=True):
    """Its times are in UTC."""

    agent: str
    name: str
    cron: str
    tz: str
    next_run: datetime | None = None
    """In the past while no worker is up, while it waits for the last run, or while there is a `problem`."""
    last_run: datetime | None = None
    """The time for which the newest task was started."""
    last_task_id: str | None = None
    last_state: TaskState | None = None
    """None once that task has expired or been deleted."""
    last_skipped: datetime | None = None
    problem: str | None = None
    """Why the time that is due has started no task. The worker's log has the error."""
