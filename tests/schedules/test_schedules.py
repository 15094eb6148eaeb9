import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from protolink_bus import Agent, RunContext, Task
from protolink_bus.errors import NotFoundError, UsageError
from protolink_bus.flows import Pipeline
from protolink_bus.triggers import on_schedule, schedule
from tests.flows.making import echo

HOUR, DAY = timedelta(hours=1), timedelta(days=1)


def reporter(cron="0 * * * *", takes=None, name="reporter", **options):
    """Its runs take this long, and it keeps their prompts in `ran`. With no `cron` it has no schedule."""
    agent = Agent(name)
    agent.ran = []

    @agent.handler
    async def handle(task, run):
        await run.step("report", agent.ran.append, task.prompt)
        if takes:
            await run.sleep(takes)

    if cron:
        on_schedule(agent, cron, **{"task": lambda time: f"{time:%H:%M}"} | options)
    return agent


async def shown(mesh):
    [found] = await mesh.client.schedules()
    return found


def at(hour):
    return datetime(2031, 1, 1, hour, tzinfo=UTC)


async def test_each_time_starts_one_task_among_replicas_and_none_is_from_before_the_first_deploy(mesh):
    agent = reporter()
    for _ in range(3):
        await mesh.serve(agent)
    assert ((await shown(mesh)).next_run, (await shown(mesh)).last_run) == (at(1), None)
    await mesh.skip(3 * HOUR)
    assert agent.ran == ["01:00", "02:00", "03:00"]
    found = await shown(mesh)
    assert (found.next_run, found.last_run, found.last_state) == (at(4), at(3), "completed")
    task = await mesh.client.get_task(found.last_task_id)
    assert task.context.metadata == {"trigger": "schedule", "scheduled_at": "2031-01-01T03:00:00+00:00"}


async def test_a_prompt_a_task_and_a_function_that_passes_times_over(mesh):
    flow = Pipeline([member := echo("member")], name="cards")  # a name that the registry's keys use
    on_schedule(flow, "0 1 * * *", task="prompt")
    on_schedule(flow, "0 2,3 * * *", task=Task.create("task", context=RunContext(tenant="acme")), name="b.c")
    on_schedule(flow, "0 4,5 * * *", task=lambda time: None if time.hour == 4 else "function", name="cards")
    await mesh.serve(flow)
    await mesh.skip(5 * HOUR)
    seen = [(each.prompt, each.context.tenant) for each in member.seen]
    assert seen == [("prompt", None), ("task", "acme"), ("task", "acme"), ("function", None)]
    assert [each.last_run for each in await mesh.client.schedules(flow)] == [at(1), at(3), at(5)]
    assert await mesh.client.schedules("member") == []
    with pytest.raises(NotFoundError, match="Did you mean 'cards'"):
        await mesh.client.schedules("card")


@pytest.mark.parametrize(
    ("overlap", "ran", "skipped"),
    [
        ("skip", ["01:00", "04:00"], at(5)),
        ("wait", ["01:00", "03:00", "05:00"], None),
        ("allow", ["01:00", "02:00", "03:00", "04:00", "05:00"], None),
    ],
)
async def test_a_time_that_comes_while_the_last_run_is_unfinished(mesh, overlap, ran, skipped):
    await mesh.serve(agent := reporter(takes=2.2 * HOUR, overlap=overlap))
    await mesh.skip(5 * HOUR)
    assert (agent.ran, (await shown(mesh)).last_skipped) == (ran, skipped)


@pytest.mark.parametrize(("catch_up", "ran"), [(0, []), (1, ["05:00"]), (3, ["03:00", "04:00", "05:00"])])
async def test_after_downtime_the_latest_missed_times_run_one_after_another(mesh, set_clock, catch_up, ran):
    agent = reporter(takes=60, catch_up=catch_up)
    await (await mesh.serve(agent)).stop()
    set_clock("2031-01-08 05:30")
    await mesh.serve(agent)
    await mesh.skip(30)
    assert agent.ran == ran[:1]
    await mesh.skip(HOUR)
    assert agent.ran == [*ran, "06:00"]


async def test_catching_up_does_not_skip_a_time_that_has_only_just_come(mesh, set_clock):
    agent = reporter(takes=10, catch_up=3)
    await (await mesh.serve(agent)).stop()
    set_clock("2031-01-01 03:00:05")
    await mesh.serve(agent)
    await mesh.skip(40)
    await mesh.skip(1)
    assert agent.ran == ["01:00", "02:00", "03:00"]


async def test_a_missed_time_waits_for_a_run_that_the_downtime_has_cut_short(mesh, set_clock):
    worker = await mesh.serve(agent := reporter(takes=2.75 * HOUR))
    await mesh.skip(HOUR)
    await worker.stop()
    set_clock("2031-01-01 03:30")
    await mesh.serve(agent)
    await mesh.skip(60)
    assert (agent.ran, (await shown(mesh)).next_run) == (["01:00"], at(2))
    await mesh.skip(20 * 60)
    assert agent.ran == ["01:00", "03:00"]


async def test_a_clock_that_is_set_back_runs_no_time_again(mesh, set_clock):
    await mesh.serve(agent := reporter(), retention=0.01)
    await mesh.skip(2 * HOUR)
    while await mesh.client.list_tasks():  # so that their ids stop nothing
        await asyncio.sleep(0.02)
    assert ((await shown(mesh)).last_run, (await shown(mesh)).last_state) == (at(2), None)
    set_clock("2031-01-01 00:10")
    await mesh.skip(3 * HOUR)
    assert agent.ran == ["01:00", "02:00", "03:00"]


@pytest.mark.parametrize(
    ("cron", "tz", "deployed", "ran"),
    [
        ("0 1 * * *", "UTC", "01:30", []),
        ("0 2 * * *", "Europe/Berlin", "01:30", []),
        ("0 2 * * MON-FRI", "UTC", "02:30", ["02:00"]),
    ],
)
async def test_a_changed_schedule_catches_up_only_if_the_old_one_had_missed_a_time(
    mesh, set_clock, cron, tz, deployed, ran
):
    await (await mesh.serve(reporter("0 2 * * *"))).stop()
    set_clock(f"2031-01-01 {deployed}")
    await mesh.serve(agent := reporter(cron, tz=tz))
    await mesh.skip(HOUR)
    assert agent.ran == ran
    await mesh.skip(DAY)
    assert len(agent.ran) == len(ran) + 1


async def test_of_two_deploys_the_newer_counts_for_as_long_as_it_is_up(mesh):
    old, new = reporter("0,20 * * * *"), reporter("0,40 * * * *")
    await mesh.serve(old)
    newer = await mesh.serve(new)
    await mesh.skip(HOUR)
    assert sorted(old.ran + new.ran) == ["00:40", "01:00"]
    await newer.stop()
    await mesh.skip(HOUR)
    assert sorted(old.ran + new.ran) == ["00:40", "01:00", "02:00", "02:20"]
    assert (await shown(mesh)).cron == "0,20 * * * *"


@pytest.mark.parametrize(("away", "ran"), [(2 * HOUR, "03:00"), (HOUR / 2 + timedelta(seconds=5), "02:00")])
async def test_a_removed_schedule_stops_and_has_missed_nothing_when_it_comes_back(mesh, away, ran):
    agent, without = reporter(), reporter(None)
    old = await mesh.serve(agent)
    await mesh.serve(without)
    await mesh.skip(away)
    assert await mesh.client.schedules() == []
    await old.stop()
    await mesh.serve(agent)
    await mesh.skip(HOUR)
    assert agent.ran + without.ran == [ran]


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (lambda: {}["a secret"], "task= failed with KeyError"),
        (lambda: 5, "task= failed with UsageError"),
        (lambda: asyncio.Event().wait(), "task= failed with TimeoutError"),
        (lambda: Task.create("hi", metadata={"no JSON": object()}), "its task was refused as "),
    ],
)
async def test_a_time_that_starts_no_task_is_shown_and_tried_again(mesh, monkeypatch, caplog, fault, problem):
    faults = [fault]
    monkeypatch.setattr(schedule, "MAKING_TIMEOUT", 0.3)
    await mesh.serve(agent := reporter(task=lambda time: faults[0]() if faults else f"{time:%H:%M}"))
    await mesh.skip(0.6 * HOUR)
    assert (await shown(mesh)).problem.startswith(problem) and (await shown(mesh)).next_run == at(1)
    assert "a scheduled time started no task" in caplog.text
    faults.clear()
    await mesh.skip(HOUR)
    assert (agent.ran, (await shown(mesh)).problem) == (["01:00", "02:00"], None)


async def test_junk_in_the_registry_is_no_schedule(mesh):
    await mesh.serve(Agent("other", capabilities={"schedules": True}), agent := reporter())
    names = mesh.client.mesh.subjects
    key = f"{names.registry}.agents.reporter.schedules.schedule"
    await mesh.client.mesh.bus.append(names.registry_stream, key, b"junk")
    assert (await shown(mesh)).agent == "reporter"
    await mesh.skip(HOUR)
    assert agent.ran == ["01:00"]


@pytest.mark.parametrize(
    ("cron", "options", "message"),
    [
        ("0 25 * * *", {}, "bad hour"),
        ("@daily", {}, "five fields"),
        (HOUR, {}, "no cron expression"),
        ("0 0 30 2 *", {}, "bad day-of-month"),
        ("0 0 */20 2 MON#2", {}, "never fire"),
        ("0 2 * * *", {"tz": "Europe/Berln"}, "Did you mean 'Europe/Berlin'"),
        ("0 2 * * *", {"tz": "Europe"}, "no time zone"),
        ("0 2 * * *", {"tz": ""}, "no time zone"),
        ("0 2 * * *", {"tz": "localtime"}, "name of a time zone"),
        ("0 2 * * *", {"tz": UTC}, "name of a time zone"),
        ("0 2 * * *", {"task": lambda: "hi"}, "takes the scheduled time"),
        ("0 2 * * *", {"task": None}, "task= is a prompt"),
        ("0 2 * * *", {"catch_up": True}, "catch_up must be a whole number"),
        ("0 2 * * *", {"catch_up": 1001}, "at most 1000"),
        ("0 2 * * *", {"overlap": "queue"}, "'skip', 'wait' or 'allow'"),
        ("0 2 * * *", {"overlap": "wait", "catch_up": 0}, "Leave one of them out"),
        ("0 2 * * *", {}, "name="),
    ],
)
def test_a_mistake_is_named(cron, options, message):
    with pytest.raises(UsageError, match=message):
        on_schedule(reporter(), cron, **{"task": "hi"} | options)
