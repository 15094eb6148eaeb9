import random
from datetime import UTC, datetime, timedelta
from itertools import takewhile

import pytest

from protolink_bus.triggers.timetable import Timetable

MINUTE = timedelta(minutes=1)
CHANGES = [
    ("Europe/Berlin", "2031-03-30"),
    ("Europe/Berlin", "2031-10-26"),
    ("America/Santiago", "2024-04-07"),  # at midnight
    ("America/Santiago", "2024-09-08"),
    ("Australia/Lord_Howe", "2024-04-06"),  # by half an hour
    ("Australia/Lord_Howe", "2024-10-05"),
    ("Antarctica/Troll", "2024-03-31"),  # by two hours
    ("Antarctica/Troll", "2024-10-27"),
    ("Europe/Dublin", "2024-10-27"),  # whose winter is the exception
]


def by_watching_the_clock(zone, minutes, hours, start, end):
    """The rule of the docs, applied to each minute in turn."""
    moment, reached = start, start.astimezone(zone).replace(tzinfo=None)
    while (moment := moment + MINUTE) <= end:
        wall = moment.astimezone(zone).replace(tzinfo=None)
        passed = [reached + MINUTE * n for n in range(1, (wall - reached) // MINUTE + 1)]
        reached = max(reached, wall)
        if any(each.minute in minutes and each.hour in hours for each in ([wall] if len(hours) == 24 else passed)):
            yield moment


@pytest.mark.parametrize(("tz", "day"), CHANGES)
def test_it_agrees_with_one_who_watches_the_clock_from_wherever_it_is_asked(tz, day):
    chance = random.Random(tz + day)
    start = datetime.fromisoformat(day).replace(tzinfo=UTC) - timedelta(days=1)
    end = start + timedelta(days=3)
    for round in range(6):
        minutes = chance.sample([0, 15, 29, 30, 45, 59], chance.randint(1, 3))
        hours = range(24) if round % 3 == 0 else chance.sample([23, 0, 1, 2, 3], chance.randint(1, 3))
        cron = f"{'0 ' * (round % 2)}{','.join(map(str, minutes))} {','.join(map(str, hours))} * * *"
        timetable = Timetable(cron, tz)
        expected = list(by_watching_the_clock(timetable.zone, minutes, hours, start, end))
        assert list(takewhile(lambda each: each <= end, timetable.after(start))) == expected, cron
        moment = start
        while (moment := moment + timedelta(seconds=chance.uniform(1, 2400))) < expected[-1]:
            assert timetable.next_after(moment) == next(each for each in expected if each > moment), (cron, moment)
            if chance.random() < 0.1:
                count = chance.randint(1, 4)
                assert timetable.latest(count, start, moment) == [each for each in expected if each <= moment][-count:]


@pytest.mark.timeout(10)  # to go through them all takes an hour
def test_the_latest_of_ten_years_of_seconds_are_found_at_once():
    until = datetime(2031, 10, 26, 0, 59, 59, 5000, UTC)
    found = Timetable("* * * * * *", "Europe/Berlin").latest(2, until - timedelta(days=3650), until)
    assert [f"{each:%F %T}" for each in found] == ["2031-10-26 00:59:58", "2031-10-26 00:59:59"]
