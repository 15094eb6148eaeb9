"""The support desk in a browser, with its worker killed during each thing that it shows."""

import asyncio
import runpy
import signal
import sys
from pathlib import Path

import pytest
from aiohttp.test_utils import TestServer
from playwright.async_api import async_playwright, expect

from protolink_bus import AgentClient
from tests.crash.checks import drained
from tests.crash.faults import Crash
from tests.crash.matrix import finish
from tests.processes import Workers, gate, record
from tests.studio.chromium import launch

FOLDER = Path(__file__).parents[2] / "examples/support_desk"
PATIENCE = 60_000


def agents():
    sys.path.insert(0, str(FOLDER))
    import desk

    async def ask_warehouse(order):
        record("warehouse")
        await gate("warehouse")
        return desk.ORDERS[order]

    desk.ask_warehouse, desk.pay_back = ask_warehouse, lambda key, euros: record("pay", euros=euros)
    return [desk.triage, desk.billing]


async def everything_stored(client):
    bus, streams = client.mesh.bus, client.mesh.subjects.streams
    return b"".join([each.data for stream in streams async for each in bus.scan(stream.name, ">")])


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "crash",
    [
        pytest.param(Crash(1, "before", "llm.call.completed"), id="streaming"),
        pytest.param(Crash(1, "after", "conversation.handed_off"), id="hand-off"),
        pytest.param(Crash(1, "after", "llm.call.failed"), id="fallback"),
        pytest.param(Crash(1, "before", "middleware.applied"), id="redaction"),
        pytest.param(Crash(1, "before", "conversation.steered"), id="before steering"),
        pytest.param(Crash(1, "after", "conversation.steered"), id="after steering"),
        pytest.param(Crash(1, "before", "action.edited"), id="edit"),
        pytest.param(Crash(1, "after", "action.edited"), id="refund"),
    ],
)
async def test_a_refund_goes_through_once_wherever_the_worker_dies(nats, tmp_path, until, monkeypatch, crash):
    for name in "MODEL", "BACKUP_MODEL":
        monkeypatch.delenv(name, raising=False)
    app = runpy.run_path(str(FOLDER / "app.py"))["create_app"](**nats)
    with Workers(tmp_path / "workers", lease=1, **nats) as workers:
        victim = await workers.start(agents, crash)

        async def restart():
            assert await victim.exited() == -signal.SIGKILL
            await workers.start(agents)

        async def say(text):
            await page.get_by_label("Message").fill(text)
            await page.keyboard.press("Enter")

        async def is_steering():
            return len(await client.list_tasks()) == 3

        async with AgentClient(**nats) as client, TestServer(app) as server, async_playwright() as playwright:
            restarting, page = asyncio.create_task(restart()), await (await launch(playwright)).new_page()
            answers = page.locator(".answer")
            await page.goto(str(server.make_url("/")))
            await say("Hello")
            await expect(answers).to_have_text(["Hello! Ask me to refund order A-17."], timeout=PATIENCE)
            await say("Please refund order A-17")
            await until(workers.effects, 60)
            await say("Only half")
            await until(is_steering)
            workers.open("warehouse")
            await expect(page.get_by_label("Euros")).to_have_value("20", timeout=PATIENCE)
            (request,) = await client.approvals()
            await say("Is it done?")
            await expect(answers.nth(3)).to_contain_text("waits for a colleague", timeout=PATIENCE)
            await page.get_by_label("Euros").fill("15")
            await page.get_by_role("button", name="Approve").click()
            await expect(page.locator("output")).to_have_text("Approved", timeout=PATIENCE)
            await finish(client, workers, request.task_id)
            for answer in answers.nth(1), answers.nth(2):
                await expect(answer).to_have_text("That is done. 15 euros are on their way.", timeout=PATIENCE)
            await asyncio.wait_for(restarting, 30)
            await drained(client)
            assert [each["euros"] for each in workers.effects("pay")] == [15]
            stored = await everything_stored(client)
            assert b"[card]" in stored and b"4111 1111" not in stored
