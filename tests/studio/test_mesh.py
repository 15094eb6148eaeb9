import asyncio
import math
import random
import shutil
from datetime import UTC, datetime
from functools import partial
from itertools import product

import aiohttp
import pytest

from protolink_bus import Agent, AgentClient, RunEvent, Worker
from protolink_studio.mesh.metrics import WINDOWS, Metrics
from protolink_studio.mesh.runs import read_page
from tests.nats_server import free_port

NOW = 1_800_000_007.0


@pytest.fixture
async def http(serve, nats):
    """A session on a dashboard's API, whose mesh has an agent that repeats, and one that is closed to chat."""
    agents = [Agent("echo"), Agent("private", expose_chat=False)]
    for agent in agents:
        agent.handler(lambda task, run: task.prompt)
    async with Worker(*agents, **nats), aiohttp.ClientSession(f"{await serve(bus=nats)}api/mesh/") as session:
        yield session


async def test_a_prompt_sent_twice_is_one_task(http, nats):
    for _ in range(2):
        reply = await http.post("chat", json={"agent": "echo", "prompt": "Hi", "id": "one"})
        assert await reply.json() == {"id": "one"}
    async with AgentClient(**nats) as client:
        await client.wait("one")
    assert [run["id"] for run in (await (await http.get("runs")).json())["runs"]] == ["one"]


async def test_events_go_on_from_a_cursor_and_end_with_a_normal_close(http):
    await http.post("chat", json={"agent": "echo", "prompt": "Hi", "id": "one"})

    async def follow(**query):
        async with http.ws_connect("events", params=query) as socket:
            return [message.json() async for message in socket], socket.close_code

    events, code = await follow(id="one")
    assert (events[-1]["final"], code) == (True, 1000)
    assert await follow(id="one", after=events[0]["cursor"]) == (events[1:], 1000)
    assert await follow(id="none") == ([], 1013)


async def test_a_search_in_short_reaches_finds_each_match_once(http, nats, monkeypatch):
    monkeypatch.setattr("protolink_studio.mesh.reader.REACH", 3)
    async with AgentClient(**nats) as client:
        async with Worker(Agent("down"), **nats):
            pass
        for number in range(8):
            await client.ask("echo", f"{number % 2} done {number}")
            await client.submit("down", f"{number % 2} queued {number}")
    pages = [{"runs": [], "next": "q0"}]
    while before := pages[-1]["next"]:
        pages.append(await (await http.get("runs", params={"search": "1 ", "before": before})).json())
    titles = [run["title"] for page in pages for run in page["runs"] if run["title"].startswith("1 ")]
    assert titles == [f"1 {state} {number}" for number in (7, 5, 3, 1) for state in ("queued", "done")]
    assert [bool(page["searched_to"]) for page in pages[1:]] == [True] * 5 + [False]


async def test_pages_hold_each_task_once_in_order_of_time_wherever_they_are_cut(nats):
    chance, agent, titles = random.Random(3), Agent("echo"), []
    agent.handler(lambda task, run: "")
    async with Worker(Agent("down"), **nats):
        pass
    async with Worker(agent, **nats), AgentClient(**nats) as client:
        for number in range(40):
            titles.insert(0, title := f"{chance.choice(['hay', 'needle'])} {number}")
            await chance.choice([partial(client.ask, "echo"), partial(client.submit, "down")])(title)
        for size, reach, search in product([1, 7, 50], [3, 100], [None, "needle"]):
            found, page = [], {"next": "q0"}
            while page["next"]:
                page = await read_page(client, size, reach, page["next"], search=search)
                found += [row.title for row in page["runs"]]
                assert len(page["runs"]) == size or page["searched_to"] or not page["next"]
            assert found == [title for title in titles if (search or "") in title], (size, reach, search)


async def test_bad_requests_name_their_cause(http):
    for path, body, status, cause in [
        ("chat", {"agent": "private", "prompt": "Hi"}, 403, "expose_chat"),
        ("chat", {"agent": "ecko", "prompt": "Hi"}, 404, "Did you mean 'echo'"),
        ("chat", {"agent": "echo", "prompt": " "}, 400, "empty"),
        ("chat", {"agent": "echo", "prompt": "\ud800"}, 400, "body is wrong"),
        ("chat", {"agent": "echo", "prompt": 1}, 400, "$.prompt"),
        ("answer", {"id": "a", "verdict": "maybe"}, 400, "$.verdict"),
        ("answer", {"id": "a@0123456789ab", "verdict": "approve"}, 404, "no open request"),
        ("cancel", {"id": "*.>"}, 404, "no task"),
        ("run", None, 400, "?id="),
        ("runs?state=done", None, 400, "no state 'done'"),
        ("runs?before=x", None, 400, "no cursor"),
        ("turns?agent=echo", None, 400, "?session_id="),
        ("turns?agent=echo&session_id=s&since=noon", None, 400, "no time"),
        ("memory?agent=echo", None, 400, "?session_id="),
        ("markdown", {"text": 1}, 400, "$.text"),
        ("runs?archive=1", None, 400, "--run-store"),
        ("telemetry?window=2h", None, 400, "15m"),
    ]:
        reply = await http.request("POST" if body else "GET", path, json=body)
        assert (reply.status, cause in (await reply.json())["error"]) == (status, True), await reply.text()


async def test_another_page_can_neither_follow_nor_answer(http):
    foreign = {"Origin": "http://127.0.0.1:1"}
    with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
        await http.ws_connect("events?id=one", headers=foreign)
    assert (await http.post("answer", json={"id": "a", "verdict": "approve"}, headers=foreign)).status == 403


async def test_a_bus_that_returns_with_an_empty_store(serve, server, until):
    async def telemetry_after_a_task():
        agent = Agent("echo")
        agent.handler(lambda task, run: "Hi")
        async with Worker(agent, url=server.url), AgentClient(server.url) as client:
            await client.ask("echo", "Hi")
        await until(lambda: connected(True))
        return await until(counted)

    async def counted():
        report = await (await http.get("telemetry")).json()
        return report["complete"] and report

    async def connected(wanted):
        return (await (await http.get("status")).json())["connected"] is wanted

    secret_url = server.url.replace("//", "//user:hush@")
    async with aiohttp.ClientSession(f"{await serve(bus={'url': secret_url})}api/mesh/") as http:
        before = await telemetry_after_a_task()
        server.kill()
        await until(lambda: connected(False))
        async with asyncio.timeout(20):  # sooner than a client gives up
            refused = await http.get("agents")
        assert refused.status == 503
        assert "hush" not in await refused.text() + await (await http.get("status")).text()
        shutil.rmtree(server.folder / "jetstream")
        server.start()
        after = await telemetry_after_a_task()
    assert (before["total"]["count"], after["total"]["count"]) == (1, 1)
    assert after["oldest"] > before["oldest"]


async def test_no_part_of_a_password_in_the_buss_url_is_shown(serve):
    base = await serve(bus={"url": f"nats://user:hu/sh@127.0.0.1:{(port := free_port())}"})
    async with aiohttp.ClientSession() as http:
        status = await (await http.get(f"{base}api/mesh/status")).json()
    assert status["url"] == f"nats://127.0.0.1:{port}"
    assert "hu/" not in status["problem"] and "'hu'" not in status["problem"]


@pytest.mark.parametrize("window", WINDOWS)
def test_the_figures_agree_with_a_plain_count(window):
    chance, (width, length), metrics = random.Random(window), WINDOWS[window], Metrics()
    tasks = [
        (NOW - chance.uniform(0, 6 * width * length), chance.lognormvariate(0, 2), f"a{chance.randrange(8)}", state)
        for state in chance.choices(["completed", "failed", "rejected", "canceled"], k=3000)
    ]
    for number, (end, took, agent, state) in enumerate(sorted(tasks)):
        for type, at, payload in [
            ("task.status", end - took, {"state": "submitted"}),
            ("llm.call.started", end - took / 2, {"provider": "p", "model": "m"}),
            ("llm.call.completed", end, {"result": {"input_tokens": 3}}),
            ("task.status", end, {"state": state}),
        ]:
            time, final = datetime.fromtimestamp(at, UTC), payload.get("state") == state
            metrics.add(RunEvent(type, str(number), agent, 1, time, payload, "step", final))

    report = metrics.report(window, "agent", None, NOW)
    inside = [task for task in tasks if task[0] >= report["start"]]
    assert 0 < NOW - report["start"] - width * (length - 1) < width
    for row in report["rows"]:
        own = [task for task in inside if task[2] == row["name"]]
        failures = sum(task[3] in ("failed", "rejected") for task in own)
        assert (row["count"], row["failures"], row["input_tokens"]) == (len(own), failures, 3 * len(own))
    durations = sorted(task[1] for task in inside)
    assert report["total"]["p95"] == pytest.approx(durations[math.ceil(len(inside) * 0.95) - 1], rel=0.01)
    for place, bucket in enumerate(report["buckets"]):
        count = sum((task[0] - report["start"]) // width == place for task in inside)
        assert bucket["count"] == sum(series["buckets"][place]["count"] for series in report["series"]) == count
    assert metrics.report(window, "agent", "a3", NOW)["total"]["count"] == sum(task[2] == "a3" for task in inside)
    models = metrics.report(window, "model", None, NOW)["rows"]
    assert [(row["name"], row["count"]) for row in models] == [("p:m", len(inside))]
    assert models[0]["p50"] == pytest.approx(report["total"]["p50"] / 2, rel=0.021)
