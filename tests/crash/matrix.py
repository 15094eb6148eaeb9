"""`kill -9` just before and just after every commit of a run. A restarted worker must bring each to the same end.

Effects whose names begin with "pay" are not idempotent.
"""

import asyncio
import signal
import uuid
from contextlib import AsyncExitStack, asynccontextmanager

from protolink_bus import AgentClient
from tests.crash.checks import assert_whole, drained
from tests.crash.faults import Crash
from tests.processes import Workers

AT_ONCE = 16
RESULTS = ("action.completed", "llm.call.completed")


async def finish(client, workers, task_id):
    """Play the operator until the task ends, settling unknown outcomes by the outside record."""
    while not (task := await client.wait(task_id)).state.ended:
        for request in task.requests:
            if request.kind == "approval":
                await client.approve(request.id)
            elif request.kind == "question":
                await client.reply(request.id, "yes")
            elif paid := [each["mark"] for each in workers.effects() if each["name"].startswith("pay")]:
                await client.settle(request.id, result=paid[0])
            else:
                await client.settle(request.id, retry=True)
    return task


def last_marks(workers):
    return {each["name"]: each["mark"] for each in workers.effects()}


@asynccontextmanager
async def restarting(agents, client, workers, victim):
    """Start a successor when the victim dies. Gives the results that were stored by then, and the count of effects."""
    at_death = {"results": "", "effects": 0}

    async def restart():
        assert await victim.exited() == -signal.SIGKILL
        events = [each async for each in client.stored_events(follow=False)]
        at_death["results"] = repr([each.payload for each in events if each.type in RESULTS])
        at_death["effects"] = len(workers.effects())
        await workers.start(agents)

    async with asyncio.TaskGroup() as group:
        supervisor = group.create_task(restart())
        yield at_death
        supervisor.cancel()


async def play(agents, scenario, crash, url, folder, linger):
    """Run the scenario in a mesh of its own. Gives the victim's commits, and whether it died."""
    mesh = {"url": url, "namespace": uuid.uuid4().hex[:12]}
    async with AsyncExitStack() as stack:
        workers = stack.enter_context(Workers(folder / mesh["namespace"], lease=0.5, linger=linger, **mesh))
        commits = workers.folder / "commits"
        try:
            client = await stack.enter_async_context(AgentClient(**mesh))
            victim = await workers.start(agents, crash)
            async with asyncio.timeout(90), restarting(agents, client, workers, victim) as at_death:
                await scenario(client, workers)
                await drained(client)
            before, after = workers.effects()[: at_death["effects"]], workers.effects()[at_death["effects"] :]
            recorded = {each["name"] for each in before if each["mark"] in at_death["results"]}
            assert not recorded & {each["name"] for each in after}, "a recorded call ran again"
            assert sum(name.startswith("pay") for name in workers.names()) <= 1
            assert_whole([each async for each in client.stored_events(follow=False)])
            assert await client.inbox() == []
        except BaseException as error:
            error.add_note(f"Killed {crash.side} commit {crash.number}: {commits.exists() and commits.read_text()}")
            raise
        return commits.read_text().splitlines(), victim.exit_code is not None


async def crash_everywhere(agents, scenario, url, folder, linger, points):
    """`points` are words of commits, each of which must have been hit from both sides."""
    room, hit = asyncio.Semaphore(AT_ONCE), {"before": [], "after": []}

    async def crash_at(number, side, named=""):
        async with room:
            commits, died = await play(agents, scenario, Crash(number, side, named), url, folder, linger)
        hit[side] += commits[-1:] if died else []

    def missed():
        return [(side, point) for side in hit for point in points if not any(point in each for each in hit[side])]

    commits, _ = await play(agents, scenario, Crash(), url, folder, linger)
    async with asyncio.TaskGroup() as group:
        for number in range(1, len(commits) + 1):
            for side in hit:
                group.create_task(crash_at(number, side))
    # Events are batched a little differently from run to run, so a number does not always name the same commit.
    for _ in range(10):
        await asyncio.gather(*(crash_at(1, side, point) for side, point in missed()))
    assert missed() == []
