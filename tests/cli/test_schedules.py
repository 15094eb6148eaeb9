import re

from protolink_bus import Worker
from protolink_bus.triggers import on_schedule
from tests.flows.making import echo, fail


async def test_the_next_and_last_runs_are_shown(empty, nats, until):
    assert "No schedules" in empty("agents", "schedules").stderr
    agent = echo("reporter")
    on_schedule(agent, "* * * * * *", task=lambda time: None if agent.seen else "Tick.", name="often")
    on_schedule(agent, "30 2 1 1 *", tz="Asia/Tokyo", task="A new year.", name="yearly")
    on_schedule(agent, "* * * * * *", task=fail, name="broken")
    async with Worker(agent, **nats) as worker:

        async def has_settled():
            often, broken = [(await worker.mesh.schedules.load("reporter", n)).record for n in ("often", "broken")]
            return agent.seen and often.last and broken.problem

        await until(has_settled)
    listed = empty("agents").stdout
    assert re.search(r"often .* UTC .*\(completed\)", listed)
    assert re.search(r"yearly +30 2 1 1 \* +Asia/Tokyo +\d{4}-01-01 02:30 \(in .*\) +none", listed)
    assert re.search(r"broken .* task= failed with RuntimeError", listed)
    assert agent.seen[0].id in empty("agents", "show", "reporter").stdout
    found = {each["name"]: each for each in empty.json("agents", "schedules", "reporter")}
    assert found["yearly"]["next_run"].endswith("-12-31T17:30:00Z")
    assert found["often"]["last_task_id"] == agent.seen[0].id
    assert "Did you mean 'reporter'" in empty("agents", "schedules", "reporer", status=2).stderr
