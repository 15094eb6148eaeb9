"""What every backend promises."""

import asyncio
import json
import math
import pickle
import random
import sys
from contextlib import asynccontextmanager, suppress

import pytest

from protolink_bus.errors import ConflictError, UsageError
from protolink_bus.storage import Entry
from protolink_bus.storage.base import MAX_KEY_BYTES, MAX_NAMESPACE_BYTES, MAX_VALUE_BYTES
from tests.storage import writer
from tests.storage.conftest import shared_backends, standalone_backends
from tests.storage.waiting import until_gone

AWKWARD_KEYS = [
    *["", "/", "//", "a", "A", "a/", "a/b", "a//b", "/a", "a.json", "a b", "a ", "ab", "a_", "a%", "a*", "a.>", "a?"],
    *[".", "..", "../../up", "a\\b", "[a]", "{a}", "(a", "+", "-", "CON", "a\0b", "a\nb", "'; DROP TABLE x; --", '"'],
    *["\u00e9", "e\u0301", "日本/語", "\uffff", "😀", "a\U0010ffff", "a\U0010ffffz"],
    *["x" * MAX_KEY_BYTES, "y/" * (MAX_KEY_BYTES // 2), "😀" * (MAX_KEY_BYTES // 4)],
]


@pytest.mark.parametrize("value", [b"", "é\r\n\0".encode(), bytes(range(256)) * 8000], ids=["empty", "text", "2MB"])
async def test_a_value_comes_back_as_it_was_put(storage, value):
    assert await storage.get("key") is None
    revision = await storage.put("key", value)
    assert revision > 0
    assert await storage.get("key") == Entry(value, revision)


async def test_a_put_happens_only_at_the_expected_revision(storage):
    with pytest.raises(ConflictError, match="'key' is not at revision 1"):
        await storage.put("key", b"no", expected=1)
    first = await storage.put("key", b"first", expected=0)
    with pytest.raises(ConflictError, match="'key' exists"):
        await storage.put("key", b"no", expected=0)
    second = await storage.put("key", b"second", expected=first)
    with pytest.raises(ConflictError):
        await storage.put("key", b"no", expected=first)
    assert await storage.get("key") == (b"second", second)


async def test_revisions_do_not_repeat_after_a_delete_an_expiry_or_a_reopening(storage):
    seen = [await storage.put("key", b"1")]
    await storage.delete("key")
    await storage.delete("key")
    await storage.aclose()
    seen.append(await storage.put("key", b"2", expected=0, ttl=0.05))
    await until_gone(storage, "key")
    with pytest.raises(ConflictError):
        await storage.put("key", b"no", expected=seen[-1])
    seen.append(await storage.put("key", b"3", expected=0))
    assert len(set(seen)) == 3


async def test_keys_and_prefixes_are_plain_text(storage):
    for key in AWKWARD_KEYS:
        await storage.put(key, key.encode(), expected=0)
    for key in AWKWARD_KEYS:
        assert (await storage.get(key)).value == key.encode()
        assert await storage.keys(key) == sorted(other for other in AWKWARD_KEYS if other.startswith(key))
    for key in AWKWARD_KEYS:
        await storage.delete(key)
    assert await storage.keys() == []


async def test_each_put_sets_its_own_lifetime(open_storage):
    storage = open_storage(ttl=0.3)
    await storage.put("for good", b"")
    await storage.put("for good", b"", ttl=math.inf)
    await storage.put("renewed", b"")
    await storage.put("renewed", b"", ttl=3600)
    await storage.put("shortened", b"", ttl=3600)
    await storage.put("shortened", b"", ttl=0.01)
    await storage.put("default", b"")
    await until_gone(storage, "default")
    assert await storage.keys() == ["for good", "renewed"]
    await storage.aclose()  # opening sweeps, and closing waits for that
    await storage.keys()
    await storage.aclose()
    assert await storage.keys() == ["for good", "renewed"]


async def test_namespaces_are_apart(storage, open_storage):
    suffixes = ["", "/a", ":a", "}:entry:", "A", "a", "*", "/..", "\0"]
    names = [*(storage.namespace + suffix for suffix in suffixes), storage.namespace.ljust(MAX_NAMESPACE_BYTES, "x")]
    stores = [open_storage(namespace=name) for name in names]
    for store in stores:
        await store.put("a/key", store.namespace.encode(), expected=0)
    for store in stores:
        assert await store.keys() == ["a/key"]
        assert (await store.get("a/key")).value == store.namespace.encode()
        await store.delete("a/key")


@pytest.mark.parametrize("start", ["absent", "present", "expired"])
async def test_one_of_many_concurrent_writers_wins(storage, start):
    expected = await storage.put("key", b"") if start == "present" else 0
    if start == "expired":
        await storage.put("key", b"", ttl=0.01)
        await until_gone(storage, "key")
    puts = [storage.put("key", b"%d" % number, expected=expected) for number in range(150)]
    results = await asyncio.gather(*puts, return_exceptions=True)
    [winner] = [number for number, result in enumerate(results) if not isinstance(result, ConflictError)]
    assert await storage.get("key") == (b"%d" % winner, results[winner])


async def test_cancelled_calls_leave_the_store_usable(storage):
    for number in range(20):
        call = asyncio.create_task(storage.put("other", b"x"))
        for _ in range(number):
            await asyncio.sleep(0)
        call.cancel()
        with suppress(asyncio.CancelledError):
            await call
        revision = await storage.put("key", b"%d" % number)
        assert await storage.get("key") == (b"%d" % number, revision)


async def test_closing_lets_calls_finish_and_leaves_no_task(storage):
    before = asyncio.all_tasks()
    puts = [asyncio.create_task(storage.put(f"key/{number}", b"")) for number in range(30)]
    await asyncio.sleep(0)
    await storage.aclose()
    await asyncio.gather(*puts)
    assert asyncio.all_tasks() == before
    assert len(await storage.keys()) == 30


@standalone_backends
@pytest.mark.parametrize("close", [True, False])
def test_it_moves_between_event_loops(backend, close):
    storage = backend()

    async def add(key):
        await storage.put(key, b"")
        keys = await storage.keys()
        if close:
            await storage.aclose()
        return keys

    assert [asyncio.run(add("a")), asyncio.run(add("b"))] == [["a"], ["a", "b"]]


async def test_bad_arguments_are_refused_and_change_nothing(storage):
    revision = await storage.put("key", b"kept")
    for arguments, cause in [
        ({"key": "é" * MAX_KEY_BYTES}, "limit is 1,024"),
        ({"key": "\ud800"}, "surrogate"),
        ({"key": 7}, "text, not int"),
        ({"value": "text"}, "bytes, not str"),
        ({"value": bytes(MAX_VALUE_BYTES + 1)}, "limit is 67,108,864"),
        *[({"expected": expected}, "expected must be") for expected in (-1, "1", True, 2**63)],
        *[({"ttl": ttl}, "ttl must be") for ttl in (0, -1, math.nan, "5", 1e300)],
    ]:
        with pytest.raises(UsageError, match=cause):
            await storage.put(**{"key": "key", "value": b"no", **arguments})
    assert await storage.get("key") == (b"kept", revision)


@pytest.mark.parametrize("seed", range(3))
async def test_random_operations_agree_with_a_dict(storage, seed):
    rng = random.Random(seed)
    keys = [*rng.sample(AWKWARD_KEYS, 4), "c/1", "c/1/1", "c/10", "c/2/1"]
    model, history = {}, {key: [0] for key in keys}
    for _ in range(200):
        key = rng.choice(keys)
        match rng.choices(["put", "get", "delete", "keys", "expire", "close"], [40, 20, 12, 20, 4, 1])[0]:
            case "put":
                current = model[key].revision if key in model else 0
                expected = rng.choice([None, current, rng.choice(history[key])])
                value = rng.randbytes(rng.randrange(4))
                put = storage.put(key, value, expected=expected, ttl=rng.choice([None, 3600]))
                if expected in (None, current):
                    model[key] = Entry(value, await put)
                    assert model[key].revision not in history[key]
                    history[key].append(model[key].revision)
                else:
                    with pytest.raises(ConflictError):
                        await put
            case "get":
                assert await storage.get(key) == model.get(key)
            case "delete":
                await storage.delete(key)
                model.pop(key, None)
            case "keys":
                prefix = key[: rng.randrange(5)]
                assert await storage.keys(prefix) == sorted(key for key in model if key.startswith(prefix))
            case "expire":
                history[key].append(await storage.put(key, b"", ttl=0.001))
                await until_gone(storage, key)
                model.pop(key, None)
            case "close":
                await storage.aclose()
    assert {key: await storage.get(key) for key in await storage.keys()} == model


@asynccontextmanager
async def writers(count, job, backend):
    """Processes that open the store at the same moment."""
    command = [sys.executable, writer.__file__, job, pickle.dumps(backend).hex()]
    pipe = asyncio.subprocess.PIPE
    processes = [await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe) for _ in range(count)]
    try:
        for process in processes:
            assert await process.stdout.readline() == b"ready\n"
        for process in processes:
            process.stdin.close()
        yield processes
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


@shared_backends
async def test_processes_that_race_lose_no_update(backend, storage):
    async with writers(3, "race", backend) as processes:
        claims, revisions = zip(*[json.loads(await process.stdout.read()) for process in processes], strict=True)
    assert sorted(number for won in claims for number in won) == list(range(writer.ROUNDS))
    assert len(set().union(*revisions)) == int((await storage.get("counter")).value) == 3 * writer.ROUNDS


@shared_backends
async def test_a_killed_writer_leaves_a_whole_value_and_no_lock(backend, storage):
    async with writers(1, "overwrite", backend) as [process]:
        for _ in range(10):
            last = await process.stdout.readline()
            value, _ = await storage.get("key")
            assert value == value[:8] * 20_000
    number, acknowledged = map(int, last.split())
    value, _ = await storage.get("key")
    assert value == value[:8] * 20_000
    assert int(value[:8]) >= number
    assert await storage.put("key", b"next") > acknowledged
    assert await storage.keys() == ["key"]
