"""A click does only what was meant."""

import asyncio

import pytest
from playwright.async_api import expect

from protolink_bus import Agent
from tests.studio.browser.bank import Bank, aim, call, click, double_click

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(300)]


async def open_orders(client):
    return [request.action.payload["order"] for request in await client.inbox()]


@pytest.mark.parametrize(
    ("tool", "label", "verdict"), [("refund", "Approve", "Approved"), ("wire", "Run it again", "Run again")]
)
async def test_a_double_click_answers_one_request(studio, bus, until, tool, label, verdict):
    page, bank, cards = studio.page, Bank(), studio.page.locator(".request")
    clicks, orders = [(0.1, True), (0.2, False), (0.3, True), (0.3, False)], list("ABCDE")
    await bus.serve(bank.agent)
    for order in orders:
        await bus.client.send_task("bank", call(tool, order))
    await studio.visit("runs/inbox", bus=bus.settings)
    for number, (gap, counted) in enumerate(clicks):
        await aim(page, cards.nth(number).get_by_role("button", name=label))
        places = [await card.bounding_box() for card in await cards.all()]
        await double_click(page, gap, counted)
        await expect(cards.nth(number)).to_contain_text(f"{verdict} by dashboard")
        await expect(page.locator(".counter")).to_have_text(str(4 - number))
        assert [await card.bounding_box() for card in await cards.all()] == places
    await until(lambda: len(bank.moved) >= 4)
    assert (bank.moved, await open_orders(bus.client)) == (orders[:4], ["E"])


@pytest.mark.parametrize("view", ["run", "chat"])
async def test_a_double_click_answers_one_request_of_a_run(studio, bus, view):
    page, bank = studio.page, Bank()
    await bus.serve(bank.agent)
    await studio.visit("chat/bank", bus=bus.settings)
    await page.get_by_label("Message bank").fill("refund A B")
    await page.keyboard.press("Enter")
    if view == "run":
        await page.get_by_role("link", name="Open run").click()
        await page.locator(".timeline").wait_for()
    await expect(page.get_by_role("button", name="Approve")).to_have_count(2)
    await aim(page, page.get_by_role("button", name="Approve").first)
    await double_click(page, 0.2, counted=False)
    await expect(page.locator("[data-kind=tool][data-state=completed]")).to_have_count(1)
    await expect(page.locator(".verdict")).to_have_count(1)
    assert len(bank.moved) == len(await open_orders(bus.client)) == 1


@pytest.mark.parametrize("how", ["denied", "denied with no worker up", "canceled"])
async def test_a_request_that_is_closed_elsewhere_stays_under_the_pointer(studio, bus, how):
    page, bank = studio.page, Bank()
    worker = await bus.serve(bank.agent)
    first, _ = [await bus.client.send_task("bank", call("refund", order)) for order in "AB"]
    await studio.visit("runs/inbox", bus=bus.settings)
    await aim(page, page.get_by_role("button", name="Approve").first)
    if "no worker" in how:
        await worker.stop()
    if how == "canceled":
        await bus.client.cancel_task(first.id)
    else:
        await bus.client.deny(first.requests[0].id, by="Ann", reason="Twice")
    await expect(page.locator(".verdict")).to_contain_text("No longer asked" if how == "canceled" else "Denied by Ann")
    await click(page)
    assert await page.locator(".request.answered:hover").count() == 1
    await studio.press("Deny")  # it would be gone if the click had reached it
    await expect(page.locator(".verdict").last).to_contain_text("Denied by dashboard")
    assert bank.moved == []


async def test_a_click_that_comes_second_shows_the_first_answer(studio, bus):
    page = studio.page
    await bus.serve(Bank().agent)
    task = await bus.client.send_task("bank", call("refund", "A"))
    await studio.visit("runs/inbox", bus=bus.settings)
    await aim(page, page.get_by_role("button", name="Approve"))

    async def after_another(route):
        await bus.client.deny(task.requests[0].id, by="Ann")
        await route.continue_()

    await page.route("**/answer", after_another)
    await click(page)
    await expect(page.get_by_role("alert")).to_contain_text("already answered")
    await expect(page.locator(".verdict")).to_contain_text("Denied by Ann")


async def test_a_button_that_has_just_moved_takes_no_click(studio, bus):
    page, bank, second = studio.page, Bank(), studio.page.locator(".request").nth(1)
    await bus.serve(bank.agent)
    for order in "AB":
        await bus.client.send_task("bank", call("refund", order))
    await studio.visit("runs/inbox", bus=bus.settings)
    await aim(page, second.get_by_role("button", name="Approve"))
    # Whatever appears above the cards, here as high as one of them, puts the first where the second was.
    await page.evaluate("""() => {
        const [first, second] = document.querySelectorAll(".request");
        const push = () => { first.style.marginTop = `${second.offsetTop - first.offsetTop}px`; };
        addEventListener("mousemove", push, {once: true});
    }""")
    box = await second.get_by_role("button", name="Approve").bounding_box()
    await page.mouse.move(box["x"] + 9, box["y"] + 9)
    await page.mouse.down()
    await expect(page.locator(".request").first.locator(".primary:hover")).to_be_enabled()
    await page.mouse.up()  # it was pressed too early, however late it is released
    await page.locator(".request").first.get_by_role("button", name="Deny").click()
    await expect(page.locator(".verdict")).to_contain_text("Denied")
    assert (bank.moved, await open_orders(bus.client)) == ([], ["B"])


async def test_a_dialog_that_has_just_opened_takes_no_click(studio, bus):
    page, agent = studio.page, Agent("idle")

    @agent.handler
    async def wait(task, run):
        await asyncio.Event().wait()

    await bus.serve(agent)
    task_id = await bus.client.submit("idle", "Go")
    await studio.visit(f"runs/task/{task_id}", bus=bus.settings)
    await studio.press("Cancel run")
    box = await page.locator("dialog .danger").bounding_box()
    await studio.press("Keep it")
    await page.get_by_role("button", name="Cancel run").focus()
    await page.mouse.move(box["x"] + 9, box["y"] + 9)
    await page.keyboard.press("Enter")
    await click(page)
    await expect(page.locator("dialog .danger:hover")).to_be_enabled()
    await click(page)
    await expect(page.locator(".page-header .badge")).to_have_text("Canceled")
