"""Schedules in workers that are killed and frozen. The workers' clock is set through a file."""

import asyncio
import os
import signal
from datetime import UTC, datetime, timedelta
from functools import partial

import psutil
import pytest

from protolink_bus import Agent
from protolink_bus.data import ids
from protolink_bus.mesh.schedules import Schedules, StoredSchedule
from protolink_bus.triggers import on_schedule
from tests import processes
from tests.processes import record


def reporter(*crons):
    agent = Agent("reporter")

    @agent.handler
    async def handle(task, run):
        await run.step("report", record, task.prompt, id=task.id, idempotent=True)

    for cron in crons:
        on_schedule(agent, cron, tz="Europe/Berlin", name=cron, task=lambda time, cron=cron: f"{cron} {time:%d %R %Z}")
    return agent


def prepare(point=None, number=signal.SIGKILL):
    """In a worker: follow the test's clock, and send ourselves a signal when we first reach this point of a run."""
    now, save = Schedules.now, StoredSchedule.save

    def reach(reached):
        nonlocal point
        if reached == point:
            point = None
            os.kill(os.getpid(), number)

    async def now_by_file(self):
        ids.skipped = timedelta(seconds=float((processes._folder / "clock").read_text()))
        return await now(self)

    async def watched_save(self, new):
        was_starting = self.record and self.record.starting
        reach("made" if new.starting else "queued" if was_starting else "")
        await save(self, new)
        reach("claimed" if new.starting else "settled" if was_starting else "")

    Schedules.now, StoredSchedule.save = now_by_file, watched_save


def set_clock(workers, time):
    (new := workers.folder / "new").write_text(str((time - datetime.now(UTC)).total_seconds()))
    new.replace(workers.folder / "clock")


async def has_run_up_to(client, time):
    return all(each.next_run > time and each.last_state in (None, "completed") for each in await client.schedules())


NIGHTS = {
    "2031-03-29 23:45": {
        "30 2 * * *": ["30 03:00 CEST", "31 02:30 CEST"],
        "30 * * * *": ["30 01:30 CET", "30 03:30 CEST", "30 04:30 CEST", "31 02:30 CEST"],
    },
    "2031-10-25 23:45": {
        "30 2 * * *": ["26 02:30 CEST", "27 02:30 CET"],
        "30 * * * *": ["26 02:30 CEST", "26 02:30 CET", "26 03:30 CET", "27 02:30 CET"],
    },
}


@pytest.mark.parametrize("night", NIGHTS, ids=["spring", "autumn"])
async def test_a_schedule_runs_through_a_clock_change_and_killed_workers(workers, client, until, night):
    """Each hourly time kills the worker at another point of its run. Two replicas take over, and are killed too."""
    start, build = datetime.fromisoformat(night).replace(tzinfo=UTC), partial(reporter, *NIGHTS[night])
    next_night = 24.75 if "-03-" in night else 25.75
    set_clock(workers, start)
    for hours, point in (0.75, "claimed"), (1.75, "queued"), (2.75, "made"), (next_night, "settled"):
        doomed = await workers.start(build, partial(prepare, point))
        set_clock(workers, time := start + timedelta(hours=hours))
        assert await doomed.exited() == -signal.SIGKILL
        await asyncio.gather(workers.start(build, prepare), workers.start(build, prepare))
        await until(partial(has_run_up_to, client, time))
        workers.kill_all()
    expected = sorted(f"{cron} {time}" for cron, times in NIGHTS[night].items() for time in times)
    assert sorted(name for name, _ in {(each["name"], each["id"]) for each in workers.effects()}) == expected
    assert len(await client.list_tasks(state="completed")) == len(await client.list_tasks()) == len(expected)


@pytest.mark.parametrize("point", ["made", "claimed"])
async def test_a_frozen_replica_that_wakes_after_the_run_has_expired_does_not_start_it_again(
    workers, client, until, point
):
    start, build = datetime(2031, 1, 1, 0, 30, tzinfo=UTC), partial(reporter, "0 * * * *")
    set_clock(workers, start)
    frozen = await workers.start(build, partial(prepare, point, signal.SIGSTOP), retention=0.1)
    set_clock(workers, start + timedelta(hours=1))
    await until(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
    other = await workers.start(build, prepare, retention=0.1)

    async def has_expired():
        return workers.names() and not await client.list_tasks()

    await until(has_expired)
    other.kill()
    set_clock(workers, time := start + timedelta(hours=2))
    frozen.thaw()
    await until(lambda: len(workers.names()) > 1)
    await until(partial(has_run_up_to, client, time))
    assert workers.names() == ["0 * * * * 01 02:00 CET", "0 * * * * 01 03:00 CET"]


async def test_three_replicas_keep_each_second_by_the_real_clock_while_they_are_killed(workers, client, until):
    replicas = [await workers.start(each_second) for _ in range(3)]
    for count, replica in enumerate(replicas[:2], 1):
        await until(lambda count=count: len(workers.names()) >= count)
        replica.kill()
    await until(lambda: len(workers.names()) >= 4)
    replicas[2].kill()
    times = [datetime.fromisoformat(each.title).timestamp() for each in await client.list_tasks()]
    assert sorted(times) == [min(times) + number for number in range(len(times))]


def each_second():
    on_schedule(agent := reporter(), "* * * * * *", task=datetime.isoformat, overlap="allow", catch_up=100)
    return agent
