from protolink_bus.mesh import precedence
from protolink_bus.mesh.subjects import HIGH, LANES, PLAIN
from tests.tenants.making import desk, of, results


async def while_down(mesh, agent, tasks):
    """Submit each prompt with its context, and only then give them a worker with one slot."""
    await (await mesh.serve(agent)).stop()
    ids = [await mesh.client.submit("desk", prompt, **of(**context)) for prompt, context in tasks]
    await mesh.serve(agent, max_concurrency=1)
    await results(mesh.client, ids)
    return agent.log


async def test_high_goes_before_normal_and_normal_before_low(mesh):
    tasks = [(f"{each}{number}", {"priority": each}) for number in range(3) for each in ("low", "normal", "high")]
    log = await while_down(mesh, desk(), [*tasks, ("tenant", {"tenant": "acme"})])
    assert 3 <= log.index("tenant") <= 6
    log.remove("tenant")
    assert log == [f"{each}{number}" for each in ("high", "normal", "low") for number in range(3)]


async def test_an_urgent_task_overtakes_a_backlog_in_a_worker_that_is_busy(mesh, until):
    await mesh.serve(agent := desk(), max_concurrency=1)
    ids = [await mesh.client.submit("desk", "first hold")]
    await until(lambda: agent.at_work)
    ids += [await mesh.client.submit("desk", f"t{number}") for number in range(60)]
    ids.append(await mesh.client.submit("desk", "urgent", **of(priority="high")))

    async def is_heard_of():
        return any(await mesh.client.mesh.queues.backlog("desk", HIGH))

    await until(is_heard_of)
    agent.release("first")
    await results(mesh.client, ids)
    assert agent.log[:2] == ["first", "urgent"]


async def test_low_is_not_starved(mesh, monkeypatch):
    monkeypatch.setattr(precedence, "PATIENCE", 0)
    tasks = [("low", {"priority": "low"}), *((f"t{number}", {"priority": "high"}) for number in range(40))]
    assert 10 <= (await while_down(mesh, desk(), tasks)).index("low") <= 22


async def test_a_conversation_keeps_its_order(mesh):
    priorities = ["low", "high", "normal", "high", "low", "high"]
    tasks = [(f"t{number}", {"priority": each, "session_id": "s"}) for number, each in enumerate(priorities)]
    assert await while_down(mesh, desk(), tasks) == [prompt for prompt, _ in tasks]


async def test_the_queues_depth_counts_every_priority_and_no_delayed_task(mesh):
    await (await mesh.serve(desk())).stop()
    for context in of(), of("acme"), of(priority="high"), of(priority="low"):
        await mesh.client.submit("desk", "a", **context)
        await mesh.client.submit("desk", "later", **context, delay=60)
    assert await mesh.client.queue_depth("desk") == 4


async def test_an_agent_that_gets_only_plain_tasks_reads_only_one_lane(mesh):
    worker = await mesh.serve(desk())
    await mesh.client.ask("desk", "a")
    assert list(worker._dispatchers[0].intake.lanes._lanes) == [PLAIN] != list(LANES)
