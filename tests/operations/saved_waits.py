"""Tasks that release 0.1.0 left in the middle of their code. `make saved-waits` has that release write the archive.

So `agents` and `fill` may use only what 0.1.0 had. The archive holds the store, and the effects that had happened.
"""

import asyncio
import json
import multiprocessing
import os
import re
import signal
import tempfile
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from protolink_bus import Agent, AgentClient, CapabilityPolicy, MockLLM, Run, Task, Worker
from protolink_bus.flows import Parallel, Pipeline
from tests.nats_server import NatsServer
from tests.operations.saved_store import save

ARCHIVE = Path(__file__).with_suffix(".tar.xz")
WAITING = {
    "branches": ("shop", Task.create_infer("branches", id="branches")),
    "tool": ("shop", Task.create_tool_call("checkout", {"order": "tool"}, id="tool")),
    "deadline": ("shop", Task.create_infer("deadline", id="deadline")),
    "timed-out": ("shop", Task.create_infer("timed out", id="timed-out")),
    "set": ("shop", Task.create_infer("set", id="set")),
    "flow": ("review", Task.create_infer("draft", id="flow")),
    "loop": ("clerk", Task.create_infer("Refund.", id="loop")),
}
CRASHED = ("asked", "held")
"""Each one's effect killed its worker. The first was taken over since, and the second was not."""


def effects(folder):
    return [json.loads(line) for line in Path(folder, "effects").read_text().splitlines()]


def agents(folder):
    def effect(name: str) -> str:
        with open(Path(folder, "effects"), "a") as file:
            file.write(json.dumps([name, mark := uuid.uuid4().hex[:8]]) + "\n")
        if name in CRASHED:
            os.kill(os.getpid(), signal.SIGKILL)
        return mark

    def think(messages):
        results = re.findall(r"receipt (\w{8})", " ".join(each.content for each in messages))
        effect(f"model {len(results)}")
        if len(results) == 2:
            return " ".join(results)
        return {"type": "tool_call", "tool": "refund" if results else "look_up", "args": {}}

    shop = Agent("shop")
    clerk = Agent("clerk", llm=MockLLM([think]), policy=CapabilityPolicy({"money": "require_approval"}), delegates=[])

    @clerk.tool
    def look_up() -> str:
        return f"receipt {effect('look up')}"

    @clerk.tool(capabilities=["money"])
    def refund() -> str:
        return f"receipt {effect('refund')}"

    @shop.tool(idempotent=True)
    async def checkout(run: Run, order: str) -> list[str]:
        async def buy(item):
            reference = str(run.uuid())
            charged = await run.step("charge", lambda _: effect(f"charge {order} {item}"), reference)
            await run.ask(f"Ship the {item}?")
            await run.step("ship", effect, f"ship {order} {item}")
            return charged

        return await asyncio.gather(buy("book"), buy("pen"))

    def payees() -> set[str]:
        return set("abcdefgh")

    @shop.handler
    async def handle(task, run):
        if task.prompt == "branches":
            return await checkout(run, "branches")
        if task.prompt == "deadline":
            await asyncio.sleep(0.01)
            return [await run.step("hold", effect, "hold"), await run.wait_for(run.ask("Well?"), 50 * 365 * 86400)]
        if task.prompt == "timed out":
            with suppress(TimeoutError):
                await asyncio.wait_for(run.step("slow", asyncio.sleep, 3600), 0.3)
            return [await run.step("fallback", effect, "fallback"), await run.ask("Well?")]
        if task.prompt == "set":
            for name in await run.step("payees", payees):
                await run.step("pay", effect, f"pay {name}")
            return await run.ask("Well?")
        return [await run.step("before", effect, f"before {task.id}"), await run.step("wire", effect, task.id)]

    def write(text: str) -> str:
        return effect("write")

    def publish(reviews: dict) -> dict:
        effect("publish")
        return reviews

    review = Pipeline(
        [write, Parallel({"lint": lambda text: effect("lint"), "editor": "editor"}), publish], name="review"
    )
    editor = Agent("editor")

    @editor.handler
    async def edit(task, run):
        return [task.prompt, await run.ask("Good?")]

    return shop, clerk, review, editor


def _serve_until_killed(url, folder):
    with patch("socket.gethostname", lambda: "host"):
        asyncio.run(Worker(*agents(folder), url=url, lease=1).serve())


async def fill(url, folder):
    async def crash(client, id):
        await client.submit("shop", Task.create_infer("wire", id=id))
        process = multiprocessing.get_context("spawn").Process(target=_serve_until_killed, args=(url, folder))
        process.start()
        await asyncio.to_thread(process.join)

    async with AgentClient(url) as client:
        async with Worker(*agents(folder), url=url, linger=0, lease=1):
            for agent, task in WAITING.values():
                await client.send_task(agent, task)
        await crash(client, "asked")
        async with Worker(*agents(folder), url=url, linger=0, lease=1) as worker:
            await client.wait("asked")
            while worker._running:  # until all are parked
                await asyncio.sleep(0.01)
        await crash(client, "held")


async def finish(url, folder):
    """Answers all that is asked, and holds each task to the effects that it had caused."""
    before = dict(effects(folder))

    async def see_through(id):
        while not (task := await client.wait(id, timeout=60)).state.ended:
            request = task.requests[0]
            if request.kind == "outcome":
                await client.settle(request.id, result=before[id])
            else:
                await (client.approve(request.id) if request.kind == "approval" else client.reply(request.id, "yes"))
        return task.result or task.error

    async with AgentClient(url) as client:
        assert Counter(each.kind for each in await client.inbox()) == {"question": 8, "approval": 1, "outcome": 1}
        async with Worker(*agents(folder), url=url, linger=0, lease=1, retention=0):
            results = {id: await see_through(id) for id in (*WAITING, *CRASHED)}
    after = effects(folder)[len(before) :]
    shipped = [f"ship {order} {item}" for order in ("branches", "tool") for item in ("book", "pen")]
    assert sorted(name for name, _ in after) == ["model 2", "publish", "refund", *shipped]
    assert results == {
        "branches": [before["charge branches book"], before["charge branches pen"]],
        "tool": [before["charge tool book"], before["charge tool pen"]],
        "deadline": [before["hold"], "yes"],
        "timed-out": [before["fallback"], "yes"],
        "set": "yes",
        "flow": {"lint": before["lint"], "editor": [before["write"], "yes"]},
        "loop": f"{before['look up']} {dict(after)['refund']}",
        **{id: [before[f"before {id}"], before[id]] for id in CRASHED},
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, NatsServer(folder) as server:
        with patch("socket.gethostname", lambda: "host"):
            asyncio.run(fill(server.url, folder))
        save(server, ARCHIVE, "effects")
