"""Finding a run and what went wrong in it, and figures that are true."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from protolink_bridges import Bridge
from protolink_bus import Agent, MockLLM
from protolink_bus.flows import Parallel, Pipeline
from protolink_studio.mesh import take_snapshot
from protolink_studio.page import static_page
from tests.bridge.doors import SIGN_IN, Chat, mcp_client, openai_client

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(300)]


def office():
    """A boss that gets over its clerk's failures."""
    boss, clerk = Agent("boss"), Agent("clerk")

    @boss.handler
    async def delegate(task, run):
        await asyncio.gather(run.call("clerk", f"File: {task.prompt}"), return_exceptions=True)

    @clerk.handler
    async def file(task, run):
        if "fail" in task.prompt:
            await run.step("divide", lambda number: 1 / number, 0)

    return boss, clerk


async def open_runs(studio, bus, view, folder):
    if view == "served":
        return await studio.visit("runs", bus=bus.settings)
    (file := folder / "mesh.html").write_text(static_page(await take_snapshot(bus.client)), "utf-8")
    return await studio.page.goto(f"{file.as_uri()}#/runs")


async def test_queued_tasks_take_their_place_by_time(studio, bus):
    page, titles = studio.page, studio.page.locator(".runs td a")
    await (await bus.serve(Agent("down"))).stop()
    await bus.serve(*office())
    await bus.client.ask("clerk", "oldest")
    queued = [await bus.client.submit("down", f"queued {number}") for number in range(52)]
    await bus.client.cancel_task(queued[-1])
    await bus.client.ask("clerk", "newest")
    await studio.visit("runs", bus=bus.settings)
    await expect(titles).to_have_text(["newest", *(f"queued {number}" for number in range(51, 2, -1))])
    await studio.press("Older")
    for _ in ("as chosen", "after a reload"):
        await expect(titles).to_have_text(["queued 2", "queued 1", "queued 0", "oldest"])
        await page.reload()


@pytest.mark.parametrize("view", ["served", "static file"])
async def test_filters_find_words_and_delegated_failures_and_are_kept(studio, bus, tmp_path, view):
    page, titles, search = studio.page, studio.page.locator(".runs td a"), studio.page.get_by_label("Search prompts")
    wanted = "Charge the Zürich office for the March invoice (and fail)"
    await bus.serve(*office())
    for prompt in wanted, "The Zurich lease", "An invoice to fail":
        await bus.client.ask("boss", prompt)
    await open_runs(studio, bus, view, tmp_path)
    await search.fill("invoice zurich (and")
    await expect(titles).to_have_text([wanted])
    await page.get_by_label("Agent").select_option("clerk")
    await page.get_by_label("State").select_option("Failed")

    async def is_as_chosen():
        await expect(titles).to_have_text([f"File: {wanted}"])
        await expect(search).to_have_value("invoice zurich (and")
        await expect(page.locator(".filters option:checked")).to_have_text(["clerk", "Failed"])

    await is_as_chosen()
    await page.reload()
    await is_as_chosen()
    await titles.click()
    await studio.press("Next failure")
    await expect(page.locator(".span-detail section")).to_have_text(re.compile("^ArgumentsNot stored"))
    await page.get_by_role("link", name="All runs").click()
    await is_as_chosen()
    await titles.click()
    await page.locator(".timeline").wait_for()
    await page.reload()
    await page.go_back()
    await is_as_chosen()


async def test_the_failed_call_of_a_long_run_is_one_click_away(studio, bus):
    page, agent = studio.page, Agent("loader")

    @agent.tool(idempotent=True)
    async def load(row: int) -> float:
        return 1 / (row - 430) / (row - 7)

    @agent.handler
    async def load_all(task, run):
        await asyncio.gather(*(run.tool("load", row=row) for row in range(450)), return_exceptions=True)

    await bus.serve(agent)
    task = await bus.client.send_task("loader", "Go")
    await studio.visit(f"runs/task/{task.id}", bus=bus.settings)
    await expect(page.locator(".faults")).to_contain_text("2 steps went wrong.")
    await page.get_by_label("Steps of loader").click()
    for row in 7, 430, 7:
        await studio.press("Next failure")
        await expect(page.locator(".span-detail .code")).to_have_text(f'{{ "row": {row} }}')
        await expect(page.locator(".span[data-state=failed] [aria-pressed=true]")).to_be_in_viewport()
        await expect(page.locator(".span-detail .notice")).to_be_in_viewport()


async def test_the_static_file_says_that_it_holds_only_the_newest_runs(studio, bus, tmp_path):
    await bus.serve(*office())
    await asyncio.gather(*(bus.client.ask("clerk", f"job {number}") for number in range(51)))
    await open_runs(studio, bus, "static file", tmp_path)
    await expect(studio.page.locator(".bus-banner")).to_contain_text("It holds only the newest 50 runs.")
    await expect(studio.page.locator(".page-header")).to_contain_text("Only the newest 50 runs are in this file.")


async def test_a_share_is_not_rounded_to_the_whole_and_costs_fit_their_card(studio, bus):
    page, prices = studio.page, {"a": ("USD", 2e9), "b": ("EUR", 3e9), "c": ("CHF", 0.001)}
    await bus.serve(
        *(
            Agent(name, llm=MockLLM(currency=unit, input_cost_per_million=price))
            for name, (unit, price) in prices.items()
        ),
        *office(),
    )
    await asyncio.gather(*(bus.client.send_task("clerk", "fail" if number else "Go") for number in range(250)))
    for name in prices:
        await bus.client.ask(name, "Go")
    await studio.visit("telemetry/1h/agent/clerk", bus=bus.settings)
    await expect(page.locator(".stat", has_text="Failures")).to_have_text("Failures24999.6%")
    await page.get_by_role("link", name="Show all").click()
    amounts = [r"^[\d,]+\.\d\d USD$", r"^[\d,]+\.\d\d EUR$", r"^0\.0+\d\d? CHF$"]
    for where in ".stat", ".figures":
        await expect(page.locator(f"{where} .amount")).to_have_text([re.compile(each) for each in amounts])
    for width in 390, 1024, 1440:
        await page.set_viewport_size({"width": width, "height": 800})
        assert await page.locator(".stat").evaluate_all("all => all.every((it) => it.scrollWidth <= it.clientWidth)")


async def test_a_run_says_who_sent_it_through_which_door(studio, bus):
    await bus.serve(Agent("poet", llm="mock"))
    async with Bridge(port=0, mcp=True, openai=True, **SIGN_IN, **bus.settings) as bridge:
        async with mcp_client(bridge.address) as ann:
            await ann.call_tool("poet", {"prompt": "Rain?"})
        async with openai_client(bridge.address, "bob") as bob:
            await Chat(bob, "poet").say("Snow?")
    for title, byline in ("Rain?", "from key:ann through MCP"), ("Snow?", "from key:bob through the OpenAI API"):
        await studio.visit("runs", bus=bus.settings)
        await studio.page.get_by_role("link", name=title).click()
        await expect(studio.page.get_by_text(byline)).to_be_visible()


async def test_a_map_has_a_bar_that_moves_and_is_the_same_after_a_reload(studio, bus):
    page, go_on = studio.page, asyncio.Event()

    async def invert(number):
        if number > 6:
            await go_on.wait()
        return 1 / number

    await bus.serve(Pipeline([Parallel.map(invert, range(10), collect_failures=True)], name="<b>batch"))
    await studio.visit(f"runs/task/{await bus.client.submit('<b>batch', 'go')}", bus=bus.settings)
    bar = page.get_by_role("progressbar", name="<b>batch / map")
    await expect(bar).to_have_attribute("aria-valuetext", "6 of 10 done, 1 failed")
    whole, done = await bar.bounding_box(), await bar.locator(".done").bounding_box()
    assert done["width"] / whole["width"] == pytest.approx(0.6, abs=0.01)
    go_on.set()
    for _ in ("live", "after a reload"):
        await expect(page.locator(".batch span")).to_have_text("9 of 10 done, 1 failed")
        await page.reload()


async def test_maps_at_one_path_have_a_bar_each(studio, bus):
    page, invert = studio.page, Parallel.map(lambda number: 1 / number, [1, 0], collect_failures=True)
    await bus.serve(Pipeline([invert, Parallel.map(str, [1, 2, 3]), *[invert] * 5], name="flow"))
    await studio.visit(f"runs/task/{await bus.client.submit('flow', 'go')}", bus=bus.settings)
    await expect(page.locator(".batches small")).to_have_text("and 1 more, with 1 failed item")
    for name, counts in ("flow / map", "1 of 2 done, 1 failed"), ("flow / map #2", "3 of 3 done"):
        await expect(page.get_by_role("progressbar", name=name, exact=True)).to_have_attribute("aria-valuetext", counts)
