import asyncio
import re
from collections import Counter

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from protolink_bus import Agent, AgentClient, MockLLM, Task, Worker
from protolink_bus.errors import UsageError
from protolink_bus.health import Health

BANK = """
import asyncio
from protolink_bus import Agent, CapabilityPolicy, MockLLM

def call(said):
    tool, key = said[-1].content.split()
    return {"type": "tool_call", "tool": tool, "args": {"key": key}}

policy = CapabilityPolicy({"money": "require_approval"})
bank = Agent("bank", version="1", policy=policy, llm=MockLLM([call, "Done."]))

@bank.tool
async def note(key: str) -> str:
    await asyncio.sleep(0.02)
    with open("effects.log", "a") as log:
        log.write(key + "\\n")
    return bank.card.version

@bank.tool(capabilities=["money"])
async def pay(key: str) -> str:
    return await note(key)

@bank.tool(capabilities=["money"])
async def refund(key: str) -> str:
    return await note(key)
"""


async def get(url):
    async with aiohttp.ClientSession() as http, http.get(url) as response:
        return response.status, await response.text()


async def metrics(address):
    families = text_string_to_metric_families((await get(f"{address}/metrics"))[1])
    return {
        (each.name.removeprefix("protolink_worker_"), *each.labels.values()): each.value
        for family in families
        for each in family.samples
    }


async def test_two_replicas_are_rolled_under_load_and_nothing_is_lost(empty, nats, until):
    new = BANK.replace('version="1"', 'version="2"')
    for name, code in {"old": BANK, "new": new, "careless": new.rpartition("@bank.tool")[0]}.items():
        (empty.folder / f"{name}.py").write_text(code)

    async def start(file):
        replica = empty.start("serve", file, "--health-port", 0)
        replica.address = re.search(r"http\S+", await asyncio.to_thread(replica.stderr.readline))[0]

        async def ready():
            return (await get(f"{replica.address}/readyz"))[0] == 200

        await until(ready)
        return replica

    replicas, answers, rolled = [await start("old.py"), await start("old.py")], {}, False
    async with AgentClient(**nats) as client, asyncio.TaskGroup() as callers:
        waiting = {}
        for tool in "pay", "refund":
            for key in (f"{tool}{n}" for n in range(6)):
                task = f"{tool} {key}" if int(key[-1]) % 2 else Task.create_tool_call(tool, {"key": key})
                waiting[key] = await client.send_task("bank", task)
        assert {task.state for task in waiting.values()} == {"input-required"}

        async def call(caller):
            while not rolled:
                answers[key := f"{caller}-{len(answers)}"] = None
                answers[key] = await client.ask("bank", Task.create_tool_call("note", {"key": key}))

        for caller in range(8):
            callers.create_task(call(caller))
        broken = await asyncio.to_thread(empty.json, "serve", "careless.py", "--check", status=1)
        assert {each["task_id"] for each in broken} == {task.id for key, task in waiting.items() if "refund" in key}
        assert await asyncio.to_thread(empty.json, "serve", "new.py", "--check") == []

        for old in replicas:
            await start("new.py")
            if old is replicas[0]:
                assert "3 up, 2 outdated" in (await asyncio.to_thread(empty, "agents")).stdout
            old.terminate()
            assert await asyncio.to_thread(old.wait) == 0
        rolled = True
        card = await client.get_agent_card("bank")
        assert (card.version, len(card.replicas), card.outdated_replicas) == ("2", 2, [])
        requests = await client.approvals()
        assert len(requests) == len(waiting)
        for request in requests:
            await client.approve(request.id)
        assert {(await client.wait(task.id)).result for task in waiting.values()} == {"2", "Done."}
    assert set(answers.values()) == {"1", "2"}
    assert Counter((empty.folder / "effects.log").read_text().split()) == Counter([*answers, *waiting])


async def test_the_metrics_count_what_a_worker_did(settings, client, until):
    def halve(n: int) -> float:
        return 2 / n

    name = 'an "odd" \\ name'
    llm = MockLLM([{"type": "tool_call", "tool": "halve", "args": {"n": 1}}, "Two."])
    worker = Worker(Agent(name, tools=[halve], llm=llm), max_concurrency=7, **settings)
    async with Health(worker, port=0) as health, worker:
        done = await client.send_task(name, "go")
        await client.send_task(name, Task.create_tool_call("halve", {"n": 0}))

        async def settled():
            found = await metrics(health.address)
            return found["tasks_total", name, "failed"] and found["free_slots", name] == 7 and found

        found = await until(settled)
        with pytest.raises(UsageError, match="before its worker starts"):
            await Health(worker, port=0).__aenter__()
        with pytest.raises(UsageError, match="already in use"):
            await Health(Worker(**settings), port=int(health.address.rpartition(":")[2])).__aenter__()
    assert [found["tasks_total", name, state] for state in ("completed", "failed", "canceled")] == [1, 1, 0]
    assert found["tokens_total", name, "input"] == done.usage.input_tokens > 0
    assert found["call_seconds_count", name, "llm.call"] == found["call_seconds_bucket", name, "tool.call", "+Inf"] == 2
    assert found["queue_depth", name] == 0


async def test_a_worker_is_alive_but_not_ready_before_its_start_and_in_an_outage(server, until):
    worker = Worker(Agent("a"), url=server.url)

    async def probes(*wanted):
        return tuple([(await get(f"{health.address}/{at}"))[0] for at in ("healthz", "readyz", "metrics")]) == wanted

    async with Health(worker, port=0) as health:
        assert await probes(200, 503, 200)
        async with worker:
            assert await probes(200, 200, 200)
            server.kill()
            await until(lambda: probes(200, 503, 200))
            server.start()
            await until(lambda: probes(200, 200, 200))
        assert await probes(200, 503, 200)
