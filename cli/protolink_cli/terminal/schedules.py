"""Schedules, with their next and last runs by the clock of each one's own zone."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from protolink_bus.data.schedules import Schedule
from protolink_cli.terminal.output import STATE_STYLES, note, print_json, print_table
from protolink_cli.terminal.text import ago, duration

_HEADER = ("AGENT", "SCHEDULE", "CRON", "ZONE", "NEXT RUN", "LAST RUN", "NOTE")


def print_schedules(schedules: list[Schedule], json: bool) -> None:
    if json:
        print_json(schedules)
    elif schedules:
        print_table(_HEADER, map(_row, schedules))
    else:
        note("No schedules found.")


def describe(schedule: Schedule) -> str:
    lines = [
        f"{schedule.name}: {schedule.cron} in {schedule.tz}",
        f"next run: {_next(schedule)[0]}",
        f"last run: {_last(schedule)[0]}" + (f", task {schedule.last_task_id}" if schedule.last_task_id else ""),
        _note(schedule),
    ]
    return "\n  ".join(filter(None, lines))


def _row(schedule: Schedule) -> list[str | tuple[str, str]]:
    runs = _next(schedule), _last(schedule), (_note(schedule), "yellow")
    return [schedule.agent, schedule.name, schedule.cron, schedule.tz, *runs]


def _next(schedule: Schedule) -> tuple[str, str]:
    if (time := schedule.next_run) is None:
        return "none", ""
    if (left := (time - datetime.now(UTC)).total_seconds()) < -1:
        return f"{_local(time, schedule)} (due {ago(time)})", "yellow"
    return f"{_local(time, schedule)} (in {duration(left)})", ""


def _last(schedule: Schedule) -> tuple[str, str]:
    if schedule.last_run is None:
        return "none", ""
    state = schedule.last_state or "no longer kept"
    return f"{_local(schedule.last_run, schedule)} ({state})", STATE_STYLES.get(state, "")


def _note(schedule: Schedule) -> str:
    if schedule.problem:
        return f"{schedule.problem}; see the worker's log"
    skipped, last = schedule.last_skipped, schedule.last_run
    return f"skipped {_local(skipped, schedule)}" if skipped and (last is None or skipped > last) else ""


def _local(time: datetime, schedule: Schedule) -> str:
    try:
        text, zone = f"{time.astimezone(ZoneInfo(schedule.tz)):%Y-%m-%d %H:%M:%S}", ""
    except (ZoneInfoNotFoundError, ValueError, OSError):  # the worker knows a zone that we do not
        text, zone = f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S}", " UTC"
    return text.removesuffix(":00") + zone
