"""Conversations and `run.state`, shared by processes that come and go. `test_matrix.py` crashes them at each commit."""

import asyncio
import os
import signal

from protolink_bus import Agent, MockLLM, Task
from protolink_bus.memory.conversations import Conversations
from tests.processes import gate, record


def parrot():
    """It answers with the first word of each prompt that it can see."""

    async def recall(messages):
        heard = " ".join(each.content.split()[0] for each in messages if each.role == "user")
        if heard.endswith("slow"):
            record("slow")
            await gate("slow")
        return heard

    return Agent("parrot", llm=MockLLM([recall]), delegates=[])


def turn(text, session="s"):
    return Task.create_infer(text, session_id=session)


async def test_a_conversation_goes_on_in_any_process_and_others_share_nothing(client, workers):
    for word, expected in ("one", "one"), ("two", "one two"), ("three", "one two three"):
        worker = await workers.start(parrot)
        assert await client.ask("parrot", turn(word)) == expected
        assert await client.ask("parrot", turn(word, None)) == word
        assert await client.ask("parrot", turn(word, word)) == word
        worker.kill()


async def test_a_replaced_worker_adds_no_turn(client, workers, until):
    zombie = await workers.start(parrot)
    task_id = await client.submit("parrot", turn("slow"))
    await until(workers.effects)
    zombie.freeze()
    workers.open("slow")
    await workers.start(parrot)
    await client.wait(task_id)
    await client.ask("parrot", turn("next"))
    zombie.thaw()
    zombie.terminate()
    await zombie.exited()
    assert await client.ask("parrot", turn("last")) == "slow next last"


def freeze_before_adding_a_turn():
    add = Conversations.add

    async def frozen_add(*args, **kwargs):
        record("freezing")
        os.kill(os.getpid(), signal.SIGSTOP)
        await add(*args, **kwargs)
        record("added")

    Conversations.add = frozen_add


async def test_a_worker_replaced_as_it_adds_its_turn_does_not_double_it(client, workers, until):
    zombie = await workers.start(parrot, freeze_before_adding_a_turn)
    task_id = await client.submit("parrot", turn("first"))
    await until(workers.effects)
    await workers.start(parrot)
    await client.wait(task_id)
    zombie.thaw()
    await until(lambda: workers.effects("added"))
    assert len(await client.export_conversation("parrot", "s")) == 1


async def test_storage_grows_with_new_content_only(client, workers):
    async def size():
        bus, subjects = client.mesh.bus, client.mesh.subjects
        streams = subjects.journal_stream, subjects.storage_stream, subjects.objects_stream
        return sum([len(each.data) for stream in streams async for each in bus.scan(stream, ">")])

    await workers.start(parrot)
    sizes = []
    for _ in range(3):
        for _ in range(10):
            await client.ask("parrot", turn("word " + "x" * 2000))
        sizes.append(await size())
    assert sizes[2] - sizes[1] < 1.2 * sizes[0]


def counter():
    agent = Agent("counter")

    @agent.handler
    async def handle(task, run):
        counts = []
        for _ in range(5):
            counts.append(await run.state.tools.update("count", lambda n: n + 1, default=0))
            record("counted")
        return counts

    return agent


async def test_updates_of_shared_state_count_once_each_while_workers_die(client, workers, until):
    live = [await workers.start(counter, max_concurrency=3, max_crashes=100) for _ in range(3)]
    tasks = asyncio.gather(*(client.ask("counter", "go") for _ in range(30)))
    for count in 20, 50, 80:
        await until(lambda: len(workers.effects()) >= count)  # noqa: B023
        live.pop(0).kill()
        live.append(await workers.start(counter, max_concurrency=3, max_crashes=100))
    assert sorted(n for counts in await tasks for n in counts) == list(range(1, 151))
