"""An agent whose tasks work until the test lets them go, and a search of all that a mesh has stored."""

import asyncio
from collections import defaultdict

from protolink_bus import Agent, RunContext, Task


def of(tenant=None, **context):
    return {"context": RunContext(tenant=tenant, **context)}


def desk(*limits, name="desk", **options):
    """A prompt is a name and then orders, such as "a hold ask hold". `log` has each piece of work that began."""
    agent = Agent(name, limits=limits, **options)
    agent.log, agent.at_work, agent.most, gates = [], [], 0, defaultdict(asyncio.Event)
    agent.release = lambda *names: [gates[each].set() for each in names]

    async def work(name, holds):
        agent.log.append(name)
        agent.at_work.append(name)
        agent.most = max(agent.most, len(agent.at_work))
        try:
            await (gates[name].wait() if holds else asyncio.sleep(0))
        finally:
            agent.at_work.remove(name)

    @agent.handler
    async def handle(task, run):
        name, *orders = task.prompt.split()
        for order in orders or ["work"]:
            match order:
                case "work" | "hold":
                    await run.step(order, work, name, order == "hold", idempotent=True)
                case "ask":
                    await run.ask("Well?")
                case "sleep":
                    await run.sleep(3600)
                case "fail":
                    raise ValueError("It has failed.")
                case "child":
                    await run.call(agent.name, Task.create(f"{name}-child"))
                case "guarded":
                    try:
                        await run.ask("Well?")
                    finally:
                        await run.step("tidy", work, f"{name}-tidy", False, idempotent=True)
        return name

    return agent


async def held(client, task_id):
    """Wait until a limit holds the task back, and give the task."""
    while "waits for a place" not in ((task := await client.get_task(task_id)).status_message or ""):
        await asyncio.sleep(0.01)
    return task


async def results(client, ids):
    return [(await client.wait(each, until_end=True)).result for each in ids]


async def subjects_with(client, text):
    """Of the messages in any of the mesh's streams that have this text in their subject or data."""
    bus, found = client.mesh.bus, []
    for stream in client.mesh.subjects.streams:
        for pattern in stream.subjects:
            messages = bus.scan(stream.name, pattern)
            found += [each.subject async for each in messages if text in each.subject or text.encode() in each.data]
    return found
