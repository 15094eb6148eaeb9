import asyncio
import uuid

import nats as nats_py
import pytest

from protolink_bus import RunContext, Task
from protolink_bus.data.events import STORED_TYPES
from protolink_bus.errors import BusError, UsageError
from protolink_bus.flows import Pipeline
from protolink_bus.triggers import on_event, on_stream, on_subject
from subjects.payloads import EVENTS
from tests.flows.making import echo, fail, handler


def prompts(agent):
    return sorted(each.prompt for each in agent.seen)


class TestOnNats:
    @pytest.fixture
    def settings(self, nats):
        return nats

    @pytest.fixture
    async def outside(self, nats):
        """Somebody else's connection, with a subject and a stream's name that no other test uses."""
        connection = await nats_py.connect(nats["url"])
        connection.topic = f"t{uuid.uuid4().hex}"
        yield connection
        await connection.close()

    async def test_each_message_on_a_subject_starts_one_task_among_replicas(self, serve, outside, until):
        reader = echo("reader")
        flow = Pipeline([reader], name="flow")
        on_subject(flow, f"{outside.topic}.*", task=lambda message: message.json().get("say"))
        await serve(flow)
        await serve(flow)
        for body in b"{}", b"not json", *(b'{"say": "%d"}' % n for n in range(10)):
            await outside.publish(f"{outside.topic}.new", body)
        await until(lambda: len(reader.seen) >= 10)
        assert prompts(reader) == list("0123456789")

    async def test_each_stored_message_starts_one_task_even_if_delivered_again(self, serve, client, outside, until):
        js, name, reader = outside.jetstream(), outside.topic, echo("reader")
        await js.add_stream(name=name, subjects=[f"{name}.*"])
        for subject, body in ("new", b"same"), ("new", b"same"), ("other", b"no"), ("new", b"\xff"):
            await js.publish(f"{name}.{subject}", body)
        on_stream(reader, name, f"{name}.new")
        worker = await serve(reader)
        await until(lambda: len(reader.seen) == 3)
        await asyncio.gather(*(client.wait(each.id) for each in reader.seen))
        await worker.stop()
        await js.delete_consumer(name, (await js.consumers_info(name))[0].name)  # as if every ack had been lost
        await js.publish(f"{name}.new", b"while down")
        await serve(reader, max_concurrency=1)
        await until(lambda: "while down" in prompts(reader))
        assert prompts(reader) == ["", "same", "same", "while down"]
        assert b"\xff" in [each.messages[0].parts[0].data for each in reader.seen if not each.prompt]
        assert len(await client.list_tasks(metadata={"trigger": f"{name} {name}.new"})) == 4

    async def test_a_message_that_cannot_be_read_is_kept_and_holds_up_no_other(self, serve, outside, until):
        js, name, reader = outside.jetstream(), outside.topic, echo("reader")
        await js.add_stream(name=name, subjects=[name])

        def make(message):
            return fail(message) if message.text == "a" and not reader.seen else Task.create(message.text)

        on_stream(reader, name, task=make)
        await serve(reader)
        for body in b"a", b"b":
            await js.publish(name, body)
        await until(lambda: len(reader.seen) == 2)
        assert [each.prompt for each in reader.seen] == ["b", "a"]


async def test_a_missing_stream_is_named(serve):
    on_stream(reader := echo("reader"), "NOWHERE")
    with pytest.raises(BusError, match="'reader' cannot read the stream NOWHERE"):
        await serve(reader)


async def test_events_start_one_task_each_from_the_first_start_on(serve, client, until):
    medic = echo("medic")
    on_event(medic, state="failed", agent="shaky", task=lambda event: event.task_id)
    await serve(handler("shaky", lambda task: "fine" if task.prompt == "ok" else fail(task)), handler("other", fail))
    await client.send_task("shaky", Task.create("bad", id="before"))
    replicas = [await serve(medic), await serve(medic)]
    for agent, text, id in ("shaky", "ok", "fine"), ("other", "bad", "elsewhere"), ("shaky", "bad", "1"):
        await client.send_task(agent, Task.create(text, id=id))
    await client.wait((await until(lambda: medic.seen))[0].id)
    await asyncio.gather(*(each.stop() for each in replicas))
    await client.send_task("shaky", Task.create("bad", id="2"))
    await serve(medic, max_concurrency=1)
    await until(lambda: "2" in prompts(medic))
    assert prompts(medic) == ["1", "2"]


async def test_a_task_that_an_event_starts_stays_with_the_tenant_of_that_event(serve, client, until, caplog):
    def make(event):
        return Task.create("hi", context=RunContext(tenant=event.task_id.partition("to-")[2] or None))

    on_event(medic := echo("medic"), state="completed", agent="start", task=make)
    await serve(medic, echo("start"), max_concurrency=1)
    for tenant, id in ("acme", "1"), ("acme", "to-rival"), ("acme", "to-acme"), (None, "2"), (None, "to-rival"):
        await client.ask("start", Task.create("go", id=id), context=RunContext(tenant=tenant))
    await until(lambda: len(medic.seen) >= 4)
    assert [each.context.tenant for each in medic.seen] == ["acme", "acme", None, "rival"]
    assert "another tenant" in caplog.text


@pytest.mark.parametrize("tenant", [None, "acme"])
async def test_triggers_do_not_feed_themselves_or_each_other(serve, client, until, tenant):
    a, b = echo("a"), Pipeline([echo("member")], name="b")
    on_event(a, state="completed", task=lambda event: event.agent_name)
    on_event(b, state="completed", agent=a, task=lambda event: event.agent_name)
    await serve(a, b, echo("start"))
    for round in 1, 2, 3:  # events come in order, so a later round shows that the one before has died out
        await client.ask("start", "go", context=RunContext(tenant=tenant))

        async def b_has_ended(count=round):
            return len(await client.list_tasks(agent="b", state="completed")) >= count

        await until(b_has_ended)
    assert prompts(a) == ["start"] * 3


def test_every_stored_type_of_event_can_trigger():
    agent = echo("agent")
    for type in {*EVENTS, "workflow.*", "llm.*"} - {"llm.stream"}:
        on_event(agent, type)
    assert set(STORED_TYPES) == set(EVENTS) - {"llm.stream"}


@pytest.mark.parametrize(
    "attach, message",
    [
        (lambda agent: on_subject(agent, ">"), "feed itself"),
        (lambda agent: on_subject(agent, "protolink.v1.events.>"), "feed itself"),
        (lambda agent: on_stream(agent, "PROTOLINK_JOURNAL"), "feed itself"),
        (lambda agent: on_subject(agent, "orders new"), "no NATS subject"),
        (lambda agent: on_stream(agent, "orders.new"), "no stream's name"),
        (lambda agent: on_event(agent, state="faild"), "Did you mean 'failed'"),
        (lambda agent: on_event(agent, "aproval.required"), "Did you mean 'approval.required'"),
        (lambda agent: on_event(agent, "actions.*"), "no event type"),
        (lambda agent: on_event(agent, "task.failed"), "state='failed'"),
        (lambda agent: on_event(agent, "action.*", state="failed"), "have no state"),
        (lambda agent: on_event(agent) or on_event(agent), "name="),
        (lambda agent: on_event(Pipeline([agent])), "named flow"),
    ],
)
def test_a_mistake_is_named(attach, message):
    with pytest.raises(UsageError, match=message):
        attach(echo("agent"))
