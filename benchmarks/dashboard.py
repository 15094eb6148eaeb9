"""How long Runs takes to open in Chromium, from the address to a page of rows, with many stored tasks.

usage: python -m benchmarks.dashboard [TASKS]

The peer is the same page on a mesh of 100 tasks. The tasks are real: a worker runs each one.
"""

import asyncio
import statistics
import sys
import time

from playwright.async_api import async_playwright

from benchmarks import harness
from protolink_bus import Agent, AgentClient
from tests.nats_server import free_port
from tests.studio.chromium import launch

OPENINGS = 5
echo = Agent("echo")


@echo.handler
async def repeat(task, run):
    return task.prompt


async def store(bus, first, last):
    async def caller(numbers):
        for number in numbers:
            await client.ask("echo", f"job {number}.")

    numbers = iter(range(first, last))
    async with AgentClient(bus.url) as client:
        await asyncio.gather(*(caller(numbers) for _ in range(200)))


async def seconds_until(page, action, selector):
    start = time.perf_counter()
    await action
    await page.wait_for_function("selector => document.querySelector(selector)", arg=selector, timeout=0)
    return time.perf_counter() - start


async def measure(browser, url):
    """Each opening is in a new browser context, so with nothing cached."""
    openings = []
    for _ in range(OPENINGS):
        async with await browser.new_context(bypass_csp=True) as context:
            page = await context.new_page()
            openings.append(await seconds_until(page, page.goto(f"{url}runs"), ".runs tr:nth-child(50)"))
    async with await browser.new_context(bypass_csp=True) as context:
        page = await context.new_page()
        await page.goto(f"{url}runs")
        await page.locator(".runs td").first.wait_for()
        search = page.get_by_label("Search prompts").fill("no such job")
        return {
            "Runs opens (median)": statistics.median(openings),
            "Runs opens (slowest)": max(openings),
            "the first answer of a search that finds nothing": await seconds_until(page, search, ".empty h2"),
            "Telemetry opens first": await seconds_until(page, page.goto(f"{url}telemetry"), ".figures td"),
            "Telemetry opens again": await seconds_until(page, page.reload(), ".figures td"),
        }


async def main(tasks):
    port = free_port()
    with (
        harness.server() as bus,
        harness.worker(bus.url, "benchmarks.dashboard:echo"),
        harness.process("-m", "protolink_cli", "dashboard", "--port", str(port), NATS_URL=bus.url),
    ):
        async with async_playwright() as playwright, await launch(playwright) as browser:
            await store(bus, 0, 100)
            few = await measure(browser, f"http://127.0.0.1:{port}/")
            await store(bus, 100, tasks)
            many = await measure(browser, f"http://127.0.0.1:{port}/")
    print(f"{'':28} {'100 tasks':>10} {f'{tasks:,} tasks':>14}  ratio")
    for name, seconds in many.items():
        print(f"{name:28} {few[name]:8.2f} s {seconds:12.2f} s  {seconds / few[name]:5.1f}")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000))
