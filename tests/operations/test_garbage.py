"""Seeded garbage on every subject of the contract: damaged copies of a real run's messages, and noise."""

import asyncio
import itertools
import json
import os
import random
from contextlib import suppress

import msgspec
import nats
import pytest

from protolink_bus import Agent, AgentClient, Task, Worker
from protolink_bus.data.wire import JournalEntry
from protolink_bus.engine.script import Recording, Script
from protolink_bus.errors import NotFoundError, TooLargeError
from protolink_bus.mesh.history import check
from tests.contract import contract, mixed
from tests.nats_server import NatsServer

NOISE = [b"", b"null", b"[]", b"{}", b'"x"', b"\xff\xfe", b'{"task":', b"[" * 5000, b'{"$object":1}', b'{"a":"\xff"}']
NOISE += [b'{"$object":"a.>","digest":""}', b'{"$object":"a.b","digest":""}', b'{"lease":1e999,"agents":{}}']
ODD = [None, True, -1, 0, 2**63, 1e308, "", "*", "a.b >", "~", "\0", "x" * 6000, [], [[]], [1], {}, {"a": 1}]
ODD += ["0001-01-01T00:00:00", "9999-12-31T23:59:59Z", "completed", "task.status"]
TOKENS = ["=", "=FF", "=2", "é", "root", "-", "0", "²", "9" * 30, "x" * 300]


@pytest.fixture(scope="module")
def traffic(tmp_path_factory):
    """Real messages, by channel."""

    async def record(url):
        async with mixed.recording(url) as heard:
            await mixed.run(url)
        return heard

    with NatsServer(tmp_path_factory.mktemp("traffic")) as server:
        heard = asyncio.run(record(server.url))
    channels = {}
    for subject, data in heard:
        if len(data) < 10_000:
            channels.setdefault(contract.channel_of(subject), []).append((subject, data))
    return channels


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def damage(rng, subject, data):
    if rng.random() < 0.2:
        tokens = subject.split(".")
        at = rng.randrange(3, len(tokens))
        tokens[at : at + 1] = rng.choices(TOKENS, k=rng.choice([0, 1, 1, 1, 2]))
        return ".".join(tokens), data
    with suppress(ValueError, IndexError):
        body = json.loads(data)
        holder, key = rng.choice(list(places(body)))
        if rng.random() < 0.3:
            del holder[key]
        else:
            holder[key] = rng.choice(ODD)
        if rng.random() < 0.85:
            return subject, json.dumps(body, separators=(",", ":")).encode()
    return subject, rng.choice([*NOISE, rng.randbytes(40), data[: len(data) // 2]])


async def read_everything(client, ids):
    """A reader may be told that a task is not there, but never fails for another's garbage."""
    await client.list_tasks(children=True, limit=None)
    await client.inbox()
    await client.discover(down=True)
    await client.consumers()
    assert [(each.severity, each.root_id) async for each in client.stored_events(follow=False)]
    for id in ids:
        with suppress(NotFoundError):
            await client.get_tree(id)
            [event async for event in client.events(id, follow=False)]


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_SEEDS", 2))))
async def test_garbage_stops_no_worker_and_no_reader(server, traffic, seed, caplog, until):
    rng, url = random.Random(seed), server.url
    agents = mixed.clerk(), mixed.desk(), mixed.thinker(), mixed.flows()
    link, live, stored = await nats.connect(url), [], []

    async def follow(events, into):
        async for event in events:
            into.append((event.task_id, event.severity, event.final))

    async with Worker(*agents, url=url, linger=0, drain_timeout=0.1), AgentClient(url) as client:
        followers = [
            asyncio.create_task(follow(*each))
            for each in ((client.live_events(), live), (client.stored_events(), stored))
        ]
        waiting = await client.send_task("clerk", mixed.save())
        # Journals come in their order, so that damage also lands in the middle of what is otherwise whole.
        messages = [damage(rng, *each) if rng.random() < 0.3 else each for each in traffic["journal"]]
        messages += [damage(rng, *rng.choice(some)) for some in traffic.values() for _ in range(40)]
        messages += [(client.mesh.subjects.journal(waiting.id, "clerk"), noise) for noise in NOISE]
        for subject, data in messages:
            if ".cards." in subject:  # a write there replaces the card, whatever it holds
                subject += "2"
            await link.publish(subject, data)
        await link.drain()

        await client.approve(waiting.requests[0].id)
        assert (await client.wait(waiting.id, timeout=60)).result == "saved"
        last = await client.send_task("thinker", Task.create_infer("Greet.", session_id="new"), timeout=60)
        assert last.result == "The clerk said hi."
        await read_everything(client, {subject.split(".")[3] for subject, _ in traffic["journal"]})
        for follower, seen in zip(followers, (live, stored), strict=True):
            await until(lambda: follower.done() or (last.id, "info", True) in seen)  # noqa: B023
            assert follower.cancel(), follower.exception()
    assert [record.getMessage()[-900:] for record in caplog.records if record.levelname == "ERROR"] == []


async def test_no_damage_to_the_record_of_a_replay_gets_past_the_reader(server):
    """The scheduler reads these outside the task's code, where an error would be the worker's."""
    agent = Agent("racer")

    @agent.handler
    async def handle(task, run):
        spun = asyncio.create_task(run.step("spin", str))
        while not spun.done():
            await asyncio.sleep(0)
        await asyncio.gather(asyncio.sleep(0.01), run.step("same", str), run.step("same", str))
        await asyncio.wait_for(run.ask("Well?"), 3600)

    async with Worker(agent, url=server.url), AgentClient(server.url) as client:
        task = await client.send_task("racer", "go")
        events = [msgspec.to_builtins(each) async for each in client.events(task.id, follow=False)]
    assert all(f'"{name}"' in json.dumps(events) for name in ("series", "set", "fired", "after_callbacks", "branch"))

    refused = 0
    for (holder, key), odd in itertools.product(list(places(events)), [*ODD, "a#b"]):
        whole, holder[key] = holder[key], odd
        try:
            entry = msgspec.convert({"state": "working", "replica": "", "events": events}, JournalEntry)
            check(entry, task.id)
        except (msgspec.ValidationError, ValueError):
            refused += 1
        else:
            for script in map(Script, Recording(entry.events).scopes.values()):
                assert all(isinstance(mark.after, int | None) for mark in script.marks)
                assert all(due.tzinfo for due in script.pending.values())
        holder[key] = whole
    assert refused


async def test_a_subject_that_the_server_would_hang_up_on_is_not_sent(server):
    async with Worker(mixed.clerk(), url=server.url), AgentClient(server.url) as client:
        with pytest.raises(TooLargeError, match="subject"):
            await client.mesh.bus.request("x" * 6000, b"", 1)
        assert await client.ask("clerk", mixed.echo("still here")) == "still here"


async def test_garbage_after_a_large_body_does_not_damage_it(server):
    async with Worker(mixed.clerk(), url=server.url), AgentClient(server.url) as client:
        task = await client.send_task("clerk", mixed.echo(mixed.BIG))
        bus, stream = client.mesh.bus, client.mesh.subjects.objects_stream
        for subject in await bus.subjects(stream, "$O.*.C.>"):
            await bus.append(stream, subject, b"junk")
        assert (await client.get_task(task.id)).result == mixed.BIG
