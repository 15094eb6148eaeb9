"""What the runtime assumes of a bus. NATS and `memory://` must both pass."""

import asyncio
import time
import uuid

import pytest

from protolink_bus import Settings
from protolink_bus.bus import Stream, connect
from protolink_bus.errors import BusError, ConflictError

LEASE = 0.3


class Names:
    """Streams and subjects that no other test has."""

    def __init__(self):
        self.id = id = uuid.uuid4().hex[:12]
        self.log, self.queue, self.table = f"LOG_{id}", f"QUEUE_{id}", f"TABLE_{id}"
        self.streams = [
            Stream(self.log, (self("log.>"),), republish=(self("log.loud.>"), self("bell.>"))),
            Stream(self.queue, (self("queue.>"),), work_queue=True),
            Stream(self.table, (self("table.>"),), last_only=True),
        ]

    def __call__(self, subject):
        return f"{self.id}.{subject}"


@pytest.fixture
def at():
    return Names()


@pytest.fixture
async def open_bus(settings, at):
    opened = []

    async def open_bus():
        opened.append(bus := await connect(Settings.load(**settings, outage_timeout=10)))
        await bus.ensure(at.streams)
        return bus

    yield open_bus
    for bus in opened:
        await bus.close()


@pytest.fixture
async def bus(open_bus):
    return await open_bus()


def bodies(messages):
    return [each.data for each in messages]


async def test_a_stored_message_is_there_for_every_connection(bus, open_bus, at):
    seq = await bus.append(at.log, at("log.a"), body := bytes(range(256)))
    other = await open_bus()
    (read,) = await other.read(at.log, at("log.>"))
    for found in read, await other.get(at.log, seq), await other.last(at.log, at("log.a")):
        assert (found.subject, found.seq, found.data, found.relayed) == (at("log.a"), 1, body, False)
        assert abs(found.time - time.time()) < 60


async def test_what_is_not_there(bus, at):
    await bus.append(at.log, at("log.a"), b"")
    assert await bus.get(at.log, 2) is None
    assert await bus.last(at.log, at("log.b")) is None
    assert await bus.read(at.log, at("log.b")) == await bus.read(at.log, at("log.a"), after=1) == []
    assert await bus.subjects(at.log, at("log.b.*")) == {}
    assert await bus.backlog(at.queue, "nobody") is None
    await bus.delete(at.log, 2)
    await bus.remove_consumer(at.queue, "nobody")
    with pytest.raises(BusError):
        await bus.get("NO_SUCH_STREAM", 1)


async def test_the_largest_body_fits_beside_its_fence(bus, at):
    seq = await bus.append(at.log, at("log.a"), b"x" * bus.max_payload, 0)
    assert len((await bus.get(at.log, seq)).data) == bus.max_payload


async def test_the_fence_is_the_last_sequence_of_one_subject(bus, at):
    first = await bus.append(at.log, at("log.a"), b"1", 0)
    await bus.append(at.log, at("log.b"), b"other", 0)
    second = await bus.append(at.log, at("log.a"), b"2", first)
    for wrong in (0, first, second + 5):
        with pytest.raises(ConflictError):
            await bus.append(at.log, at("log.a"), b"2", wrong)
    assert bodies(await bus.read(at.log, at("log.a"))) == [b"1", b"2"]


async def test_one_of_many_racing_writers_wins(open_bus, at):
    buses, seq = [await open_bus() for _ in range(4)], 0
    for _ in range(20):
        appends = (bus.append(at.log, at("log.a"), b"same", seq) for bus in buses)
        outcomes = await asyncio.gather(*appends, return_exceptions=True)
        (seq,) = [each for each in outcomes if not isinstance(each, ConflictError)]
    assert len(await buses[0].read(at.log, at("log.a"))) == 20


async def test_a_cleared_subject_is_back_at_fence_0(bus, at):
    seq = await bus.append(at.log, at("log.a"), b"old", 0)
    await bus.append(at.log, at("log.b"), b"kept", 0)
    await bus.clear(at.log, at("log.a"))
    with pytest.raises(ConflictError):
        await bus.append(at.log, at("log.a"), b"stale", seq)
    assert await bus.append(at.log, at("log.a"), b"new", 0) == 3
    assert bodies(await bus.read(at.log, at("log.*"))) == [b"kept", b"new"]
    assert await bus.bounds(at.log) == (2, 3)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("a", ["a"]),
        ("*", ["a", "b"]),
        ("a.*", ["a.x", "a.y"]),
        ("*.x", ["a.x", "b.x"]),
        ("a.>", ["a.x", "a.x.1", "a.y"]),
        (">", ["a", "a.x", "b.x", "a.x.1", "b", "a.y"]),
    ],
)
async def test_wildcards_select_alike_everywhere(bus, at, pattern, expected):
    for name in ["a", "a.x", "b.x", "a.x.1", "b", "a.y"]:
        await bus.append(at.log, at(f"log.{name}"), name.encode())
    subject = at(f"log.{pattern}")
    assert [each.data.decode() for each in await bus.read(at.log, subject)] == expected
    assert (await bus.last(at.log, subject)).data.decode() == expected[-1]
    assert await bus.subjects(at.log, subject) == {at(f"log.{name}"): 1 for name in expected}
    assert [each.data.decode() async for each in bus.scan_sparse(at.log, subject)] == expected
    await bus.clear(at.log, subject)
    assert len(await bus.read(at.log, at("log.>"))) == 6 - len(expected)


async def test_sifting_never_asks_for_more_than_there_is(bus, at, monkeypatch):
    await asyncio.gather(*(bus.append(at.log, at(f"log.{n % 2}.{n % 3}"), b"%d" % n) for n in range(1200)))
    read, spare = bus.read, []

    async def counting(stream, subject, after, limit):
        page = await read(stream, subject, after, limit)
        spare.append(limit - len(page))
        return page

    monkeypatch.setattr(bus, "read", counting)
    assert [int(each.data) async for each in bus.scan_sparse(at.log, at("log.0.*"))] == list(range(0, 1200, 2))
    assert spare == [0, 0, 0]


async def test_reads_page_in_order_past_gaps(bus, at):
    await asyncio.gather(*(bus.append(at.log, at(f"log.{n % 2}"), b"%d" % n) for n in range(1, 1201)))
    await bus.delete(at.log, 14)
    assert bodies(await bus.read(at.log, at("log.0"), after=10, limit=3)) == [b"12", b"16", b"18"]
    assert [each.seq async for each in bus.scan(at.log, at("log.0"))] == [n for n in range(2, 1201, 2) if n != 14]


async def test_a_page_of_large_messages_is_not_cut_short(bus, at):
    for _ in range(12):
        await bus.append(at.log, at("log.a"), bytes(500_000))
    assert [each.seq for each in await bus.read(at.log, at("log.a"))] == list(range(1, 13))


async def test_a_table_keeps_the_newest_of_each_subject(bus, at):
    old = await bus.append(at.table, at("table.a"), b"old", 0)
    await bus.append(at.table, at("table.b"), b"other")
    await bus.append(at.table, at("table.a"), b"new", old)
    with pytest.raises(ConflictError):
        await bus.append(at.table, at("table.a"), b"stale", old)
    assert bodies(await bus.read(at.table, at("table.*"))) == [b"other", b"new"]


async def test_only_a_stored_message_rings_its_bell(bus, at, until):
    heard = []
    await bus.subscribe(at("bell.>"), lambda subject, data, _: heard.append((subject, data)))
    await bus.append(at.log, at("log.quiet"), b"x")
    await bus.append(at.log, at("log.loud.a"), b"x", 0)
    with pytest.raises(ConflictError):
        await bus.append(at.log, at("log.loud.a"), b"y", 0)
    await bus.append(at.log, at("log.loud.b"), b"x")
    await until(lambda: len(heard) > 1)
    assert heard == [(at("bell.a"), b""), (at("bell.b"), b"")]


async def test_live_messages_reach_each_listener_and_one_of_a_group(bus, at, until):
    everything, shared, later = [], [], []
    stop = await bus.subscribe(at("live.*"), lambda _, data, __: everything.append(data))
    for _ in range(2):
        await bus.subscribe(at("live.a"), lambda _, data, __: shared.append(data), "group")
    for body in (sent := [b"%d" % n for n in range(10)]):
        bus.publish(at("live.a"), body)
    await until(lambda: len(everything) == 10 <= len(shared))
    stop()
    await bus.bounds(at.log)
    await bus.subscribe(at("live.b"), lambda _, data, __: later.append(data))
    bus.publish(at("live.b"), b"late")
    await until(lambda: later)
    assert everything == sent == sorted(shared)


async def test_a_request_gets_its_reply_or_none(bus, at):
    await bus.subscribe(at("echo"), lambda _, data, reply: bus.publish(reply, data * 2))
    await bus.subscribe(at("mute"), lambda *_: None)
    assert await bus.request(at("echo"), b"ab", 30) == b"abab"
    assert await bus.request(at("mute"), b"", 0.05) is None
    async with asyncio.timeout(20):  # with nobody there, it does not wait
        assert await bus.request(at("nobody"), b"", 600) is None


@pytest.fixture
def consume(bus, at):
    async def consume(room, lease=60, on=bus):
        deliveries = asyncio.Queue()
        consumer = await on.consume(at.queue, "workers", at("queue.a.>"), lease, deliveries.put_nowait)
        consumer.want(room)
        return consumer, deliveries

    return consume


async def test_a_consumer_takes_only_its_subject_and_what_it_has_room_for(bus, at, consume):
    await bus.append(at.queue, at("queue.b.1"), b"foreign")
    for n in range(5):
        await bus.append(at.queue, at(f"queue.a.{n}"), b"%d" % n)
    consumer, deliveries = await consume(2)
    first, second = await deliveries.get(), await deliveries.get()
    assert (first.subject, first.seq, first.data, first.attempt, second.data) == (at("queue.a.0"), 2, b"0", 1, b"1")
    assert first.time == pytest.approx((await bus.get(at.queue, 2)).time, abs=0.001)
    assert (await bus.backlog(at.queue, "workers"))[:3] == (3, 3, 2)
    consumer.want(1)
    assert (await deliveries.get()).data == b"2"
    assert (await bus.backlog(at.queue, "workers"))[:3] == (2, 4, 3)


async def test_replicas_share_a_queue_and_an_ack_removes_the_message(bus, open_bus, at, consume, until):
    async def empty():
        return not await bus.read(at.queue, at("queue.>"))

    queues = [(await consume(3, on=await open_bus()))[1] for _ in range(2)]
    for n in range(6):
        await bus.append(at.queue, at("queue.a.x"), b"%d" % n)
    taken = [await each.get() for each in queues for _ in range(3)]
    assert sorted(each.seq for each in taken) == [1, 2, 3, 4, 5, 6]
    for each in taken:
        each.ack()
    await until(empty)
    assert await bus.append(at.queue, at("queue.a.x"), b"again", 0) == 7


async def test_an_unacknowledged_message_goes_to_another_replica_after_its_lease(bus, open_bus, at, consume):
    began = time.monotonic()
    await bus.append(at.queue, at("queue.a.x"), b"")
    _, deliveries = await consume(1, LEASE, on=(dying := await open_bus()))
    await deliveries.get()
    await dying.close()
    _, deliveries = await consume(1, LEASE)
    again = await deliveries.get()
    assert (again.seq, again.attempt) == (1, 2)
    assert time.monotonic() - began >= LEASE


async def test_extending_starts_the_lease_anew(bus, at, consume):
    await bus.append(at.queue, at("queue.a.x"), b"")
    _, deliveries = await consume(2, lease=2)
    delivery = await deliveries.get()
    await asyncio.sleep(0.3)
    extended = time.monotonic()
    delivery.extend()
    await deliveries.get()
    assert time.monotonic() - extended >= 1.95


@pytest.mark.parametrize("delay", [0, 0.3])
async def test_a_nak_brings_the_message_back_after_its_delay(bus, at, consume, delay):
    await bus.append(at.queue, at("queue.a.x"), b"")
    _, deliveries = await consume(2, lease=600)
    delivery, began = await deliveries.get(), time.monotonic()
    delivery.nak(delay)
    assert (await deliveries.get()).attempt == 2
    assert time.monotonic() - began >= delay - 0.01


async def test_a_stale_ack_counts_too(bus, at, consume, until):
    """Acks are not fenced, which is why a replaced worker must send none."""

    async def gone():
        return await bus.get(at.queue, 1) is None

    await bus.append(at.queue, at("queue.a.x"), b"")
    _, deliveries = await consume(2, LEASE)
    stale, _ = await deliveries.get(), await deliveries.get()
    stale.ack()
    await until(gone)


async def test_any_number_of_messages_may_await_their_ack(bus, at, consume):
    await asyncio.gather(*(bus.append(at.queue, at("queue.a.x"), b"") for _ in range(1200)))
    _, deliveries = await consume(1200)
    assert [(await deliveries.get()).seq for _ in range(1200)] == list(range(1, 1201))


async def test_a_closed_consumer_takes_nothing_and_a_removed_one_loses_nothing(bus, at, consume):
    consumer, unwanted = await consume(5)
    await consumer.close()
    await bus.append(at.queue, at("queue.a.x"), b"kept")
    await bus.remove_consumer(at.queue, "workers")
    _, deliveries = await consume(1)
    assert (await deliveries.get()).data == b"kept"
    assert unwanted.empty()
