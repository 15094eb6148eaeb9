import asyncio

import pytest
from playwright.async_api import expect

from protolink_bus import Agent
from tests.studio.browser.bank import Bank, call

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(300)]


async def fits(page):
    """Nothing has to be scrolled sideways, and no control is cut off."""
    too_wide = """() => [...document.querySelectorAll("body, .view, .transcript, .runs, a, button, input, textarea")]
        .filter((it) => it.getBoundingClientRect().right > innerWidth
            || (it.matches("body, div") && it.scrollWidth > it.clientWidth))
        .map((it) => it.outerHTML.slice(0, 80))"""
    assert await page.evaluate(too_wide) == []


async def test_an_approver_on_a_phone(studio, bus):
    page, bank, long_order = studio.page, Bank(), "A" * 200
    await page.set_viewport_size({"width": 390, "height": 700})
    await bus.serve(bank.agent)
    for task in call("refund", long_order), call("wire", "B"):
        await bus.client.send_task("bank", task)
    await studio.visit("runs", bus=bus.settings)
    await expect(page.locator(".runs td a")).to_have_count(2)
    await fits(page)
    await page.get_by_role("link", name="Inbox").click()
    await expect(page.locator(".request")).to_have_count(2)
    await fits(page)
    below = await page.locator(".request").last.bounding_box()
    await studio.press("Approve")
    await expect(page.locator(".verdict")).to_contain_text("Approved")
    assert await page.locator(".request").last.bounding_box() == below
    await page.get_by_role("link", name="Open run").last.click()
    await page.locator(".timeline").wait_for()
    await fits(page)
    await studio.press("Run it again")
    await expect(page.locator(".page-header .badge")).to_have_text("Completed")

    await page.locator(".rail").get_by_text("Chat").click()
    await page.get_by_role("link", name="bank").click()
    await page.get_by_label("Message bank").fill("refund C")
    await studio.press("Send")
    await expect(page.get_by_role("button", name="Approve")).to_be_in_viewport(ratio=1)
    await fits(page)
    assert (await page.locator(".request").bounding_box())["width"] > 350
    await studio.press("Approve")
    await expect(page.locator(".answer")).to_have_text("Refunded C.")
    await page.get_by_role("link", name="All conversations").click()
    await expect(page.get_by_role("link", name="refund C")).to_be_visible()
    assert bank.moved == [long_order, "B", "C"]


@pytest.mark.parametrize("width", [390, 800, 1024])
async def test_a_chosen_rows_detail_is_in_view(studio, bus, width):
    page, agent = studio.page, Agent("loader")

    @agent.handler
    async def load(task, run):
        await asyncio.gather(*(run.step(f"row {row}", lambda: "x\n" * 99, idempotent=True) for row in range(80)))

    await bus.serve(agent)
    task = await bus.client.send_task("loader", "Go")
    await page.set_viewport_size({"width": width, "height": 768})
    await studio.visit(f"runs/task/{task.id}", bus=bus.settings)
    for row in 1, 40, 79:
        label = page.locator(".span-label").nth(row + 1)
        await label.click()
        await expect(page.locator(".span-detail h2")).to_have_text(f"row {row}")
        await expect(page.locator(".span-detail h2")).to_be_in_viewport(ratio=1)
        assert await label.evaluate("""(it) => {
            const { x, y } = it.getBoundingClientRect();
            return it.contains(document.elementFromPoint(x + 9, y + 9));
        }""")
