"""Takes the README's screenshots of a real mesh, whose models are mocks.

usage: python -m scripts.screenshots [FOLDER]
"""

import asyncio
import math
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

from playwright.async_api import async_playwright

from protolink_bus import AgentClient, Task, Worker
from protolink_bus.data import ids
from protolink_studio.generate import generate
from protolink_studio.server import create_app, listen
from tests.nats_server import NatsServer
from tests.studio import shop
from tests.studio.chromium import launch

PROMPT = "Can order 1042 still be returned? If not, extend our returns to 30 days."


async def make_history(client):
    """A quarter of an hour of traffic, run under a clock that is set back."""
    jobs = [
        ("orders", lambda: "Where is order 1042?"),
        ("writer", lambda: "Describe the kettle."),
        ("warehouse", lambda: Task.create_tool_call("track_parcel", {"number": 1042})),
        ("newsletter", lambda: "Write this week's letter."),
    ]
    first = (time.time() // 15 - 57) * 15 + 2  # a batch in each step of the chart; the last ones when they are due
    for step in range(61):
        with patch.object(ids, "skipped", timedelta(seconds=min(first + step * 15 - time.time(), 0))):
            batch = shop.chance.choices(jobs, [5, 2, 6, 0.3], k=round(13 + 5 * math.sin(step / 6) + step / 6))
            await asyncio.gather(*(client.send_task(agent, task()) for agent, task in batch))


async def tour(page, base, folder):
    async def shoot(name, theme, ready):
        await page.emulate_media(color_scheme=theme)
        await page.locator(ready).first.wait_for()
        await page.mouse.move(0, 0)
        await page.screenshot(path=folder / f"{name}.png", animations="disabled")

    await page.goto(f"{base}telemetry/15m")
    await shoot("telemetry", "dark", ".figures td")
    await page.goto(base)
    await shoot("registry", "light", ".agent")
    await page.goto(f"{base}chat/concierge")
    await page.get_by_label("Message concierge").fill(PROMPT)
    await page.keyboard.press("Enter")
    await shoot("chat", "light", ".request .primary:enabled:not([aria-disabled])")
    await page.get_by_role("button", name="Approve").click()
    await page.locator(".answer[aria-busy=false]").wait_for()
    await page.get_by_role("link", name="Open run").click()
    await page.locator(".span-label", has_text="Approval").click()
    await shoot("runs", "dark", ".span-detail .diff")
    await page.goto(f"{base}studio")
    await page.get_by_role("button", name="Run", exact=True).click()
    await page.get_by_label("Send a prompt").fill("What is six times seven?", timeout=60_000)
    await page.keyboard.press("Enter")
    await shoot("studio", "light", ".answer[aria-busy=false]")


async def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, NatsServer(Path(scratch, "nats")) as server:
        bus, agents = {"url": server.url}, shop.agents(Path(scratch))
        app = create_app(bus=bus, generator=generate, environment={"NATS_URL": server.url})
        async with Worker(*agents, **bus), Worker(*agents[2:5], **bus), AgentClient(**bus) as client:
            await make_history(client)
            async with listen(app, 0) as base, async_playwright() as playwright, await launch(playwright) as browser:
                await tour(await browser.new_page(viewport={"width": 1360, "height": 820}), base, folder)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1] if len(sys.argv) > 1 else "docs/images")))
