import pytest

from tests.crash.checks import parked, requests


@pytest.fixture
def deploy(serve):
    """`await deploy(*agents)` replaces the worker with one that parks a task as soon as it can."""
    serving = []

    async def deploy(*agents, **options):
        while serving:
            await serving.pop().stop()
        serving.append(await serve(*agents, **{"linger": 0, **options}))
        return serving[0]

    return deploy


@pytest.fixture
def asks(client):
    """`await asks(agent, task)` gives the id of a task that is parked at its question."""

    async def asks(agent, task="go"):
        await requests(client, task_id := await client.submit(agent, task))
        await parked(client, task_id)
        return task_id

    return asks


@pytest.fixture
def answer(client):
    """`await answer(task_id)` says yes, and gives the task once it has ended or asks again."""

    async def answer(task_id):
        await client.reply(task_id, "yes")
        return await client.wait(task_id, timeout=30)

    return answer


@pytest.fixture
def stopped(client, until):
    """`await stopped(task_id)` says yes, and gives the reason why the task does not go on."""

    async def reason(task_id):
        task = await client.get_task(task_id)
        assert not task.state.ended
        return "It recorded" in (task.status_message or "") or "This code" in (task.status_message or "")

    async def stopped(task_id):
        await client.reply(task_id, "yes")
        await until(lambda: reason(task_id))
        return (await client.get_task(task_id)).status_message

    return stopped
