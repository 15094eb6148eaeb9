import sqlite3
import uuid
from contextlib import closing

import pytest

from protolink_bus import AgentClient, RunContext, Task, Worker
from protolink_bus.errors import NotFoundError, UsageError
from protolink_bus.storage import StorageError
from protolink_bus.telemetry import RunStore, feed
from tests.telemetry.crew import crew


async def test_the_store_gives_what_the_client_gave(serve, client, tmp_path):
    worker = await serve(*crew(), sinks=[RunStore(tmp_path / "runs?.db")])
    task = await client.send_task("lead", "Open it")
    await worker.stop()
    store, tree = RunStore(tmp_path / "runs?.db"), await client.get_tree(task.id)
    assert await store.get_task(task.id) == await client.get_task(task.id)
    assert await store.get_tree(task.id) == tree
    assert await store.get_tree(tree[1].id) == tree[1:]
    events = [each async for each in client.events(task.id, follow=False)]
    assert [each async for each in store.events(task.id)] == events
    with pytest.raises(NotFoundError):
        await store.get_tree("missing")


async def test_lists_filter_and_page_as_the_clients_do(serve, client, tmp_path):
    await serve(*crew())
    for number in range(4):
        context = RunContext(session_id=f"s{number % 2}", metadata={"n": number}, tenant="acme" if number else None)
        await client.ask("lead", f"Straße {number}%", context=context)
    await client.send_task("vault", "It has no model")
    store = RunStore(tmp_path / "runs.db")
    for name in "first", "again":
        await feed(client, name, store, follow=False)
    filters = [{}, {"children": True}, {"agent": "vault"}, {"state": "rejected"}, {"session_id": "s1"}]
    for given in [*filters, {"search": "STRASSE 2%"}, {"metadata": {"n": 3}}, {"tenant": "acme"}]:
        rows = [(row.id, row.title, row.state) for row in await store.list_tasks(**given)]
        assert rows and rows == [(row.id, row.title, row.state) for row in await client.list_tasks(**given)]
    everything, first = await store.list_tasks(), await store.list_tasks(limit=2)
    assert first + await store.list_tasks(before=first[-1].cursor) == everything
    assert await store.list_tasks(since=everything[2].created_at, until=everything[0].created_at) == everything[1:3]


async def test_an_id_that_comes_again_replaces_nothing(tmp_path):
    store = RunStore(tmp_path / "runs.db")
    for prompt in "Monday", "Tuesday":
        url = f"memory://{uuid.uuid4().hex}"
        async with Worker(*crew(), url=url, sinks=[store]), AgentClient(url) as client:
            await client.ask("lead", Task.create_infer(prompt, id="daily"))
    assert [row.title for row in await store.list_tasks()] == ["Tuesday", "Monday"]
    assert [(task.agent, task.prompt[:7]) for task in await store.get_tree("daily")][:2] == [
        ("lead", "Tuesday"),
        ("clerk", "PRIVATE"),
    ]
    assert len(await store.get_tree("daily")) == 3


async def test_a_wrong_file_is_named_and_left_alone(tmp_path):
    with pytest.raises(StorageError, match=r"missing\.db"):
        await RunStore(tmp_path / "missing.db").list_tasks()
    assert not list(tmp_path.iterdir())
    with closing(sqlite3.connect(tmp_path / "other.db")) as db:
        db.execute("CREATE TABLE other (x)")
    with pytest.raises(StorageError, match="no such table"):
        await RunStore(tmp_path / "other.db").get_task("a")
    with pytest.raises(UsageError, match="table_prefix"):
        RunStore(table_prefix="a; DROP TABLE b")


async def test_a_later_format_is_refused_and_left_alone(serve, client, tmp_path):
    store = RunStore(tmp_path / "runs.db")
    await feed(client, "archive", store, follow=False)
    with closing(sqlite3.connect(store.path)) as db, db:
        db.execute("UPDATE protolink_archive_format SET version = 2")
    before = store.path.read_bytes()
    for call in store.list_tasks(), store.get_task("a"), serve(*crew(), sinks=[store]):
        with pytest.raises(StorageError, match=r"runs\.db has format 2.*Upgrade"):
            await call
    assert store.path.read_bytes() == before
