"""A mesh with a task in every kind of wait. As a script (`make saved-store`), it writes `saved_store.tar.xz`.

That file stands for what users have on disk: write it again only for a change that need not read their stores.
"""

import asyncio
import tarfile
import tempfile
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

from protolink_bus import Agent, AgentClient, Budget, CapabilityPolicy, MockLLM, Task, Worker
from tests.nats_server import NatsServer

ARCHIVE = Path(__file__).with_suffix(".tar.xz")
BIG = "x" * 1_200_000


def agents(effects):
    front, bank = Agent("front", "Takes orders."), Agent("bank", policy=CapabilityPolicy({"money": "require_approval"}))

    @bank.tool(capabilities=["money"])
    def pay(order: str) -> str:
        effects.append(f"pay {order}")
        return "paid"

    @front.handler
    async def handle(task, run):
        kind, _, rest = task.prompt.partition(" ")
        await run.step("note", effects.append, f"note {kind}")
        if kind == "question":
            return await run.ask("Which colour?")
        if kind == "child":
            return (await run.call("bank", Task.create_tool_call("pay", {"order": "child"}))).result
        if kind == "timer":
            await run.sleep(float(rest))
        return kind if kind == "timer" else rest

    def recall(messages):
        return " / ".join(each.content for each in messages if each.role == "user")

    return front, bank, Agent("chat", llm=MockLLM([recall]), delegates=[])


def turn(text):
    return Task.create_infer(text, session_id="talk")


async def fill(url, timer=1):
    async with AgentClient(url) as client:
        async with Worker(*agents([]), url=url, linger=0) as worker:
            await client.ask("front", Task.create_infer("finished well", id="finished"))
            await client.ask("chat", turn("one"))
            await client.send_task("bank", Task.create_tool_call("pay", {"order": "own"}, id="approval"))
            await client.send_task("front", Task.create_infer("question", id="question"))
            await client.send_task("front", Task.create_infer("child", id="child", budget=Budget(max_steps=3)))
            await client.submit("front", Task.create_infer(f"timer {timer}", id="timer"))
            async for event in client.events("timer"):
                if event.type == "timer.started":
                    break
            while worker._running:  # until all are parked
                await asyncio.sleep(0.01)
        await client.submit("front", Task.create_infer(f"queued {BIG}", id="queued"))
        await client.storage("shop").put("stock", b"7")


async def finish(url):
    """Holds a store from `fill` to all that it promised."""
    async with AgentClient(url) as client:
        assert [card.name for card in await client.discover(down=True)] == ["bank", "chat", "front"]
        assert (await client.get_task("finished")).result == "well"
        assert (await client.get_task("queued")).state == "submitted"
        assert (await client.storage("shop").get("stock")).value == b"7"
        assert [each.kind for each in await client.inbox()] == ["approval", "question", "approval"]
        async with Worker(*agents(effects := []), url=url, retention=0):
            for request in await client.approvals():
                await client.approve(request.id)
            await client.reply("question", "blue")
            wanted = {"approval": "paid", "child": "paid", "question": "blue", "timer": "timer", "queued": BIG}
            assert {id: (await client.wait(id, timeout=60)).result for id in wanted} == wanted
            assert await client.ask("front", Task.create_infer("finished well", id="finished")) == "well"
            assert await client.ask("chat", turn("two")) == "one / two"
    assert sorted(effects) == ["note queued", "pay child", "pay own"]


async def _fill_for_any_date(url):
    """The timer is due wherever the archive is opened, and no queue remembers this machine's clock."""
    with patch("protolink_bus.data.ids.skipped", timedelta(days=-3650)), patch("socket.gethostname", lambda: "host"):
        await fill(url, timer=3600)
    async with AgentClient(url) as client:
        await client.mesh.queues.remove("front")


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def save(server, path, *files):
    server.process.terminate()
    server.process.wait()
    if " 2.9." not in (server.folder / "nats.log").read_text():
        raise SystemExit("Use nats-server 2.9: a server opens an older one's store, but not a newer one's.")
    with tarfile.open(path, "w:xz") as archive:
        for name in "jetstream", *files:
            archive.add(server.folder / name, name, filter=_anonymous)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, NatsServer(folder) as server:
        asyncio.run(_fill_for_any_date(server.url))
        save(server, ARCHIVE)
